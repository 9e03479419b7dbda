"""Level 1: which tasks share GPUs, and which run side by side."""

from collections.abc import Iterable, Iterator, Sequence
from itertools import combinations, product, zip_longest
from typing import NamedTuple

from hetrl.solver.space import Space, longest_path

Group = tuple[int, ...]


class Grouping(NamedTuple):
    groups: tuple[Group, ...]  # tasks that start out on the same GPUs
    apart: tuple[int, ...]
    order: tuple[int, ...]


def disjoint_groupings(space: Space, most: int) -> list[Grouping]:
    """The paper's partitions of the tasks: at most `most`, those that would idle least on a perfect network.

    Keeping the trainers apart idles more but spares slow links, so both kinds are taken in turn.
    """
    gpus, tasks = sum(gpu_class.size for gpu_class in space.classes), tuple(range(len(space.tasks)))
    seconds = [space.ideal_seconds((task,)) for task in tasks]
    kinds: dict[int, list[tuple[Group, ...]]] = {}
    partitions = (groups for groups in _partitions(tasks) if len(groups) <= gpus)
    for groups in sorted(partitions, key=lambda groups: _ideal_step(space, groups, seconds)):
        kinds.setdefault(sum(map(space.trains, groups)), []).append(groups)
    ranked = [groups for in_turn in zip_longest(*kinds.values()) for groups in in_turn if groups]
    return [Grouping(groups, _apart(len(tasks), combinations(groups, 2)), tasks) for groups in ranked[:most]]


def _ideal_step(space: Space, groups: Sequence[Group], seconds: Sequence[float]) -> float:
    """With the GPUs divided in proportion to work. Each further group costs a little, for its transfers."""
    group_of = {task: group for group in groups for task in group}
    tasks = range(len(seconds))
    waits = {t: [o for o in range(t) if o in group_of[t] or space.needs(t, o)] for t in tasks}
    stretched = [seconds[t] / sum(seconds[o] for o in group_of[t]) for t in tasks]
    return longest_path(waits, stretched) + 0.02 * len(groups)


def _partitions(tasks: Group) -> Iterator[tuple[Group, ...]]:
    if not tasks:
        yield ()
        return
    for rest in _partitions(tasks[1:]):
        yield (tasks[:1], *rest)
        for index, group in enumerate(rest):
            yield (*rest[:index], tasks[:1] + group, *rest[index + 1 :])


def _apart(tasks: int, pairs: Iterable[Sequence[Group]]) -> tuple[int, ...]:
    masks = [0] * tasks
    for one, other in pairs:
        for a, b in product(one, other):
            masks[a] |= 1 << b
            masks[b] |= 1 << a
    return tuple(masks)
