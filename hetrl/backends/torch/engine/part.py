"""One rank's part of one task: its stage, sharded and offloaded as the plan says."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

import torch
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import CPUOffloadPolicy, FSDPModule, OffloadPolicy, fully_shard
from torch.distributed.tensor import DTensor

from hetrl.backends.torch.engine.batch import Tokens
from hetrl.backends.torch.engine.collectives import log_probabilities
from hetrl.backends.torch.engine.dealing import deal, micro_batches
from hetrl.backends.torch.engine.exchange import Slices
from hetrl.backends.torch.engine.job import MODEL_OF, Job
from hetrl.backends.torch.engine.packing import ATTENTION, Packing
from hetrl.backends.torch.engine.pipe import FORWARDS, Pipe
from hetrl.backends.torch.engine.reading import Reader
from hetrl.backends.torch.engine.shelf import Shelf
from hetrl.backends.torch.engine.stage import Stage
from hetrl.backends.torch.engine.world import World
from hetrl.spec.workload import KINDS, Task

DTYPES = {"bf16": torch.bfloat16, "fp16": torch.float16, "fp32": torch.float32}


class Part:
    def __init__(self, job: Job, world: World, task: Task, read: Reader) -> None:
        self.job, self.world, self.task, self.plan = job, world, task, job.plan.tasks[task]
        self.origin, self.role = job.problem.origins[MODEL_OF[task]], job.roles[task][world.rank]
        self.dtype, self.trains, self.shelf = DTYPES[job.precision], KINDS[task] == "train", Shelf()
        self.pipe = Pipe(world, self.role, self.origin.config.hidden_size, self.dtype)
        attention = "sdpa" if task == "rollout" else ATTENTION
        self.stage = Stage(self.origin, self.role, world.group(self.role.tensor_group), attention, self.dtype)
        self.stage.train(self.trains).requires_grad_(self.trains)
        if self.role.replica.recompute:
            self.stage.model.gradient_checkpointing_enable({"use_reentrant": False})
            self.stage.model.disable_input_require_grads()
        if self.role.replica.sharding == "full" or self.plan.weights_on_cpu:
            self._shard()
        self.stage.allocate(world.device, torch.device("cpu") if self.plan.weights_on_cpu else world.device)
        self._parameters = dict(self.stage.named_weights())
        self._held = {w: box for w in self.origin.weights if (box := w.held(self.role))}
        weights = self.weights()
        for weight, box in self._held.items():
            weights[weight.name][1].copy_(read(weight, box))

    def weights(self) -> Slices:
        return self._slices(lambda parameter: parameter)

    def gradients(self) -> Slices:
        """Zeros, where it has had no sequence."""
        for parameter in self._parameters.values():
            if parameter.grad is None:
                parameter.grad = torch.zeros_like(parameter)
        return self._slices(lambda parameter: parameter.grad)

    def drop_gradients(self) -> None:
        for parameter in self._parameters.values():
            parameter.grad = None

    def put_away(self, more: Sequence[Tensor] = ()) -> None:
        """Offloads its weights and `more`, if the plan says so."""
        if self.plan.offload and not self.plan.weights_on_cpu:
            self.shelf.put([*(tensor for _, tensor in self.weights().values()), *more], changed=self.trains)
        if self.world.device.type == "cuda":
            torch.cuda.empty_cache()  # the next task's blocks have other sizes

    @contextmanager
    def awake(self, more: Sequence[Tensor] = ()) -> Iterator[None]:
        self.shelf.take_back()
        with torch.set_grad_enabled(self.trains):
            yield
        self.pipe.flush()
        self.put_away(more)

    def micro_batches(self, sequences: Sequence[Tokens], chosen: range) -> list[list[int]]:
        """Its replica's part of the `chosen` sequences."""
        workload, replicas = self.job.plan.workload, self.plan.replicas
        parts = deal(
            replicas, list(map(len, sequences)), chosen, workload.prompt.mean + workload.response.mean
        )
        return micro_batches(replicas, parts, self.role.replica_index)

    def pack(self, sequences: Sequence[Tokens], scored: Sequence[int], indexes: Sequence[int]) -> Packing:
        group, own = self.world.group(self.role.sequence_group), [sequences[index] for index in indexes]
        return Packing(own, [scored[index] for index in indexes], group, self.world.device)

    def inputs(self, tokens: Sequence[Tensor]) -> Iterator[Tensor]:
        """What this stage gets for each."""
        return iter(tokens) if self.role.first else self.pipe.incoming([t.shape for t in tokens], FORWARDS)

    def forward(self, inputs: Tensor, packing: Packing) -> Tensor:
        """The last stage gives a number for each scored token. The others send their output on."""
        output: Tensor = self.stage(inputs, packing.rows, position_ids=packing.positions, packing=packing)
        if not self.role.last:
            self.pipe.send(output, FORWARDS)
            return output
        if self.origin.scores:
            return output[:, 0]
        targets, temperature = (
            packing.targets - self.stage.vocabulary.start,
            self.job.problem.training.temperature,
        )
        return log_probabilities(output, targets, temperature, self.stage.group)

    def _shard(self) -> None:
        """FSDP also streams weights from the host, for a group of one if need be."""
        ranks = self.role.shard_group if self.role.replica.sharding == "full" else (self.role.rank,)
        device = self.world.device.type
        mesh = DeviceMesh.from_group(self.world.groups[ranks], device)
        policy = (
            CPUOffloadPolicy(pin_memory=device == "cuda") if self.plan.weights_on_cpu else OffloadPolicy()
        )
        for module in (*self.stage.model.layers, self.stage):
            sharded: FSDPModule = fully_shard(
                module, mesh=mesh, reshard_after_forward=True, offload_policy=policy
            )
            # Each loss is already divided by the tokens of the whole update.
            sharded.set_gradient_divide_factor(1.0)
            sharded.set_force_sum_reduction_for_comms(True)

    def _slices(self, of: Callable[[Tensor], Tensor | None]) -> Slices:
        def local(tensor: Tensor | None) -> Tensor:
            assert tensor is not None
            return self.shelf.reach(tensor._local_tensor if isinstance(tensor, DTensor) else tensor).detach()

        return {w.name: (box, local(of(self._parameters[w.name]))) for w, box in self._held.items()}
