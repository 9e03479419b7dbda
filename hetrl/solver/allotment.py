"""Levels 2 and 3: how many GPUs each group starts with, and which."""

import math
from collections.abc import Iterator, Sequence
from itertools import product
from random import Random

from hetrl.solver.candidate import Candidate, Style
from hetrl.solver.groupings import Group, Grouping
from hetrl.solver.packing import spare
from hetrl.solver.space import Space
from hetrl.solver.tuning import ROOMS


def everything_shared(space: Space) -> Iterator[Candidate]:
    """Every task on all GPUs, from the quickest way to the leanest."""
    tasks = tuple(range(len(space.tasks)))
    counts = tuple((gpu_class.size,) * len(tasks) for gpu_class in space.classes)
    for room, on_cpu in product(ROOMS, (False, True)):
        styles = tuple(
            Style(regular=space.grouped, room=room, optimizer_on_cpu=on_cpu and work.kind == "train")
            for work in space.works
        )
        yield Candidate(tasks, tasks, (0,) * len(tasks), counts, styles)


def at_home(space: Space) -> Iterator[Candidate]:
    """Every task in the strongest region, and then on its strongest class: no slow link is crossed."""
    shared, every_task = next(everything_shared(space)), range(len(space.tasks))
    strength = [space.speed(every_task, index) * c.size for index, c in enumerate(space.classes)]
    regions = [gpu_class.site.region for gpu_class in space.classes]
    home = max(regions, key=lambda home: sum(s for s, r in zip(strength, regions, strict=True) if r == home))
    local = [index for index, region in enumerate(regions) if region == home]
    for kept in (local, [max(local, key=strength.__getitem__)]):
        counts = (c if index in kept else (0,) * len(c) for index, c in enumerate(shared.counts))
        yield shared._replace(counts=tuple(counts))


def allot(space: Space, grouping: Grouping, spread: float, rng: Random) -> Candidate:
    """Give each group GPUs in proportion to its work, scattered by `spread`. Trainers choose first."""
    groups = sorted(grouping.groups, key=lambda group: (not space.trains(group), rng.random()))
    stack = tuple(task for group in groups for task in group)
    counts = [[0] * len(stack) for _ in space.classes]
    candidate = Candidate(grouping.order, stack, grouping.apart, (), (Style(regular=True),) * len(stack))
    weight = {group: space.ideal_seconds(group) * math.exp(rng.gauss(0, spread)) for group in groups}

    for place, group in enumerate(groups):
        free = [spare(candidate, counts[i], c.size, group[0]) for i, c in enumerate(space.classes)]
        waiting = [other for other in groups[place + 1 :] if grouping.apart[group[0]] >> other[0] & 1]
        part = weight[group] / (weight[group] + sum(weight[other] for other in waiting))
        ranking = _preference(space, group, free, rng)
        if space.trains(group) and waiting:
            ranking = _within_reach(space, ranking, rng)
        taken = _take(space, group, free, ranking, part, len(waiting))
        for index, count in taken.items():
            for task in group:
                counts[index][task] = count
    return candidate._replace(counts=tuple(map(tuple, counts)))


def _preference(space: Space, group: Group, free: Sequence[int], rng: Random) -> list[int]:
    """The classes with free GPUs: a strong one, then those well connected to it that suit the group."""
    indexes = [index for index, count in enumerate(free) if count > 0]
    if not indexes:
        return []
    strength = [space.speed(group, index) * free[index] for index in indexes]
    anchor = rng.choices(indexes, [(s / max(strength)) ** 2 for s in strength])[0]
    routes = space.evaluator.topology.routes[space.classes[anchor].site.region]
    every_task = tuple(range(len(space.tasks)))

    def appeal(index: int) -> tuple[bool, float]:
        suits = space.speed(group, index) / space.speed(every_task, index)
        rate = min(routes[space.classes[index].site.region].rate, 1e3 * space.classes[anchor].site.nic_rate)
        return index == anchor, rate * space.speed(group, index) * suits * math.exp(rng.gauss(0, 0.2))

    return sorted(indexes, key=appeal, reverse=True)


def _within_reach(space: Space, ranking: list[int], rng: Random) -> list[int]:
    """Only the first few regions, since gradients over slow links can cost more than GPUs gain."""
    regions = list(dict.fromkeys(space.classes[index].site.region for index in ranking))
    reached = regions[: round((len(regions) + 0.49) ** rng.random() ** 0.7)]
    return [index for index in ranking if space.classes[index].site.region in reached]


def _take(
    space: Space, group: Group, free: Sequence[int], ranking: Sequence[int], part: float, leave: int
) -> dict[int, int]:
    """About `part` of all that is `free`, down the `ranking`, leaving a GPU for each of `leave` groups."""
    if not leave:
        return {index: free[index] for index in ranking}
    wanted = part * sum(space.speed(group, index) * max(0, count) for index, count in enumerate(free))
    total = sum(max(0, count) for count in free)
    most = total - leave * (max(space.grains) if total > leave * max(space.grains) else 1)
    taken: dict[int, int] = {}
    for index in ranking:
        speed, grain = space.speed(group, index), space.grains[index]
        count = min(free[index], most, max(round(wanted / speed / grain) * grain, 0 if taken else grain))
        if count > 0:
            taken[index] = count
            wanted, most = wanted - count * speed, most - count
    return taken
