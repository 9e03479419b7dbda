"""The replicas that the counting programme chooses among, each with the most that it can do."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache
from operator import sub
from typing import NamedTuple

import numpy as np

from hetrl.cost.shape import Shape
from hetrl.cost.topology import Floats
from hetrl.cost.work import Work
from hetrl.solver.budget import Budget
from hetrl.solver.ilp.kinds import Kinds
from hetrl.solver.ilp.large import LargeReplicas
from hetrl.solver.ilp.pass_lines import PassLines
from hetrl.solver.ilp.pipelines import Lines, Pipeline, Variant, gpu_counts, small_pipelines
from hetrl.solver.ilp.rollout_lines import RolloutLines, far_latency

Counts = tuple[int, ...]
"""GPUs of each kind."""


@dataclass(frozen=True, eq=False)
class Pattern:
    """Any replica on `counts`; or one GPU of a replica that is too large to list."""

    counts: Counts
    rates: Floats  # the most sequences a second in any time up to each deadline
    local: bool  # one of several regions has a whole copy of the model
    plain: bool = False  # no stage and no shard group lies across regions
    group: int = 1  # replicas of its size that it shards with, itself included
    near: bool = False  # they are in its regions


class Example(NamedTuple):
    """The best pipeline on some counts under one variant."""

    variant: Variant
    pipeline: Pipeline
    shape: Shape


class _Best(NamedTuple):
    """By variant, for some counts and whether each stage can lie inside a region."""

    rates: Floats
    pipelines: list[Pipeline]


class Patterns:
    def __init__(self, work: Work, kinds: Kinds, limit: float, deadlines: Floats, budget: Budget) -> None:
        """For GPUs that may be `limit` full."""
        self.work, self.kinds, self.deadlines = work, kinds, deadlines
        pipelines, largest = small_pipelines(work, kinds)
        self._source = (
            RolloutLines(work, kinds, limit)
            if work.kind == "rollout"
            else PassLines(work, kinds, limit, largest)
        )
        self._best: dict[tuple[Counts, bool], _Best] = {}
        for pipeline in pipelines:
            budget.check_deadline()
            self._admit(pipeline, self._source.lines(pipeline))
        self.listed = [pattern for pattern in self._small() if pattern.rates.any()]
        self.complete = largest == sum(kinds.sizes)
        large = [] if self.complete else list(self._large(limit, largest + 1, budget))
        self.examples, self._ranked = cache(self._examples), cache(self._rank)
        self.useful = _irreplaceable(self.listed, large)

    def greedy(self, counts: Counts, seconds: float, skip: int) -> tuple[Counts, ...]:
        """Replicas for about `seconds`: of the pattern that wastes least after `skip` others, and so on."""
        deadline = min(int(np.searchsorted(self.deadlines, seconds)), len(self.deadlines) - 1)
        replicas: list[Counts] = []
        passed: set[Counts] = set()
        for pattern in self._ranked(deadline):
            copies = min(left // n for left, n in zip(counts, pattern.counts, strict=True) if n)
            if copies < pattern.group or pattern.counts in passed:
                continue
            if len(passed) < skip:
                passed.add(pattern.counts)
                continue
            replicas += [pattern.counts] * copies
            counts = tuple(left - copies * n for left, n in zip(counts, pattern.counts, strict=True))
        return tuple(replicas)

    def _rank(self, deadline: int) -> list[Pattern]:
        """Against the best that each kind does without the others."""
        alone = self.kinds.ideal_speeds(self.work) / 2
        for pattern in self.listed:
            if max(pattern.counts) == sum(pattern.counts):
                alone = np.maximum(
                    alone, np.sign(pattern.counts) * pattern.rates[deadline] / sum(pattern.counts)
                )
        return sorted(self.listed, key=lambda pattern: -pattern.rates[deadline] / (alone @ pattern.counts))

    def _examples(self, counts: Counts) -> list[Example]:
        """The most promising first."""
        rates, pipelines = self._best.get((counts, True)) or self._best[counts, False]
        lines_of, examples = cache(self._source.lines), []
        for index in np.argsort(-rates[:, -1], kind="stable")[: np.count_nonzero(rates[:, -1])].tolist():
            lines, variant = lines_of(pipelines[index]), self._source.variants[index]
            own = np.flatnonzero(lines.variant == index)
            line = own[((self.deadlines[-1] - lines.fixed) / lines.slope)[own].argmax()]
            layers = lines.stages.division(self.work.model.layers, int(line))
            shape = variant.choices._replace(widths=tuple(map(len, pipelines[index])), layers=layers)
            examples.append(Example(variant, pipelines[index], shape))
        return examples

    def _admit(self, pipeline: Pipeline, lines: Lines) -> None:
        if not lines.variant.size:
            return
        variants = len(self._source.variants)
        key = gpu_counts(pipeline, len(self.kinds.all)), all(map(self.kinds.shared_regions, pipeline))
        if key not in self._best:
            self._best[key] = _Best(np.zeros((variants, len(self.deadlines))), [pipeline] * variants)
        best = self._best[key]
        present, starts = np.unique(lines.variant, return_index=True)
        rates = np.maximum.reduceat(lines.rates(self.deadlines), starts)
        for index in present[rates[:, -1] > best.rates[present, -1]].tolist():
            best.pipelines[index] = pipeline
        best.rates[present] = np.maximum(best.rates[present], rates)

    def _small(self) -> Iterator[Pattern]:
        several = len(self.kinds.topology.regions) > 1
        for (counts, inside), (rates, pipelines) in self._best.items():
            merged: dict[tuple[bool, bool, int, bool], Floats] = {}
            for variant, own, pipeline in zip(self._source.variants, rates, pipelines, strict=True):
                local = several and self._source.is_local(pipeline, variant)
                gathers = variant.choices.sharding == "full" and variant.group > 1
                key = (
                    local,
                    inside and not variant.far,
                    variant.group,
                    several and gathers and not variant.far,
                )
                merged[key] = np.maximum(merged.get(key, own), own)
            yield from (Pattern(counts, own, *key) for key, own in merged.items())

    def _large(self, limit: float, gpus: int, budget: Budget) -> Iterator[Pattern]:
        replicas = LargeReplicas(self.work, self.kinds, limit, gpus, budget)
        if self.work.kind != "rollout":
            tables = {False: replicas.pass_rates(self.deadlines)}
        else:
            tables = {True: replicas.rollout_rates(self.deadlines, 0.0)}
            if len(self.kinds.topology.regions) > 1:
                tables[False] = replicas.rollout_rates(self.deadlines, far_latency(self.kinds))
        for local, table in tables.items():
            for counts, rates in zip(np.eye(len(table), dtype=int).tolist(), table, strict=True):
                yield Pattern(tuple(counts), rates, local and len(tables) > 1)


def _irreplaceable(small: list[Pattern], large: list[Pattern]) -> list[Pattern]:
    """Without those whose GPUs could do as much in others, at every deadline, if groups asked nothing."""
    kept = [pattern for pattern in large if pattern.rates.any()]

    def achievable(pattern: Pattern) -> Floats:
        allowed = [other for other in kept if other.local <= pattern.local]

        @cache
        def best(left: Counts) -> Floats:
            rates = np.zeros(len(pattern.rates))
            for other in allowed:
                if min(rest := tuple(map(sub, left, other.counts))) >= 0:
                    np.maximum(rates, other.rates + best(rest), out=rates)
            return rates

        return best(pattern.counts)

    for pattern in sorted(small, key=lambda p: (sum(p.counts), p.local, -p.rates.sum())):
        if (pattern.rates > achievable(pattern)).any():
            kept.append(pattern)
    return kept
