"""A training task. Each update is a 1F1B schedule, a gradient all-reduce and an optimizer step."""

import math
from collections import Counter, deque
from collections.abc import Mapping, Sequence

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor

from hetrl.backends.torch.engine.batch import Floats, Mask, Tokens
from hetrl.backends.torch.engine.batch_partitioning import mini_batches
from hetrl.backends.torch.engine.losses import LossFunction
from hetrl.backends.torch.engine.model_runner import ModelRunner
from hetrl.backends.torch.engine.optimizer import DistributedOptimizer
from hetrl.backends.torch.engine.packing import Packing
from hetrl.backends.torch.engine.pipeline_p2p import BACKWARDS
from hetrl.backends.torch.engine.resharding import Resharder, Shards, shard_map, view
from hetrl.backends.torch.engine.weight_loader import WeightReader
from hetrl.backends.torch.engine.weight_shards import Split, Weight
from hetrl.errors import RunError

_FP16_LOSS_SCALE = 2.0**16


class Trainer:
    def __init__(self, runner: ModelRunner, read: Mapping[str, WeightReader], steps_done: int) -> None:
        self.runner, self._updates = runner, runner.job.plan.workload.updates_per_step
        self.optimizer = DistributedOptimizer(runner, read, steps_done * self._updates)
        ranks, weights = runner.job.task_ranks[runner.task].values(), runner.definition.trained_weights
        held, owned = shard_map(ranks, Weight.held), shard_map(ranks, Weight.owned)
        ring = list(dict.fromkeys(runner.world.topology.region_of[parallel.rank] for parallel in ranks))
        self._reduce_gradients = Resharder(runner.world, weights, held, owned, ring)
        self._norm_chunks = self._reduce_gradients.unique_chunks
        sharded = any(parallel.replica.sharding == "optimizer" for parallel in ranks)
        self._gather_weights = Resharder(runner.world, weights, owned, held) if sharded else None
        self._replicated = [weight.name for weight in weights if weight.split is Split.COPIES]
        self._loss_scale = _FP16_LOSS_SCALE if runner.dtype == torch.float16 else 1.0

    def train(
        self, sequences: Sequence[Tokens], scored: Sequence[Mask], loss: LossFunction
    ) -> dict[str, float]:
        """Run a step's updates. Return the mean of each loss term, and of the unclipped `gradient_norm`."""
        runner, means = self.runner, Counter[str]()
        for chosen in mini_batches(len(sequences), self._updates):
            micro_batches = runner.micro_batches(sequences, chosen)
            packed = [(indexes, runner.pack(sequences, scored, indexes)) for indexes in micro_batches]
            figures = self._update(packed, loss, sum(int(scored[index].sum()) for index in chosen))
            means.update({name: value / self._updates for name, value in figures.items()})
        return dict(means)

    def _update(
        self, packed: Sequence[tuple[list[int], Packing]], loss: LossFunction, tokens: int
    ) -> dict[str, float]:
        runner = self.runner
        while True:
            terms = self._run_1f1b(packed, loss, tokens)
            gradients = self._summed_gradients()
            *totals, square = self._totals(terms, gradients)
            if math.isfinite(square):
                break
            if self._loss_scale <= 1:
                raise RunError(f"the gradients of {runner.task} are not finite; lower its learning rate")
            self._loss_scale /= 2  # and try again, since to skip an update would lose it
            runner.drop_gradients()
        norm = math.sqrt(square) / self._loss_scale
        clipping = min(1.0, runner.job.setup.training.max_gradient_norm / (norm + 1e-6))
        self.optimizer.step(gradients, clipping / self._loss_scale)
        del gradients
        runner.drop_gradients()
        if self._gather_weights:
            weights = runner.weights()
            self._gather_weights.run(weights, [weights], runner.dtype)
        return dict(zip(loss.weights, totals, strict=True)) | {"gradient_norm": norm}

    def _run_1f1b(
        self, packed: Sequence[tuple[list[int], Packing]], loss: LossFunction, tokens: int
    ) -> Tensor:
        """Run the 1F1B schedule. Return this rank's contribution to each loss term."""
        runner, parallel, device = self.runner, self.runner.parallel, self.runner.world.device
        sums = torch.zeros(len(loss.weights), device=device)
        weights = self._loss_scale * torch.tensor(list(loss.weights.values()), device=device)
        inputs = runner.inputs([packing.tokens for _, packing in packed])
        output_gradients = runner.p2p.incoming([packing.tokens.shape for _, packing in packed], BACKWARDS)
        in_flight: deque[tuple[Tensor, Tensor]] = deque()

        def backward() -> None:
            given, output = in_flight.popleft()
            torch.autograd.backward(output, None if parallel.is_last_stage else next(output_gradients))
            runner.world.progress.tick()
            if not parallel.is_first_stage:
                assert given.grad is not None
                runner.p2p.send(given.grad, BACKWARDS)

        for (indexes, packing), given in zip(packed, inputs, strict=True):
            output = runner.forward(given.requires_grad_(not parallel.is_first_stage), packing)
            if parallel.is_last_stage:
                columns = {
                    name: torch.from_numpy(_concatenated([column[i] for i in indexes])[packing.outputs]).to(
                        device
                    )
                    for name, column in loss.columns.items()
                }
                terms = loss.terms(output, **columns)
                own = torch.stack([terms[name].sum() for name in loss.weights]) / tokens
                sums, output = sums + own.detach(), own @ weights
            in_flight.append((given, output))
            if len(in_flight) == len(parallel.pp_ranks) - parallel.stage:
                backward()
        while in_flight:
            backward()
        runner.p2p.flush()
        return sums * parallel.is_tp_leader

    def _summed_gradients(self) -> Shards:
        gradients, tp_size = self.runner.gradients(), len(self.runner.parallel.tp_ranks)
        for name in self._replicated if tp_size > 1 else ():
            if name in gradients:
                gradients[name][1].div_(tp_size)
        self._reduce_gradients.run(gradients, [gradients], torch.float32)
        return gradients

    def _totals(self, terms: Tensor, gradients: Shards) -> list[float]:
        """All-reduce the loss terms and the squared gradient norm."""
        norms = [torch.linalg.vector_norm(view(gradients, c)) for c in self._norm_chunks]
        square = torch.stack(norms).double().square().sum().item() if norms else 0.0
        totals = torch.tensor([*terms.tolist(), square], dtype=torch.float64)
        dist.all_reduce(totals, group=self.runner.world.task_cpu_groups[self.runner.task])
        return totals.tolist()


def _concatenated(arrays: Sequence[Floats]) -> Floats:
    return np.concatenate([np.empty(0, np.float32), *arrays])
