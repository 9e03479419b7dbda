"""The figures of a space's columns as arrays, all of them read from the cost model."""

import math
from collections.abc import Iterator, Mapping, Sequence
from itertools import product
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from hetrl.cost.layout import Layout
from hetrl.cost.residency import memory_use, offload_seconds
from hetrl.cost.topology import Floats, Ints
from hetrl.cost.weight_sync import Receivers, weight_sync_table
from hetrl.solver.space import Placement, Space
from hetrl.spec.workload import Task


class OptionArrays(NamedTuple):
    """Each field has a row for each option, or for each set of options with the least of their figures."""

    seconds: Floats  # by task; 0 for those of other units
    uses: NDArray[np.uint8]  # by GPU, with a bit for each task
    symmetry: Floats  # by cell: its unit's `symmetry_weight`, where the cell is in the footprint
    resident: NDArray[np.float32]  # as shares of each GPU, as is the next. They are large on a fleet.
    running: NDArray[np.float32]  # beside that, for its most demanding task
    on_host: Floats  # as shares of each host


class Pairs(NamedTuple):
    """A time for each pair of choices of two tasks: a weight sync, or what both trainers take together."""

    left: Task
    right: Task
    lefts: Ints
    rights: Ints
    table: Floats  # infinite for a pair that is ruled out


class ColumnTables:
    """An option is a column with the tasks that it offloads."""

    def __init__(self, space: Space, violation: float, horizon: float) -> None:
        """Of the columns within that violation of memory, which might be part of a step within `horizon`."""
        self.space, self.tasks, self.violation = space, list(space.evaluator.costs), violation
        self.placements: list[Placement] = []
        self.layouts: list[Mapping[Task, Layout]] = []
        found = [(len(self.layouts) - 1, row) for own in self._columns(horizon) for row in self._options(own)]
        self.column_of: Ints = np.array([column for column, _ in found], np.intp)
        fields = range(len(OptionArrays._fields))
        self.options = OptionArrays._make(np.array([row[field] for _, row in found]) for field in fields)
        self._syncs: dict[tuple[Task, Task], tuple[Ints, Ints, Receivers, Floats]] = {}

    def grouped_by_gpus(self) -> list[Ints]:
        """The options in sets that give the same tasks the same GPUs, each from its quickest."""
        sets: dict[bytes, list[int]] = {}
        for option in sorted(range(len(self.column_of)), key=lambda own: self.options.seconds[own].sum()):
            key = self.options.uses[option].tobytes() + self.options.symmetry[option].tobytes()
            sets.setdefault(key, []).append(option)
        return [np.array(options) for options in sets.values()]

    def merged(self, sets: Sequence[Ints]) -> OptionArrays:
        options, starts = np.concatenate(sets), _starts(sets)
        return OptionArrays._make(np.minimum.reduceat(field[options], starts) for field in self.options)

    def syncs(self, pairs: Pairs, sets: Sequence[Ints], horizon: float) -> Floats:
        """The least exposed sync between each pair of sets, of those whose rest is within `horizon`."""
        trainer, user = pairs.left, pairs.right
        if (trainer, user) not in self._syncs:
            (trainer_ids, sources), (user_ids, users) = self._distinct(trainer), self._distinct(user)
            unknown = np.full((len(sources), len(users), 2), math.nan)
            footprints = np.array([self.placements[column].footprint for column in sources], object)
            for number, column in enumerate(users):
                if self.space.is_aligned(own := self.placements[column]):
                    unknown[footprints != own.footprint, number] = math.inf
            receivers = Receivers.of([self.layouts[column][user] for column in users])
            self._syncs[trainer, user] = trainer_ids, user_ids, receivers, unknown
        trainer_ids, user_ids, receivers, known = self._syncs[trainer, user]
        table = np.full(pairs.table.shape, math.inf)
        evaluator = self.space.evaluator
        ways, has_more = evaluator.transports_to(user).values(), len(evaluator.weight_users[trainer]) > 1
        for choice, allowed in zip(range(len(table)), np.isfinite(pairs.table), strict=True):
            if not (partners := [sets[place] for place in pairs.rights[allowed].tolist()]):
                continue
            wanted = user_ids[self.column_of[np.concatenate(partners)]]
            for column in np.unique(self.column_of[sets[pairs.lefts[choice]]]).tolist():
                self.space.budget.check()
                own = known[trainer_ids[column]]
                if len(new := np.unique(wanted[np.isnan(own[wanted, 0])])):
                    some = Receivers._make(field[new] for field in receivers)
                    own[new] = weight_sync_table(self.layouts[column][trainer], some, ways, has_more)
                exposed = np.where(own[wanted, 1] <= horizon, own[wanted, 0], math.inf)
                least = np.minimum.reduceat(exposed, _starts(partners))
                table[choice, allowed] = np.minimum(table[choice, allowed], least)
        return table

    def _distinct(self, task: Task) -> tuple[Ints, list[int]]:
        """Many columns hold the weights alike. A number for each column, and a column for each number."""
        numbers, found = np.zeros(len(self.layouts), np.intp), dict[object, tuple[int, int]]()
        for column, (place, layouts) in enumerate(zip(self.placements, self.layouts, strict=True)):
            if own := layouts.get(task):
                held = own.gpu_bytes.weights, own.gpu_bytes.slice_key, own.weight_copies
                key = place.footprint, self.space.is_aligned(place), *(part.tobytes() for part in held)
                numbers[column] = found.setdefault(key, (len(found), column))[0]
        return numbers, [column for _, column in found.values()]

    def _columns(self, horizon: float) -> Iterator[Mapping[Task, bool]]:
        """Adds each, and gives what it has settled about offloading. Equal variants count once."""
        space, seen = self.space, set()
        for unit in dict.fromkeys(unit for units in space.groupings for unit in units):
            for placement in space.placements(unit):
                is_hopeless = space.step_lower_bound(placement) > horizon
                if (
                    is_hopeless
                    or not (column := space.column(placement))
                    or column.violation > self.violation
                ):
                    continue
                shares = (share for layout in space.layouts(placement).values() for share in layout.shares)
                replicas = ((group.config, group.gpus.tobytes(), sequences) for group, sequences in shares)
                if (key := (*placement[:2], *column.offload.values(), *replicas)) not in seen:
                    seen.add(key)
                    self.placements.append(placement)
                    self.layouts.append(space.exact_layouts(placement))
                    yield column.offload

    def _options(self, given: Mapping[Task, bool]) -> Iterator[OptionArrays]:
        """Of the last column. A task with no state on its GPUs has nothing to offload."""
        space, layouts, (unit, footprint, _) = self.space, self.layouts[-1], self.placements[-1]
        topology = space.evaluator.topology
        symmetry = np.array(
            [float(space.symmetry_weight(unit) * bool(footprint & cell)) for cell in space.cells()]
        )
        offloads = (
            [given[task]] if task in given else [False, True][: 1 + bool(layout.host_copy_seconds)]
            for task, layout in layouts.items()
        )
        for flags in product(*offloads):
            offloaded = {task for task, flag in zip(layouts, flags, strict=True) if flag}
            seconds, uses = np.zeros(len(self.tasks)), np.zeros(len(topology.names), np.uint8)
            resident, running, on_host = np.zeros((3, len(topology.names)))
            for task, layout in layouts.items():
                use, index = memory_use(task, layouts, offloaded), self.tasks.index(task)
                seconds[index] = layout.seconds + offload_seconds(task, layout) * (task in offloaded)
                uses |= (use.while_running > 0) * np.uint8(1 << index)
                resident += 0 if use.always is None else use.always
                running, on_host = np.maximum(running, use.while_running), on_host + use.on_host
            hosts = np.add.reduceat(on_host, topology.first_gpus) / topology.host_memory
            shares = ((own / topology.memory).astype(np.float32) for own in (resident, running))
            yield OptionArrays._make((seconds, uses, symmetry, *shares, hosts))


def _starts(sets: Sequence[Ints]) -> Ints:
    return np.cumsum([0, *map(len, sets[:-1])])
