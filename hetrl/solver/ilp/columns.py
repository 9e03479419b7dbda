"""All the layouts that the exact programme chooses among, on named GPUs."""

from collections.abc import Hashable, Iterable, Iterator
from itertools import islice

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
_MOST_LAYOUTS = 30_000
_MOST_COLUMNS = 100_000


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


def all_columns(evaluator: Evaluator, limit: float, horizon: float, budget: Budget) -> Columns | None:
    """If any step is within `horizon` seconds, so is one of these. None if they are too many."""
    topology, places = evaluator.topology, Places(evaluator.topology)
    states = {
        task: state_bytes(work) * work.stage_parameters(work.model.layers, True, True)
        for task, work in evaluator.works.items()
    }
    room = limit * topology.memory - topology.reserve
    spare = {task: room - (sum(states.values()) - own) for task, own in states.items()}
    least = dict.fromkeys(evaluator.works, 0.0)
    found: dict[Task, list[Column]] = {}
    for task, work in evaluator.works.items():
        listing = Listing(places, work, limit, horizon - around(evaluator, task, least), spare[task], budget)
        found[task] = []
        for arrangement in places.arrangements(list(places.outlines(work)), work.sequences):
            named = (Column(layout, np.arange(len(room))) for layout in listing.layouts(arrangement))
            found[task] += _unbeaten(task, named, spare[task])
            if len(found[task]) > _MOST_LAYOUTS:
                return None
        found[task] = _unbeaten(task, found[task], spare[task])
        least[task] = min((column.like.seconds for column in found[task]), default=0.0)

    found, renamings = in_time(evaluator, found, horizon), places.renamings()
    # Any plan can be renamed so that one task keeps the names that it has.
    for task in (task for task in found if task != "actor_train"):
        images = (image for column in found[task] for image in _images(column.like, renamings, budget))
        if len(renamed := list(islice(images, _MOST_COLUMNS + 1))) > _MOST_COLUMNS:
            return None
        found[task] = _unbeaten(task, renamed, spare[task])
    return found


def _images(layout: Layout, renamings: Ints, budget: Budget) -> Iterator[Column]:
    budget.check_deadline()
    held = np.array(layout.holdings)[:, np.argsort(renamings)].swapaxes(0, 1)
    distinct = {table.tobytes(): names for table, names in zip(held, renamings, strict=True)}
    return (Column(layout, names) for names in distinct.values())


def _unbeaten(task: Task, columns: Iterable[Column], spare: Floats) -> list[Column]:
    """Like columns stay together."""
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
