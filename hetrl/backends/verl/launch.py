"""All that verl can be told about where and how a job runs. It can run a plan only as one of these."""

from typing import Literal, NamedTuple

from hetrl.spec.plan import WeightSync
from hetrl.spec.workload import Workload
from hetrl.verl.placement import PoolName

ModelRole = Literal["actor", "critic", "reference"]


class Pool(NamedTuple):
    """verl calls a group a node, though several may share one."""

    groups: int
    group_size: int

    @property
    def gpus(self) -> int:
        return self.groups * self.group_size


class Batching(NamedTuple):
    """One pass's micro-batch. Just one of the two is set."""

    sequences: int | None = None  # of one replica, which verl calls "per GPU"
    tokens: int | None = None  # on one GPU, so a replica's is this times its sequence parallelism


class Role(NamedTuple):
    """A model under FSDP or Megatron, on all of the trainer's pool."""

    scoring: Batching
    training: Batching = Batching()  # the reference has none
    tensor: int = 1  # Megatron
    layers: tuple[int, ...] = ()  # of each of Megatron's stages; empty for one stage
    sequence: int = 1  # Ulysses, or Megatron's context parallelism
    expert: int = 1  # Megatron's expert_model_parallel_size
    expert_tensor: int | None = None  # None is as `tensor`
    shard: int | None = None  # FSDP: the GPUs that divide one copy; None is all
    distributed_optimizer: bool = True  # Megatron
    recompute: bool = False
    fused_logits: bool = False
    offloads_weights: bool = False  # between its passes
    offloads_optimizer: bool = False  # between its updates
    optimizer_on_cpu: bool = False  # during them too: Megatron's optimizer_cpu_offload
    weights_on_cpu: bool = False  # FSDP2's offload_policy; and every reference under FSDP
    lora: bool = False  # only adapters are trained
    frozen_bits: int = 16  # of the weights under them: FSDP's model_dtype
    logit_copies: int | None = None  # that the actor's loss holds, where it is known to work in place
    padded: bool = False  # a micro-batch is as long as its longest sequence, and cannot be split along it
    flash_attention: bool = True  # FSDP

    @property
    def pipeline(self) -> int:
        return max(1, len(self.layers))

    @property
    def replica_gpus(self) -> int:
        return self.tensor * self.sequence * self.pipeline


def logit_copies(temperature: object) -> int:
    """Under FSDP, flash-attn's cross-entropy writes the gradient over the logits, once they are scaled."""
    return 1 if temperature in (None, 1) else 2


class Server(NamedTuple):
    """The inference engines of rollout, or of a reward model."""

    tensor: int  # GPUs of one replica
    memory_share: float
    max_sequences: int
    sleeps: bool = True  # gives its memory back between its turns, where it shares the trainer's GPUs
    context: int | None = None  # tokens of the one sequence that vLLM's cache must hold; None is the longest
    weight_bits: int | None = None  # where torchao quantises them; FP8 is the workload's
    data: int = 1  # replicas in one engine, which divide any experts and so run in lockstep
    expert: int = 1  # 1, where each expert is cut; or the GPUs of an engine, each of which has whole ones

    @property
    def engine_gpus(self) -> int:
        return self.tensor * self.data

    def with_data(self, replicas: int) -> "Server":
        return self._replace(data=replicas, expert=self.tensor * replicas if replicas > 1 else 1)


UNSET_CONTEXT = 0
"""A `Server.context` that is left to the engine, and is not known to ask for more than the longest."""


class Launch(NamedTuple):
    """The workload's engine is `verl-fsdp` or `verl-megatron`. Its reference, if any, is the actor's model.

    A server with no pool of its own runs on the trainer's. Rollout can have one only in async mode.
    Under LoRA the reference has no role: it is the actor, with its adapters turned off.
    """

    workload: Workload
    pools: dict[PoolName, Pool]
    roles: dict[ModelRole, Role]
    rollout: Server
    reward: Server | None = None
    weight_sync: WeightSync = "full"

    @property
    def megatron(self) -> bool:
        return self.workload.engine == "verl-megatron"

    @property
    def scores_base_model(self) -> bool:
        return bool(self.workload.lora) and "reference" in self.workload.models
