"""The update of the slices that a rank owns, in fp32, on its device or on its host."""

from collections.abc import Mapping

import torch
from torch import Tensor

from hetrl.backends.torch.engine.buckets import Cell
from hetrl.backends.torch.engine.exchange import Slices, view
from hetrl.backends.torch.engine.part import Part
from hetrl.backends.torch.engine.reading import Reader

WEIGHTS = "weights"
MOMENTS = {"adamw": ("exp_avg", "exp_avg_sq"), "sgd": ()}
_CHUNK_VALUES = 2**26  # gradients are widened or moved this many at a time


class Optimizer:
    def __init__(self, part: Part, read: Mapping[str, Reader], updates_done: int) -> None:
        """`read` gives the weights, and any moments, by their kind."""
        self._part, training = part, part.job.problem.training
        on_host = part.plan.optimizer_on_cpu or part.plan.weights_on_cpu
        device = torch.device("cpu") if on_host else part.world.device
        owned = {weight: box for weight in part.origin.weights if (box := weight.owned(part.role))}
        self._cells = [Cell(weight.name, box) for weight, box in owned.items()]
        weights = part.weights()
        # In fp32 the weights are their own master copy, unless they are elsewhere.
        self._in_place = part.dtype == torch.float32 and bool(on_host) == bool(part.plan.weights_on_cpu)

        def loaded(kind: str) -> list[Tensor]:
            if kind not in read:
                return [torch.zeros(*map(len, box), device=device) for box in owned.values()]
            return [
                read[kind](*each).to(device, torch.float32, copy=True).contiguous() for each in owned.items()
            ]

        self._masters = [view(weights, cell) for cell in self._cells] if self._in_place else loaded(WEIGHTS)
        self._state = {WEIGHTS: self._masters} | {kind: loaded(kind) for kind in MOMENTS[training.optimizer]}
        self.on_device = [] if on_host else [tensor for each in self._state.values() for tensor in each]

        rate = training.learning_rate if part.task == "actor_train" else training.critic_learning_rate
        kind = torch.optim.AdamW if training.optimizer == "adamw" else torch.optim.SGD
        self.torch = kind(
            [{"params": self._masters}], lr=rate, weight_decay=training.weight_decay, fused=True
        )
        for place, master in enumerate(self._masters if kind is torch.optim.AdamW else ()):
            moments = {name: self._state[name][place] for name in MOMENTS["adamw"]}
            self.torch.state[master] = moments | {"step": torch.tensor(float(updates_done), device=device)}

    def step(self, gradients: Slices, scale: float) -> None:
        weights, waiting, size = self._part.weights(), [], 0
        for cell, master in zip(self._cells, self._masters, strict=True):
            if self._in_place:  # FSDP may have moved them
                master.data = view(weights, cell)
            master.grad = view(gradients, cell).to(master).mul_(scale)
            waiting.append((cell, master))
            size += cell.size
            if size > _CHUNK_VALUES or cell is self._cells[-1]:
                self.torch.step()
                for done, updated in waiting:
                    updated.grad = None
                    if not self._in_place:
                        view(weights, done).copy_(updated)
                waiting, size = [], 0

    def state(self, kind: str) -> Slices:
        reach = self._part.shelf.reach
        return {c.name: (c.box, reach(t)) for c, t in zip(self._cells, self._state[kind], strict=True)}
