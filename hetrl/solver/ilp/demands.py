"""What a task asks of the counting programme: enough GPUs, for long enough, to finish its batch."""

import math
from collections.abc import Mapping, Sequence
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from hetrl.cost.topology import Floats
from hetrl.solver.ilp.mixes import Mix
from hetrl.solver.ilp.patterns import Pattern, Patterns
from hetrl.solver.ilp.programme import Linear, Programme, add_up, weighted

_TANGENT_RATIO = 1.05
_MOST_TANGENTS = 40
# A deadline gets a binary if a pattern this near to the best is this much slower there than at the next.
_GOOD, _NOTABLE = 0.9, 0.005


class Demand(NamedTuple):
    """Times are shares of the horizon, and lists are by kind of GPU."""

    time: Linear
    with_sync: Linear
    single: Linear  # whether it is known to have one replica
    gpus: list[Linear]
    local_gpus: list[Linear]  # in local patterns
    gpu_time: list[Linear]


def by_mix(programme: Programme, mixes: Sequence[Mix], kinds: int, horizon: float) -> Demand:
    """On a small cluster the task picks one of all the mixes of patterns, whose times are known."""
    picked = [(programme.flag(), mix, mix.seconds / horizon) for mix in mixes]
    programme.require(add_up(flag for flag, _, _ in picked) == 1)
    return Demand(
        weighted((flag, time) for flag, _, time in picked),
        weighted((flag, mix.with_sync / horizon) for flag, mix, _ in picked),
        weighted((flag, len(mix.replicas) == 1) for flag, mix, _ in picked),
        [weighted((flag, mix.counts[k]) for flag, mix, _ in picked) for k in range(kinds)],
        [weighted((flag, mix.local[k]) for flag, mix, _ in picked) for k in range(kinds)],
        [weighted((flag, time * mix.counts[k]) for flag, mix, time in picked) for k in range(kinds)],
    )


def by_rate(programme: Programme, patterns: Patterns, listed: Sequence[Pattern], horizon: float) -> Demand:
    """On a large one it has `n` of each pattern and a time `t`, which is within some deadline `d`.

    It needs `t * sum(n * rate[d]) >= sequences`. That is convex, and is written as its tangents.
    """
    sizes, time = patterns.kinds.sizes, programme.number(1)
    replicas = {pattern: programme.number() for pattern in listed}
    busy = {pattern: programme.number() for pattern in listed}  # replicas times their time

    def gpus(amounts: Mapping[Pattern, Linear], among: Sequence[Pattern]) -> list[Linear]:
        return [weighted((amounts[p], p.counts[kind]) for p in among) for kind in range(len(sizes))]

    demand = Demand(
        time,
        time,
        0,
        gpus(replicas, listed),
        gpus(replicas, [p for p in listed if p.local]),
        gpus(busy, listed),
    )
    for pattern in listed:
        programme.require(busy[pattern] <= replicas[pattern])
    for size, gpu_time in zip(sizes, demand.gpu_time, strict=True):
        programme.require(gpu_time <= size * time)

    def batches(amounts: Mapping[Pattern, Linear], deadline: int) -> Linear:
        scale = horizon / patterns.work.sequences
        return weighted((amount, scale * pattern.rates[deadline]) for pattern, amount in amounts.items())

    kept = _telling(listed, patterns.kinds.ideal_speeds(patterns.work))
    ends = patterns.deadlines[kept] / horizon
    within = [*(programme.flag() for _ in kept[1:]), 1]
    for sooner, later in pairwise(within):
        programme.require(sooner <= later)
    passed = zip(np.diff(ends, prepend=0).tolist(), within, strict=True)
    programme.require(time >= add_up(length * (1 - met) for length, met in passed))

    most, start = programme.named(batches(replicas, -1)), 0.8 * patterns.deadlines[0] / horizon
    for index, end, met in zip(kept, ends.tolist(), within, strict=True):
        rate = programme.named(batches(replicas, index))
        programme.require(batches(busy, index) >= met)
        count = min(_MOST_TANGENTS, math.ceil(math.log(end / start, _TANGENT_RATIO)))
        for point in np.geomspace(start, end, count + 1)[1:].tolist():
            programme.require(point * rate + time / point >= 2 * met + end / point * (1 - met))
        programme.require(end * most + time / end >= 2)
        start = end
    return demand


def _telling(patterns: Sequence[Pattern], ideal: Floats) -> list[int]:
    rates = np.array([pattern.rates / (ideal @ pattern.counts) for pattern in patterns])
    good = rates[rates[:, -1] >= _GOOD * rates[:, -1].max()]
    kept = [good.shape[1] - 1]
    for index in reversed(range(kept[0])):
        if (good[:, index] < (1 - _NOTABLE) * good[:, kept[-1]]).any():
            kept.append(index)
    return kept[::-1]
