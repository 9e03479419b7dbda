"""Runs one task's pipeline stage on one rank, sharded and offloaded as the plan says."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import (
    CPUOffloadPolicy,
    FSDPModule,
    MixedPrecisionPolicy,
    OffloadPolicy,
    fully_shard,
)
from torch.distributed.tensor import DTensor

from hetrl.backends.torch.engine.batch import Floats, Mask, Tokens
from hetrl.backends.torch.engine.batch_partitioning import micro_batches, partition_batch
from hetrl.backends.torch.engine.collectives import log_probabilities
from hetrl.backends.torch.engine.offload_buffer import OffloadBuffer
from hetrl.backends.torch.engine.packing import ATTENTION, Packing
from hetrl.backends.torch.engine.pipeline_p2p import FORWARDS, PipelineP2P
from hetrl.backends.torch.engine.resharding import Shards
from hetrl.backends.torch.engine.stage_module import StageModule
from hetrl.backends.torch.engine.training_job import TrainingJob
from hetrl.backends.torch.engine.weight_loader import WeightReader
from hetrl.backends.torch.engine.world import World
from hetrl.spec.workload import KINDS, Task

DTYPES = {"bf16": torch.bfloat16, "fp16": torch.float16, "fp32": torch.float32}


class ModelRunner:
    def __init__(self, job: TrainingJob, world: World, task: Task, read: WeightReader | None = None) -> None:
        """With nothing to `read`, its weights come from a sync."""
        self.job, self.world, self.task, self.plan = job, world, task, job.plan.tasks[task]
        self.definition = job.definition(task)
        self.parallel = job.task_ranks[task][world.rank]
        self.dtype, self.weight_dtype = DTYPES[job.precision], DTYPES[job.weight_precision]
        self.trains = KINDS[task] == "train"
        self.offload_buffer = OffloadBuffer()
        self.p2p = PipelineP2P(world, self.parallel, self.definition.config.hidden_size, self.dtype)
        attention = "sdpa" if task == "rollout" else ATTENTION
        self.stage = StageModule(
            self.definition, self.parallel, world.group(self.parallel.tp_ranks), attention, self.dtype
        )
        self._trained = {weight.name for weight in self.definition.trained_weights if self.trains}
        for name, parameter in self.stage.train(self.trains).named_weights():
            parameter.requires_grad_(name in self._trained)
        if self.parallel.replica.recompute:
            self.stage.recompute_layers()
        if self.parallel.replica.sharding == "full" or self.plan.weights_on_cpu:
            self._shard()
        self.stage.allocate(world.device, torch.device("cpu") if self.plan.weights_on_cpu else world.device)
        self._parameters = dict(self.stage.named_weights())
        self._held = {w: box for w in self.definition.weights if (box := w.held(self.parallel))}
        weights = self.weights()
        for weight, box in self._held.items():
            if read:
                weights[weight.name][1].copy_(read(weight, box).to(self.weight_dtype))
            world.progress.tick()
        self._gradients: dict[str, Tensor] = {}
        for name in self._trained & self._parameters.keys():
            self._parameters[name].register_post_accumulate_grad_hook(partial(self._accumulate, name))

    def weights(self) -> Shards:
        resolve = self.offload_buffer.resolve
        return {
            w.name: (box, resolve(_local(self._parameters[w.name])).detach()) for w, box in self._held.items()
        }

    def gradients(self) -> Shards:
        """The gradient shards, in fp32. They are zero if this rank had no sequence."""
        self.world.synchronize()  # FSDP adds them up on a stream of its own
        trained = {name: shard for name, shard in self.weights().items() if name in self._trained}
        for name, (_, weight) in trained.items():
            if name not in self._gradients:
                self._gradients[name] = torch.zeros_like(weight, dtype=torch.float32)
        return {name: (box, self._gradients[name]) for name, (box, _) in trained.items()}

    def drop_gradients(self) -> None:
        self.world.synchronize()
        self._gradients.clear()

    def offload(self, more: Sequence[Tensor] = ()) -> None:
        """Offload the weights and `more` to the host, if the plan says so."""
        if self.plan.offload and not self.plan.weights_on_cpu:
            self.offload_buffer.offload(
                [*(tensor for _, tensor in self.weights().values()), *more], changed=self.trains
            )
        self.world.empty_cache()

    @contextmanager
    def loaded(self, more: Sequence[Tensor] = ()) -> Iterator[None]:
        self.offload_buffer.reload()
        with torch.set_grad_enabled(self.trains):
            yield
        self.p2p.flush()
        self.offload(more)

    def micro_batches(self, sequences: Sequence[Tokens], chosen: range) -> list[list[int]]:
        """This replica's micro-batches of the `chosen` sequences."""
        workload, replicas, lengths = self.job.plan.workload, self.plan.replicas, list(map(len, sequences))
        parts = partition_batch(replicas, lengths, chosen, workload.mean_tokens)
        max_tokens = [self.job.max_tokens(self.task, replica) for replica in replicas]
        return micro_batches(replicas, parts, self.parallel.replica_index, lengths, max_tokens)

    def pack(self, sequences: Sequence[Tokens], scored: Sequence[Mask], indexes: Sequence[int]) -> Packing:
        group, own = self.world.group(self.parallel.sp_ranks), [sequences[index] for index in indexes]
        return Packing(own, [scored[index] for index in indexes], group, self.world.device)

    def inputs(self, tokens: Sequence[Tensor]) -> Iterator[Tensor]:
        """Each micro-batch's input: tokens on the first stage, and received hidden states on the others."""
        return (
            iter(tokens)
            if self.parallel.is_first_stage
            else self.p2p.incoming([t.shape for t in tokens], FORWARDS)
        )

    def forward(self, inputs: Tensor, packing: Packing) -> Tensor:
        """Run one micro-batch.

        The last stage returns a value for each scored token; others send theirs on.
        """
        output: Tensor = self.stage(inputs, packing.rows, position_ids=packing.positions, packing=packing)
        self.world.progress.tick()
        if not self.parallel.is_last_stage:
            self.p2p.send(output, FORWARDS)
            return output
        if self.definition.scores:
            return output[:, 0]
        targets = packing.targets - self.stage.vocabulary.start
        temperature = self.job.setup.training.temperature
        return log_probabilities(output, targets, temperature, self.stage.group)

    def _shard(self) -> None:
        """Apply FSDP. It also implements CPU offload of weights, for which a group of one rank is enough."""
        ranks = (
            self.parallel.shard_group if self.parallel.replica.sharding == "full" else (self.parallel.rank,)
        )
        device = self.world.device.type
        mesh = DeviceMesh.from_group(self.world.groups[ranks], device)
        policy = (
            CPUOffloadPolicy(pin_memory=device == "cuda") if self.plan.weights_on_cpu else OffloadPolicy()
        )
        precision = MixedPrecisionPolicy(reduce_dtype=torch.float32 if len(ranks) > 1 else None)
        for module in (*self.stage.model.layers, self.stage):
            sharded: FSDPModule = fully_shard(
                module, mesh=mesh, reshard_after_forward=True, mp_policy=precision, offload_policy=policy
            )
            # Each loss is already divided by the tokens of the whole update.
            sharded.set_gradient_divide_factor(1.0)
            sharded.set_force_sum_reduction_for_comms(True)

    def _accumulate(self, name: str, parameter: Tensor) -> None:
        """In 16 bits, a micro-batch's gradient would be lost in the rounding of the sum of hundreds."""
        assert parameter.grad is not None
        if self.plan.weights_on_cpu:  # before PyTorch 2.13, FSDP may still be copying it to the host
            self.world.synchronize()
        gradient, parameter.grad = _local(parameter.grad), None
        if name in self._gradients:
            self._gradients[name] += gradient
        else:
            self._gradients[name] = gradient.float()


def _local(tensor: Tensor) -> Tensor:
    return tensor._local_tensor if isinstance(tensor, DTensor) else tensor


def score(runner: ModelRunner, sequences: Sequence[Tokens], scored: Sequence[Mask]) -> dict[int, Floats]:
    """Run a forward task. The last stage returns a value for each `scored` token of each sequence."""
    micro_batches = runner.micro_batches(sequences, range(len(sequences)))
    packings = [runner.pack(sequences, scored, indexes) for indexes in micro_batches]
    inputs = runner.inputs([packing.tokens for packing in packings])
    found: dict[int, Floats] = {}
    for indexes, packing, given in zip(micro_batches, packings, inputs, strict=True):
        output = runner.forward(given, packing)
        if runner.parallel.is_last_stage and indexes:
            ends = np.cumsum([scored[index].sum() for index in indexes])
            if packing.group:
                own, output = output, torch.zeros(ends[-1], device=output.device)
                output[packing.outputs] = own
                dist.all_reduce(output, group=packing.group)
            found.update(zip(indexes, np.split(output.cpu().numpy(), ends[:-1]), strict=True))
    return found
