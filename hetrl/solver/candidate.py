"""A plan as the search sees it: counts of GPUs per class, and a few choices that no formula makes."""

from collections.abc import Iterable
from typing import NamedTuple, Self

from hetrl.cost.constants import SAFE_MEMORY_SHARE


class Member(NamedTuple):
    """A class's part in a chain."""

    gpu_class: int
    width: int = 0  # of its stages
    gpus: int = 0  # by default, all that the task has left of the class


class Chain(NamedTuple):
    """Pipelines that run through some classes in turn. A 0 leaves that choice to the builder."""

    members: tuple[Member, ...] = ()
    replicas: int = 0
    across: bool = False


def tidy(chains: Iterable[Chain]) -> tuple[Chain, ...]:
    """A chain of one class that decides nothing is left to the builder."""
    return tuple(
        sorted(c for c in chains if len(c.members) > 1 or (c.members and (c.replicas or c.members[0].width)))
    )


class Degrees(NamedTuple):
    """One tensor and pipeline degree for a whole task."""

    width: int
    depth: int
    across: bool = False


class Style(NamedTuple):
    """How a task uses its GPUs. The builder arranges the classes that are in no chain."""

    chains: tuple[Chain, ...] = ()
    regular: bool = False  # as in the paper: one set of degrees on all of its GPUs, in place of chains
    degrees: Degrees | None = None
    room: float = SAFE_MEMORY_SHARE
    optimizer_on_cpu: bool = False
    weights_on_cpu: bool = False


Extent = tuple[int, int, int]
"""A class, the first of its GPUs that a task has, and how many."""


class Candidate(NamedTuple):
    """Tasks are indexes into the workload's tasks.

    In each class, a task's GPUs begin where those of the tasks that it is `apart` from, and follows
    in `stack`, end. Tasks that are not apart overlap and take turns, so any overlap can be written.
    """

    order: tuple[int, ...]
    stack: tuple[int, ...]
    apart: tuple[int, ...]  # for each task, a bit for each task that it keeps clear of
    counts: tuple[tuple[int, ...], ...]  # by class, then by task
    styles: tuple[Style, ...]

    def rivals(self, task: int) -> list[int]:
        return [other for other in self.stack if self.apart[task] >> other & 1]

    def group(self, task: int) -> list[int]:
        """The tasks that have the same GPUs as `task`, itself included."""
        alike = (other for other in self.stack if self.apart[other] == self.apart[task])
        by_task = list(zip(*self.counts, strict=True))
        return [other for other in alike if by_task[other] == by_task[task]]

    def classes(self, task: int) -> list[int]:
        return [index for index, counts in enumerate(self.counts) if counts[task]]

    def with_style(self, task: int, style: Style) -> Self:
        return self._replace(styles=(*self.styles[:task], style, *self.styles[task + 1 :]))

    def with_counts(self, index: int, counts: list[int]) -> Self:
        return self._replace(counts=(*self.counts[:index], tuple(counts), *self.counts[index + 1 :]))
