"""Which task runs on which GPU, by region and node. Nodes that look the same are drawn once."""

from collections import Counter
from collections.abc import Mapping, Sequence
from itertools import groupby
from typing import NamedTuple

from hetrl.report.names import index_ranges, node_ranges
from hetrl.spec.cluster import Machine
from hetrl.spec.plan import Plan
from hetrl.spec.workload import TASKS, Task

# In a larger node, neighbours that run the same tasks share a column.
_MOST_COLUMNS = 16
_IDLE = "idle"


class Seat(NamedTuple):
    """A GPU's place in a task."""

    replica: int
    stage: int  # from 1, or 0 if the replica has only one


class Cell(NamedTuple):
    columns: int
    stage: int | None  # as in `Seat`; None where the task does not run


class Drawing(NamedTuple):
    types: tuple[tuple[str, str], ...]  # each type of GPU, and its indexes
    columns: tuple[str, ...]
    rows: tuple[tuple[str, tuple[Cell, ...]], ...]  # none if the whole node is idle


class NodeGroup(NamedTuple):
    names: list[str]
    ranges: list[str]
    drawing: Drawing


class Region(NamedTuple):
    name: str
    nodes: int
    gpus: int
    idle: int
    task_gpus: dict[Task, int]
    groups: list[NodeGroup]


_Seats = Mapping[Task, Seat]


def regions(plan: Plan) -> list[Region]:
    """Those with the most GPUs at work come first."""
    seats = _seats(plan)
    members: dict[str, list[Machine]] = {}
    for machine in plan.cluster.machines:
        members.setdefault(machine.region, []).append(machine)
    found = (_region(name, machines, seats) for name, machines in members.items())
    return sorted(found, key=lambda region: region.idle - region.gpus)


def _seats(plan: Plan) -> dict[str, dict[Task, Seat]]:
    seats: dict[str, dict[Task, Seat]] = {}
    for name, task in plan.tasks.items():
        for number, replica in enumerate(task.replicas):
            for place, stage in enumerate(replica.stages, start=int(len(replica.stages) > 1)):
                for gpu in stage.gpus:
                    seats.setdefault(gpu, {})[name] = Seat(number, place)
    return seats


def _region(name: str, machines: Sequence[Machine], seats: Mapping[str, _Seats]) -> Region:
    alike: dict[Drawing, list[str]] = {}
    everyone: list[_Seats] = []
    for machine in machines:
        own = [seats.get(f"{machine.name}:{index}", {}) for index in range(len(machine.gpus))]
        alike.setdefault(_drawing(machine, own), []).append(machine.name)
        everyone += own
    groups = [NodeGroup(names, node_ranges(names), drawing) for drawing, names in alike.items()]
    groups.sort(key=lambda group: (not group.drawing.rows, -len(group.names)))
    counts = Counter(task for own in everyone for task in own)
    return Region(name, len(machines), len(everyone), everyone.count({}), counts, groups)


def _drawing(machine: Machine, seats: Sequence[_Seats]) -> Drawing:
    indexes: dict[str, list[int]] = {}
    for index, gpu in enumerate(machine.gpus):
        indexes.setdefault(gpu.name, []).append(index)
    types = tuple((name, index_ranges(own)) for name, own in indexes.items())
    if not any(seats):
        return Drawing(types, (), ())
    columns = [[index] for index in range(len(seats))]
    if len(seats) > _MOST_COLUMNS:
        columns = [list(run) for _, run in groupby(range(len(seats)), lambda index: set(seats[index]))]
        seats = [dict.fromkeys(seats[column[0]], Seat(0, 0)) for column in columns]
    rows: dict[str, list[Seat | None]] = {task: [own.get(task) for own in seats] for task in TASKS}
    rows[_IDLE] = [None if own else Seat(0, 0) for own in seats]
    drawn = tuple((name, _cells(row)) for name, row in rows.items() if any(row))
    return Drawing(types, tuple(map(index_ranges, columns)), drawn)


def _cells(row: Sequence[Seat | None]) -> tuple[Cell, ...]:
    return tuple(Cell(len(list(run)), seat.stage if seat else None) for seat, run in groupby(row))
