"""The optimizer for the shards that a rank owns, with fp32 master weights on its GPU or its host."""

from collections.abc import Mapping

import torch
from torch import Tensor

from hetrl.backends.torch.engine.model_runner import ModelRunner
from hetrl.backends.torch.engine.resharding import Shards, TensorChunk, view
from hetrl.backends.torch.engine.weight_loader import WeightReader

WEIGHTS = "weights"
MOMENTS = {"adamw": ("exp_avg", "exp_avg_sq"), "sgd": ()}
_CHUNK_VALUES = 2**26  # gradients are moved this many at a time


class DistributedOptimizer:
    def __init__(self, runner: ModelRunner, read: Mapping[str, WeightReader], updates_done: int) -> None:
        """`read` has a reader for the weights, and for each moment that a checkpoint holds."""
        self._runner, training = runner, runner.job.setup.training
        on_host = runner.plan.optimizer_on_cpu or runner.plan.weights_on_cpu
        device = torch.device("cpu") if on_host else runner.world.device
        owned = {
            weight: box
            for weight in runner.definition.trained_weights
            if (box := weight.owned(runner.parallel))
        }
        self._chunks = [TensorChunk(weight.name, box) for weight, box in owned.items()]
        weights = runner.weights()
        # In fp32 the weights are their own master copy, unless they are elsewhere.
        self._in_place = runner.weight_dtype == torch.float32 and bool(on_host) == bool(
            runner.plan.weights_on_cpu
        )

        def loaded(kind: str) -> list[Tensor]:
            if kind not in read:
                return [torch.zeros(*map(len, box), device=device) for box in owned.values()]
            return [
                read[kind](*each).to(device, torch.float32, copy=True).contiguous() for each in owned.items()
            ]

        self._masters = (
            [view(weights, chunk) for chunk in self._chunks] if self._in_place else loaded(WEIGHTS)
        )
        self._state = {WEIGHTS: self._masters} | {kind: loaded(kind) for kind in MOMENTS[training.optimizer]}
        self.on_device = [] if on_host else [tensor for each in self._state.values() for tensor in each]

        rate = training.learning_rate if runner.task == "actor_train" else training.critic_learning_rate
        kind = torch.optim.AdamW if training.optimizer == "adamw" else torch.optim.SGD
        self.torch = kind(
            [{"params": self._masters}], lr=rate, weight_decay=training.weight_decay, fused=True
        )
        for place, master in enumerate(self._masters if kind is torch.optim.AdamW else ()):
            moments = {name: self._state[name][place] for name in MOMENTS["adamw"]}
            self.torch.state[master] = moments | {"step": torch.tensor(float(updates_done), device=device)}

    def step(self, gradients: Shards, scale: float) -> None:
        weights, waiting, size = self._runner.weights(), [], 0
        for chunk, master in zip(self._chunks, self._masters, strict=True):
            if self._in_place:  # FSDP may have moved them
                master.data = view(weights, chunk)
            master.grad = view(gradients, chunk).to(master).mul_(scale)
            waiting.append((chunk, master))
            size += chunk.size
            if size > _CHUNK_VALUES or chunk is self._chunks[-1]:
                self.torch.step()
                for done, updated in waiting:
                    updated.grad = None
                    if not self._in_place:
                        view(weights, done).copy_(updated.to(self._runner.weight_dtype))
                waiting, size = [], 0
                self._runner.world.progress.tick()

    def state(self, kind: str) -> Shards:
        resolve = self._runner.offload_buffer.resolve
        return {c.name: (c.box, resolve(t)) for c, t in zip(self._chunks, self._state[kind], strict=True)}
