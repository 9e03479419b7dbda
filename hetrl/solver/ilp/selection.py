"""One layout for each task and whether it is offloaded, within the memory of every GPU and host."""

from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from hetrl.cost.layout import Layout
from hetrl.cost.topology import Floats, Topology
from hetrl.solver.ilp.column import Column
from hetrl.solver.ilp.programme import Linear, Programme, add_up, value, weighted
from hetrl.spec.workload import Task


class Family(NamedTuple):
    """Columns that are alike in some respect: one of them, and whether any is picked."""

    column: Column
    picked: Linear


class Selection:
    def __init__(
        self, programme: Programme, topology: Topology, columns: Mapping[Task, Sequence[Column]], limit: float
    ) -> None:
        self.programme, self.topology = programme, topology
        self.picked = {task: {column: programme.flag() for column in own} for task, own in columns.items()}
        self.offloaded = {task: programme.flag() for task in columns}
        for picked in self.picked.values():
            programme.require(add_up(picked.values()) == 1)
        self._limit_memory(limit)

    def of(self, task: Task, figure: Callable[[Column], float]) -> Linear:
        """The figure of the task's layout."""
        return weighted((flag, figure(column)) for column, flag in self.picked[task].items())

    def by_gpu(self, task: Task, figures: Callable[[Column], Floats]) -> list[Linear]:
        flags, table = self.picked[task].values(), np.array([figures(column) for column in self.picked[task]])
        return [self.programme.named(weighted(zip(flags, row, strict=True))) for row in table.T.tolist()]

    def families(self, task: Task, key: Callable[[Column], Hashable]) -> dict[Hashable, Family]:
        members: dict[Hashable, list[Column]] = {}
        for column in self.picked[task]:
            members.setdefault(key(column), []).append(column)
        picked = self.picked[task]
        return {key: Family(own[0], weighted((picked[c], 1) for c in own)) for key, own in members.items()}

    def slices(self, task: Task, gpu: int) -> dict[Hashable, Family]:
        """By which slice of the model one GPU holds."""
        return self.families(task, lambda column: column.holdings.slice_key[gpu])

    def loading(self, task: Task, loads: Floats) -> Linear:
        """Whether its layout loads every link at least so much."""
        return self.of(task, lambda c: c.like.loads is not None and bool((c.like.loads >= loads).all()))

    def alike(self, task: Task, key: Callable[[Layout], Hashable]) -> list[tuple[Layout, Linear]]:
        """Families by what does not depend on the GPUs' names, each with a variable of its own."""
        families = self.families(task, lambda column: key(column.like)).values()
        return [(column.like, self.programme.named(picked)) for column, picked in families]

    def chosen(self) -> tuple[dict[Task, Column], dict[Task, bool]]:
        """In the last solution, with what it offloads."""
        columns = {task: max(own, key=lambda column: value(own[column])) for task, own in self.picked.items()}
        return columns, {task: value(flag) > 0.5 for task, flag in self.offloaded.items()}

    def differences(self, columns: Mapping[Task, Column], offload: Mapping[Task, bool]) -> Linear:
        others = (1 - self.picked[task][column] for task, column in columns.items())
        return add_up(
            [*others, *(1 - flag if offload[task] else flag for task, flag in self.offloaded.items())]
        )

    def _limit_memory(self, limit: float) -> None:
        """Sizes are shares of a GPU, so 1 switches any of them off."""
        programme, topology, tasks = self.programme, self.topology, list(self.picked)
        state = {task: self.by_gpu(task, lambda c: c.holdings.state / topology.memory) for task in tasks}
        working = {task: self.by_gpu(task, lambda c: c.holdings.working / topology.memory) for task in tasks}
        parked: list[list[Linear]] = [[] for _ in topology.machines]
        for gpu, node in enumerate(topology.node_of.tolist()):
            resident = {task: programme.number() for task in tasks}
            for task, offloaded in self.offloaded.items():
                away = programme.number()
                programme.require(resident[task] >= state[task][gpu] - offloaded)
                programme.require(away >= state[task][gpu] + offloaded - 1)
                programme.require(resident[task] + away >= state[task][gpu])
                parked[node].append(away * float(topology.memory[gpu] / topology.host_memory[node]))
            room = float(limit - topology.reserve[gpu] / topology.memory[gpu])
            for task in tasks:
                others = add_up(resident[other] for other in tasks if other != task)
                programme.require(others + state[task][gpu] + working[task][gpu] <= room)

        def on_hosts(column: Column) -> Floats:
            shares: Floats = np.bincount(topology.node_of, column.holdings.on_host) / topology.host_memory
            return shares

        always = [self.by_gpu(task, on_hosts) for task in tasks]
        for node, shares in enumerate(parked):
            programme.require(add_up([*shares, *(own[node] for own in always)]) <= limit)
