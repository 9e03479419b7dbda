"""The cluster in so few parts that every way of dealing them to the lanes can be tried."""

from collections.abc import Sequence

from hetrl.solver.draft.lanes import Crew
from hetrl.solver.space import Space


def units(space: Space, most: int) -> list[Crew]:
    """Classes are joined, the weak and well connected first; or cut, between nodes while that is possible."""
    classes, rates = space.classes, space.evaluator.topology.route_rate
    speeds = [space.speed(range(len(space.tasks)), index) for index in range(len(classes))]
    found: list[Crew] = [((index, gpu_class.size),) for index, gpu_class in enumerate(classes)]

    def speed(unit: Crew) -> float:
        return sum(speeds[index] * gpus for index, gpus in unit)

    def distance(place: int) -> tuple[float, float]:
        one, other = found[place : place + 2]
        rate = rates[classes[one[-1][0]].site.region, classes[other[0][0]].site.region]
        return -rate, speed(one) + speed(other)

    def nodes(unit: Crew) -> int:
        return unit[0][1] // classes[unit[0][0]].site.per_node

    while len(found) > most:
        place = min(range(len(found) - 1), key=distance)
        found[place : place + 2] = [found[place] + found[place + 1]]
    while len(found) < most and (divisible := [unit for unit in found if unit[0][1] > 1]):
        ((index, gpus),) = unit = max(divisible, key=lambda unit: (nodes(unit) > 1, speed(unit)))
        part = nodes(unit) // 2 * classes[index].site.per_node or gpus // 2
        place = found.index(unit)
        found[place : place + 1] = ((index, gpus - part),), ((index, part),)
    return found


def subsets(parts: Sequence[Crew], classes: int) -> list[tuple[int, ...]]:
    """The GPUs of each class in every set of `parts`, by the set's bits."""
    found = [(0,) * classes]
    for part in map(dict, parts):
        found += [tuple([n + part.get(index, 0) for index, n in enumerate(counts)]) for counts in found]
    return found
