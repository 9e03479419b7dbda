"""All the layouts that the exact programme chooses among, on named GPUs."""

from collections.abc import Hashable, Iterable, Iterator, Mapping
from itertools import islice
from operator import le, sub

import numpy as np

from hetrl.cost.evaluator import LINKED, Evaluator
from hetrl.cost.layout import Layout
from hetrl.cost.memory import state_bytes
from hetrl.cost.topology import Floats, Ints
from hetrl.solver.budget import Budget
from hetrl.solver.ilp.arrangements import Places
from hetrl.solver.ilp.column import Column
from hetrl.solver.ilp.listing import Listing
from hetrl.solver.ilp.pareto import unbeaten
from hetrl.solver.ilp.sieve import Columns, in_time
from hetrl.solver.ilp.timetable import around
from hetrl.spec.workload import Task

_MOST_GPUS = 8
_MOST_SEQUENCES = 256
_MOST_ARRANGEMENTS = 20_000
# Of one task, before and after its GPUs are renamed in every way. They keep memory under 2 GiB.
_MOST_LAYOUTS = 60_000
_MOST_COLUMNS = 100_000

_Counts = tuple[int, ...]
"""GPUs in each place."""


def listable(evaluator: Evaluator) -> bool:
    """Whether the job is small enough to try."""
    if len(evaluator.topology.names) > _MOST_GPUS or evaluator.workload.sequences > _MOST_SEQUENCES:
        return False
    places = Places(evaluator.topology)
    for work in set(evaluator.works.values()):
        outlines = list(islice(places.outlines(work), _MOST_ARRANGEMENTS + 1))
        arrangements = places.arrangements(outlines, work.sequences)
        if len(outlines) > _MOST_ARRANGEMENTS or any(islice(arrangements, _MOST_ARRANGEMENTS, None)):
            return False
    return True


class Catalogue:
    """For GPUs that may be `limit` full."""

    def __init__(self, evaluator: Evaluator, limit: float, budget: Budget) -> None:
        self.evaluator, self.budget, self.places = evaluator, budget, Places(evaluator.topology)
        states = {
            task: state_bytes(work) * work.stage_parameters(work.model.layers, True, True)
            for task, work in evaluator.works.items()
        }
        room = limit * evaluator.topology.memory - evaluator.topology.reserve
        self._listings = {
            task: Listing(self.places, work, limit, room - (sum(states.values()) - states[task]), budget)
            for task, work in evaluator.works.items()
        }

    def columns(self, horizon: float) -> Columns | None:
        """If any step is within `horizon` seconds, so is one of these. None if they are too many."""
        tasks, ahead = list(self._listings), self.evaluator.workload.mode == "async"
        found: dict[Task, list[Column]] = {}
        quickest: dict[Task, dict[_Counts, float]] = {}
        # The more that is known of the others, the fewer layouts a task has time for.
        for task in sorted(tasks, key=lambda task: ahead and task == "rollout"):
            listed = list(islice(self._listed(task, horizon, quickest), _MOST_LAYOUTS + 1))
            if len(listed) > _MOST_LAYOUTS:
                return None
            if not listed:
                return dict.fromkeys(tasks, ())
            listed.sort(key=lambda entry: -entry[1].like.seconds)
            quickest[task] = {counts: column.like.seconds for counts, column in listed}
            found[task] = _pruned(task, (column for _, column in listed), self._listings[task].spare)

        found, renamings = (
            in_time(self.evaluator, {task: found[task] for task in tasks}, horizon),
            self.places.renamings(),
        )
        # Any plan can be renamed so that one task keeps the names that it has.
        for task in sorted(tasks, key=lambda task: len(found[task]))[:-1]:
            images = (
                image for column in found[task] for image in _images(column.like, renamings, self.budget)
            )
            if len(renamed := list(islice(images, _MOST_COLUMNS + 1))) > _MOST_COLUMNS:
                return None
            found[task] = _pruned(task, renamed, self._listings[task].spare)
        return found

    def _listed(
        self, task: Task, horizon: float, quickest: Mapping[Task, Mapping[_Counts, float]]
    ) -> Iterator[tuple[_Counts, Column]]:
        listing, places = self._listings[task], self.places
        least = {other: min(quickest.get(other, {}).values(), default=0.0) for other in self._listings}
        waiting = around(self.evaluator, task, least)
        for arrangement in places.arrangements(list(places.outlines(listing.work)), listing.work.sequences):
            counts = places.counts(arrangement)
            seconds = horizon - max(waiting, _displaced(places, counts, quickest.values()))
            columns = _pruned(task, map(Column, listing.layouts(arrangement, seconds)), listing.spare)
            yield from ((counts, column) for column in columns)


def _displaced(places: Places, counts: _Counts, others: Iterable[Mapping[_Counts, float]]) -> float:
    """The longest that another task takes before or after, for want of room beside these GPUs."""
    left = tuple(map(sub, places.sizes, counts))
    crowded = (times for times in others if not any(all(map(le, used, left)) for used in times))
    return max((min(times.values(), default=0.0) for times in crowded), default=0.0)


def _images(layout: Layout, renamings: Ints, budget: Budget) -> Iterator[Column]:
    budget.check_deadline()
    held = np.array(layout.holdings)[:, np.argsort(renamings)].swapaxes(0, 1)
    distinct = {table.tobytes(): names for table, names in zip(held, renamings, strict=True)}
    return (Column(layout, names) for names in distinct.values())


def _pruned(task: Task, columns: Iterable[Column], spare: Floats) -> list[Column]:
    """Without those that another on the same GPUs, with the same slices, beats. Like ones stay together."""
    alike: dict[Hashable, list[Column]] = {}
    for column in columns:
        alike.setdefault(column.slices if task in LINKED else column.used.tobytes(), []).append(column)
    return [column for group in alike.values() for column in unbeaten(group, lambda c: _costs(c, spare))]


def _costs(column: Column, spare: Floats) -> Floats:
    layout, held = column.like, column.holdings
    none = np.zeros(layout.topology.link_count)
    loads = [none if part is None else part for part in (layout.streams, layout.sync.loads)]
    seconds = [layout.compute_seconds, layout.sync.fixed_seconds]
    return np.concatenate(
        [seconds, *loads, held.state, held.on_host, np.maximum(held.state + held.working, spare)]
    )
