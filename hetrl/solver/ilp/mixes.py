"""Every way to divide a few GPUs into patterns, with the least time of each."""

import math
from collections.abc import Iterator, Sequence
from functools import cache, reduce
from operator import sub
from typing import NamedTuple

import numpy as np

from hetrl.cost.topology import Floats
from hetrl.solver.budget import Budget
from hetrl.solver.ilp.pareto import unbeaten
from hetrl.solver.ilp.patterns import Counts, Patterns
from hetrl.solver.ilp.sides import Sides

_Part = tuple[Counts, bool, bool]
"""A replica's GPUs, and whether it is local and plain."""


class Mix(NamedTuple):
    seconds: float
    with_sync: float  # the least that it takes with its gradients
    counts: Counts
    local: Counts  # the GPUs in local patterns
    replicas: tuple[Counts, ...]


def all_mixes(patterns: Patterns, budget: Budget) -> list[Mix]:
    """Those that meet the last deadline, the quickest first."""
    kinds, deadlines = patterns.kinds, patterns.deadlines

    @cache
    def regions(counts: Counts) -> frozenset[int]:
        return frozenset().union(*(kind.regions for kind, n in zip(kinds.all, counts, strict=True) if n))

    @cache
    def best(part: _Part, mates: int, near_mates: int) -> Floats:
        options = (p for p in patterns.listed if (p.counts, p.local, p.plain) == part)
        possible = [p.rates for p in options if p.group <= (near_mates if p.near else mates)]
        return reduce(np.maximum, possible, np.zeros(len(deadlines)))

    sides = Sides(patterns) if patterns.work.kind == "train" and Sides.known(patterns) else None
    mixes, earlier = [], np.append(0, deadlines[:-1])
    parts = sorted({(pattern.counts, pattern.local, pattern.plain) for pattern in patterns.listed})
    for division in _divisions(parts, tuple(kinds.sizes), patterns.work.sequences):
        budget.check_deadline()
        replicas, local, plain = zip(*division, strict=True)
        mates = [[other for other in replicas if sum(other) == sum(own)] for own in replicas]
        near = (
            sum(bool(regions(own) & regions(c)) for c in like)
            for own, like in zip(replicas, mates, strict=True)
        )
        rates = np.array(list(map(best, division, map(len, mates), near)))
        seconds = patterns.work.sequences / (rates.sum(axis=0) + 1e-300)
        if (met := seconds <= deadlines).any():
            least = float(np.maximum(seconds, earlier)[met].min())
            with_sync = sides.with_sync(least, replicas, rates, plain) if sides else least
            counts, in_local = (np.array([[1] * len(local), local]) @ replicas).tolist()
            mixes.append(Mix(least, with_sync, tuple(counts), tuple(in_local), replicas))
    return sorted(mixes, key=lambda mix: mix.with_sync)


def worth_offering(mixes: Sequence[Mix], linked: bool) -> list[Mix]:
    """If the task is `linked`, it matters where its weights are, and a lone replica's GPUs limit that."""

    def costs(mix: Mix) -> Floats:
        lone = len(mix.replicas) == 1
        where = [*mix.local, *(-count if lone else -math.inf for count in mix.counts)] if linked else []
        return np.array([mix.with_sync, mix.seconds, *mix.counts, *where])

    return unbeaten(mixes, costs)


def _divisions(parts: Sequence[_Part], left: Counts, most: int) -> Iterator[tuple[_Part, ...]]:
    for index, part in enumerate(parts if most else ()):
        if min(rest := tuple(map(sub, left, part[0]))) >= 0:
            yield (part,)
            yield from ((part, *others) for others in _divisions(parts[index:], rest, most - 1))
