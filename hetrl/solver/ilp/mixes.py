"""Every way to divide a few GPUs into patterns, with the least time of each."""

from collections import Counter
from collections.abc import Iterator, Sequence
from functools import cache, reduce
from operator import le, sub
from typing import NamedTuple

import numpy as np

from hetrl.cost.topology import Floats
from hetrl.solver.budget import Budget
from hetrl.solver.ilp.patterns import Counts, Patterns

_Part = tuple[Counts, bool]
"""A replica's GPUs, and whether it is local."""


class Mix(NamedTuple):
    seconds: float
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
        options = (p for p in patterns.listed if (p.counts, p.local) == part)
        possible = [p.rates for p in options if p.group <= (near_mates if p.near else mates)]
        return reduce(np.maximum, possible, np.zeros(len(deadlines)))

    mixes, earlier = [], np.append(0, deadlines[:-1])
    parts = sorted({(pattern.counts, pattern.local) for pattern in patterns.listed})
    for division in _divisions(parts, tuple(kinds.sizes), patterns.work.sequences):
        budget.check_deadline()
        rates = np.full(len(deadlines), 1e-300)
        for part, copies in Counter(division).items():
            mates = [counts for counts, _ in division if sum(counts) == sum(part[0])]
            rates += copies * best(part, len(mates), sum(bool(regions(c) & regions(part[0])) for c in mates))
        seconds = patterns.work.sequences / rates
        if (met := seconds <= deadlines).any():
            counts = np.array([counts for counts, _ in division])
            local = np.array([local for _, local in division]) @ counts
            least = float(np.maximum(seconds, earlier)[met].min())
            replicas = tuple(counts for counts, _ in division)
            mixes.append(Mix(least, tuple(counts.sum(axis=0).tolist()), tuple(local.tolist()), replicas))
    return sorted(mixes)


def undominated(mixes: Sequence[Mix], locality: bool) -> list[Mix]:
    """Of mixes in order. With `locality`, one with fewer local GPUs is kept too."""
    kept: list[Mix] = []
    for mix in mixes:
        if not any(
            all(map(le, other.counts, mix.counts)) and (not locality or all(map(le, other.local, mix.local)))
            for other in kept
        ):
            kept.append(mix)
    return kept


def _divisions(parts: Sequence[_Part], left: Counts, most: int) -> Iterator[tuple[_Part, ...]]:
    for index, part in enumerate(parts if most else ()):
        if min(rest := tuple(map(sub, left, part[0]))) >= 0:
            yield (part,)
            yield from ((part, *others) for others in _divisions(parts[index:], rest, most - 1))
