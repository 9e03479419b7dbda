"""The exact programme: a selection of layouts on named GPUs, timed just as the evaluator times them.

Two costs depend on several layouts at once: the network's part of a weight move, and sharing a link. They
begin as under-estimates, and each solution that the evaluator finds slower adds the cuts that it broke.
"""

from collections.abc import Callable, Hashable, Mapping, Sequence
from itertools import permutations

import numpy as np

from hetrl.cost.evaluator import LINKED, WEIGHT_USERS, Evaluator, Step
from hetrl.cost.layout import Layout
from hetrl.cost.residency import offload_seconds
from hetrl.cost.schedule import rivals_of
from hetrl.cost.topology import Floats
from hetrl.cost.transfers import batch_seconds, local_move_seconds, weight_seconds
from hetrl.solver.ilp.column import Column
from hetrl.solver.ilp.programme import Linear, add_up, value, weighted
from hetrl.solver.ilp.selection import Selection
from hetrl.solver.ilp.shortfalls import Shortfall, shortfalls
from hetrl.solver.ilp.timetable import Timetable
from hetrl.spec.workload import Task

_SLACK = 1e-7
# A cut is worked out for this many of a task's slicings, the quickest first.
_CUT_BREADTH = 400


class Exact:
    def __init__(self, selection: Selection, evaluator: Evaluator, horizon: float) -> None:
        self.selection, self.evaluator, self.horizon = selection, evaluator, horizon
        self.programme, self.topology, tasks = selection.programme, evaluator.topology, list(evaluator.works)
        self._gpus = {task: selection.by_gpu(task, lambda c: c.used) for task in tasks}
        self.timetable = Timetable(self.programme, evaluator, self._gpus, [1] * len(self.topology.names))
        self._offloading = {task: self._time_task(task) for task in tasks}
        busy = {t: selection.by_gpu(t, lambda c: c.like.seconds / horizon * c.used) for t in tasks}
        for gpu in range(len(self.topology.names)):
            self.timetable.limit_load({task: times[gpu] for task, times in busy.items()}, 1)
        self._users = {t: [u for u in users if u in tasks] for t, users in WEIGHT_USERS.items() if t in tasks}
        self._spreads = {
            task: selection.alike(task, lambda layout: layout.copies.tobytes())
            for task in tasks
            if task in LINKED
        }
        self._deliver_batches()
        for trainer, users in self._users.items():
            self._move_weights(trainer, users)
        self._order_by_need()

    def step(self) -> Step:
        """The last solution, as the evaluator costs it."""
        columns, offload = self.selection.chosen()
        layouts = {task: column.layout for task, column in columns.items()}
        return self.evaluator.step(
            layouts, self.timetable.order(), self.evaluator.workload.mode == "async", offload
        )

    def learn(self, step: Step) -> None:
        """Rule out the last solution, which was costed as `step`, and others that are wrong as it was."""
        (columns, offload), table = self.selection.chosen(), self.timetable
        for trainer, move in step.weight_moves.items():
            if move.seconds / self.horizon > value(table.moves[trainer]) + _SLACK:
                self._cut_move(trainer, self._users[trainer], columns)
                # A second user only adds to a move, unless its region can pass weights on to a third.
                if len(self._users[trainer]) > 1 and len(self.topology.regions) <= 2:
                    for user in self._users[trainer]:
                        self._cut_move(trainer, [user], columns)
        for task, rivals in rivals_of(step.layouts, step.order, step.asynchronous).items():
            if rivals and step.spans[task].seconds / self.horizon > value(table.seconds[task]) + _SLACK:
                self._cut_rivals(task, rivals)
        flags = [flag for flag in table.before.values() if not isinstance(flag, int)]
        reordered = add_up(1 - flag if value(flag) > 0.5 else flag for flag in flags)
        self.programme.require(self.selection.differences(columns, offload) + reordered >= 1)

    def _time(self, task: Task, seconds: Callable[[Column], float]) -> Linear:
        return self.selection.of(task, lambda column: min(2.0, seconds(column) / self.horizon))

    def _time_task(self, task: Task) -> Linear:
        programme, offloading = self.programme, self.programme.number()
        copying = self._time(task, lambda column: offload_seconds(task, column.like))
        programme.require(
            offloading >= copying - max(copying.values(), default=0) * (1 - self.selection.offloaded[task])
        )
        programme.require(
            self.timetable.seconds[task] >= self._time(task, lambda c: c.like.seconds) + offloading
        )
        return offloading

    def _deliver_batches(self) -> None:
        table = self.timetable
        waiting = [(source, reader, table.start[reader]) for source, reader in sorted(table.needs)]
        if self.evaluator.workload.mode == "async":
            waiting += [("rollout", reader, table.end) for reader in table.tasks if reader != "rollout"]
        nodes = {task: self.selection.alike(task, lambda layout: layout.node_mask) for task in table.tasks}
        for source, reader, ready in waiting:
            for layout, picked in nodes[reader]:
                delays = [min(2.0, batch_seconds(other, layout) / self.horizon) for other, _ in nodes[source]]
                delay = add_up(
                    seconds * flag for seconds, (_, flag) in zip(delays, nodes[source], strict=True)
                )
                self.programme.require(ready >= table.finish(source) + delay - max(delays) * (1 - picked))

    def _move_weights(self, trainer: Task, users: Sequence[Task]) -> None:
        """A GPU copies each slice that its trainer does not hold, and a region waits for each such layer."""
        programme, topology, work = self.programme, self.topology, self.evaluator.works[trainer]
        moved, inside = programme.flag(), programme.number()
        fixed = local_move_seconds(topology, work, 0.0)
        for gpu, node in enumerate(topology.node_of.tolist()):
            held = self.selection.slices(trainer, gpu)
            copying = []
            for user in users:
                missing = []
                for key, (column, picked) in self.selection.slices(user, gpu).items():
                    if size := column.holdings.weights[gpu]:
                        missing.append(lacks := programme.number())
                        programme.require(lacks >= picked - (held[key].picked if key in held else 0))
                        seconds = local_move_seconds(topology, work, size / topology.bus_rate[node]) - fixed
                        copying.append(min(2.0, float(seconds) / self.horizon) * lacks)
                programme.require(moved >= add_up(missing))
            programme.require(inside >= add_up(copying))
        between = programme.number()
        for way in shortfalls(topology, work):
            programme.require(between >= self._making_up(way, trainer, users))
        programme.require(
            self.timetable.moves[trainer] >= min(2.0, fixed / self.horizon) * moved + inside + between
        )

    def _making_up(self, way: Shortfall, trainer: Task, users: Sequence[Task]) -> Linear:
        waits = [self.programme.number() for _ in way.seconds.T]

        def amounts(task: Task, amount: Callable[[Layout], Floats]) -> list[Linear]:
            flags = [picked for _, picked in self._spreads[task]]
            table = np.array([amount(layout).ravel() for layout, _ in self._spreads[task]])
            return [weighted(zip(flags, row, strict=True)) for row in table.T.tolist()]

        held = amounts(trainer, way.held)
        for user in users:
            for cell, wanted in enumerate(amounts(user, way.wanted)):
                seconds = min(2.0, float(way.seconds.flat[cell]) / self.horizon)
                self.programme.require(waits[cell % len(waits)] >= seconds * (wanted - held[cell]))
        return add_up(waits)

    def _order_by_need(self) -> None:
        """One task follows another only by need, a shared GPU, or through a third. The rest are rivals."""
        programme, table = self.programme, self.timetable

        def both(a: Linear, b: Linear) -> Linear:
            joint = programme.number()
            programme.require(joint <= a)
            programme.require(joint <= b)
            return joint

        for a, b in permutations(table.tasks, 2):
            if not isinstance(table.before[a, b], int):
                shared = map(both, self._gpus[a], self._gpus[b])
                through = (
                    both(table.before[a, c], table.before[c, b]) for c in table.tasks if c not in (a, b)
                )
                programme.require(table.before[a, b] <= add_up([*shared, *through]))

    def _cut_move(self, trainer: Task, users: Sequence[Task], chosen: Mapping[Task, Column]) -> None:
        """For each of the tasks in turn: what the move takes under its other slicings, if the rest stay."""
        tasks = [trainer, *users]
        families = {task: self.selection.families(task, lambda column: column.slices) for task in tasks}
        for pivot in tasks:
            quickest = sorted(families[pivot].values(), key=lambda family: family.column.like.seconds)
            others: dict[Hashable, Linear] = {f.column.slices: f for f in quickest[:_CUT_BREADTH]}
            others[chosen[pivot].slices] = families[pivot][chosen[pivot].slices]
            terms = []
            for column, picked in others.values():
                source, *followers = ((column if task == pivot else chosen[task]).layout for task in tasks)
                terms.append((min(2.0, weight_seconds(source, followers) / self.horizon), picked))
            changed = add_up(
                1 - families[task][chosen[task].slices].picked for task in tasks if task != pivot
            )
            moving = add_up(seconds * picked for seconds, picked in terms)
            self.programme.require(
                self.timetable.moves[trainer] >= moving - max(s for s, _ in terms) * changed
            )

    def _cut_rivals(self, task: Task, rivals: Mapping[Task, Floats]) -> None:
        """What each of its layouts takes beside rivals that load the links at least so much."""
        loads, table = list(rivals.values()), self.timetable
        beside = self._time(task, lambda column: column.like.seconds_beside(loads))
        relieved = add_up(
            1 - self.selection.loading(rival, load) + table.ordered(task, rival)
            for rival, load in rivals.items()
        )
        self.programme.require(
            table.seconds[task] >= beside + self._offloading[task] - max(beside.values()) * relieved
        )
