"""A training task: for each update, pipelined passes, the sum of all replicas' gradients, and one step."""

import math
from collections import Counter, deque
from collections.abc import Mapping, Sequence

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor

from hetrl.backends.torch.engine.batch import Floats, Tokens
from hetrl.backends.torch.engine.buckets import holding
from hetrl.backends.torch.engine.dealing import updates
from hetrl.backends.torch.engine.exchange import Exchange, Slices, view
from hetrl.backends.torch.engine.losses import Objective
from hetrl.backends.torch.engine.optimizer import Optimizer
from hetrl.backends.torch.engine.packing import Packing
from hetrl.backends.torch.engine.part import Part
from hetrl.backends.torch.engine.pipe import BACKWARDS
from hetrl.backends.torch.engine.reading import Reader
from hetrl.backends.torch.engine.slices import Split, Weight
from hetrl.errors import RunError

_FP16_LOSS_SCALE = 2.0**16


class Trainer:
    def __init__(self, part: Part, read: Mapping[str, Reader], steps_done: int) -> None:
        self.part, self._updates = part, part.job.plan.workload.updates_per_step
        self.optimizer = Optimizer(part, read, steps_done * self._updates)
        roles, weights = part.job.roles[part.task].values(), part.origin.weights
        held, owned = holding(roles, Weight.held), holding(roles, Weight.owned)
        self._summing = Exchange(part.world, weights, held, owned, summing=True)
        self._counted = self._summing.counted
        sharded = any(role.replica.sharding == "optimizer" for role in roles)
        self._gathering = Exchange(part.world, weights, owned, held) if sharded else None
        self._copied = [weight.name for weight in weights if weight.split is Split.COPIES]
        self._loss_scale = _FP16_LOSS_SCALE if part.dtype == torch.float16 else 1.0

    def train(
        self, sequences: Sequence[Tokens], scored: Sequence[int], objective: Objective
    ) -> dict[str, float]:
        """The means over the updates of each term of the loss, and of `gradient_norm` before clipping."""
        part, means = self.part, Counter[str]()
        for chosen in updates(len(sequences), self._updates):
            micro_batches = part.micro_batches(sequences, chosen)
            packed = [(indexes, part.pack(sequences, scored, indexes)) for indexes in micro_batches]
            figures = self._update(packed, objective, sum(scored[chosen.start : chosen.stop]))
            means.update({name: value / self._updates for name, value in figures.items()})
        return dict(means)

    def _update(
        self, packed: Sequence[tuple[list[int], Packing]], objective: Objective, tokens: int
    ) -> dict[str, float]:
        part = self.part
        while True:
            terms = self._passes(packed, objective, tokens)
            gradients = self._summed_gradients()
            *totals, square = self._totals(terms, gradients)
            if math.isfinite(square):
                break
            if self._loss_scale <= 1:
                raise RunError(f"the gradients of {part.task} are not finite; lower its learning rate")
            self._loss_scale /= 2  # and try again, since to skip an update would lose it
            part.drop_gradients()
        norm = math.sqrt(square) / self._loss_scale
        clipping = min(1.0, part.job.problem.training.max_gradient_norm / (norm + 1e-6))
        self.optimizer.step(gradients, clipping / self._loss_scale)
        del gradients
        part.drop_gradients()
        if self._gathering:
            weights = part.weights()
            self._gathering.run(weights, [weights], part.dtype)
        return dict(zip(objective.weights, totals, strict=True)) | {"gradient_norm": norm}

    def _passes(
        self, packed: Sequence[tuple[list[int], Packing]], objective: Objective, tokens: int
    ) -> Tensor:
        """One forward and one backward in turn, once the pipeline is full. Gives its part of each term."""
        part, role, device = self.part, self.part.role, self.part.world.device
        sums = torch.zeros(len(objective.weights), device=device)
        weights = self._loss_scale * torch.tensor(list(objective.weights.values()), device=device)
        inputs = part.inputs([packing.tokens for _, packing in packed])
        slopes = part.pipe.incoming([packing.tokens.shape for _, packing in packed], BACKWARDS)
        in_flight: deque[tuple[Tensor, Tensor]] = deque()

        def backward() -> None:
            given, output = in_flight.popleft()
            torch.autograd.backward(output, None if role.last else next(slopes))
            if not role.first:
                assert given.grad is not None
                part.pipe.send(given.grad, BACKWARDS)

        for (indexes, packing), given in zip(packed, inputs, strict=True):
            output = part.forward(given.requires_grad_(not role.first), packing)
            if role.last:
                columns = {
                    name: torch.from_numpy(_joined([column[i] for i in indexes])[packing.outputs]).to(device)
                    for name, column in objective.columns.items()
                }
                terms = objective.terms(output, **columns)
                own = torch.stack([terms[name].sum() for name in objective.weights]) / tokens
                sums, output = sums + own.detach(), own @ weights
            in_flight.append((given, output))
            if len(in_flight) == len(role.pipeline) - role.stage:
                backward()
        while in_flight:
            backward()
        part.pipe.flush()
        return sums * role.leads

    def _summed_gradients(self) -> Slices:
        gradients, width = self.part.gradients(), len(self.part.role.tensor_group)
        for name in self._copied if width > 1 else ():
            if name in gradients:
                gradients[name][1].div_(width)
        self._summing.run(gradients, [gradients], self.part.dtype)
        return gradients

    def _totals(self, terms: Tensor, gradients: Slices) -> list[float]:
        """Over all ranks: each term, then the square of the gradient's norm."""
        norms = [torch.linalg.vector_norm(view(gradients, c), dtype=torch.float32) for c in self._counted]
        square = torch.stack(norms).double().square().sum().item() if norms else 0.0
        totals = torch.tensor([*terms.tolist(), square], dtype=torch.float64)
        dist.all_reduce(totals, group=self.part.world.task_hosts[self.part.task])
        return totals.tolist()


def _joined(arrays: Sequence[Floats]) -> Floats:
    return np.concatenate([np.empty(0, np.float32), *arrays])
