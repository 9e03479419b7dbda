"""A draft: each GPU is in one of three lanes, and each task runs on some neighbouring lanes."""

from typing import NamedTuple

from hetrl.cost.caching import remembered

LANES = LEFT, MIDDLE, RIGHT = 1, 2, 4
ALL = LEFT | MIDDLE | RIGHT
SPANS = (LEFT, MIDDLE, RIGHT, LEFT | MIDDLE, MIDDLE | RIGHT, ALL)
"""The sets of lanes that a task may have, as bits."""

Scheme = tuple[int, ...]
"""A span for every task."""


class Piece(NamedTuple):
    """Some GPUs of one class."""

    gpu_class: int
    lane: int  # its bit
    gpus: int


Team = tuple[Piece, ...]
"""A trainer's pipelines run in turn through those pieces of a team that are in its lanes."""

Crew = tuple[tuple[int, int], ...]
"""What one trainer has of a team: each class, and its GPUs."""


class Draft(NamedTuple):
    spans: Scheme
    teams: tuple[Team, ...]
    barred: tuple[int, ...]  # by task, a bit for each class that it keeps off, to spare sending weights there

    def crews(self, span: int) -> tuple[Crew, ...]:
        return tuple([crew for team in self.teams if (crew := _crew(team, span))])


@remembered(16384)
def _crew(team: Team, span: int) -> Crew:
    gpus: dict[int, int] = {}
    for gpu_class, lane, count in team:
        if lane & span:
            gpus[gpu_class] = gpus.get(gpu_class, 0) + count
    return tuple(gpus.items())
