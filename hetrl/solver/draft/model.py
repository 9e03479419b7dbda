"""A draft's step, at about a tenth of the evaluator's cost. It ranks drafts, and scores no plan."""

import math
from functools import cache, lru_cache
from operator import add, mul
from typing import NamedTuple

from hetrl.solver.draft.costs import Costs, Counts, Tiling
from hetrl.solver.draft.lanes import LANES, Draft, Scheme
from hetrl.solver.space import SLACK_WEIGHT, Space, longest_path

# There are far more drafts in many pieces than in few, so a search that is charged nothing drifts to them.
_PIECE_COST = 0.001


class Timetable(NamedTuple):
    waits: dict[int, list[int]]  # each task in order, and those that it follows
    side_by_side: bool  # the trainers


class Outline(NamedTuple):
    """What the lanes decide, whatever the teams."""

    spans: Scheme  # without the lanes that are empty
    tilings: list[Tiling]  # of the tasks before the trainers
    seconds: float  # of the step, if the trainers ran at their ideal speed and no weights moved


class Model:
    def __init__(self, space: Space, costs: Costs) -> None:
        self.space, self.costs = space, costs
        self.timetable = cache(self._timetable)
        self._outlines = lru_cache(maxsize=4096)(self._outline)

    def fitness(self, draft: Draft, outline: Outline | None = None) -> float:
        """Its step's seconds, and a little of every task's."""
        if not (outline := outline or self.outline(draft)):
            return math.inf
        costs, (spans, tilings, _) = self.costs, outline
        trainings = [
            training
            for task, trainer in costs.trainers.items()
            if (training := trainer.training(draft.crews(spans[task])))
        ]
        if len(trainings) < len(costs.trainers):
            return math.inf
        waits, side_by_side = self.timetable(spans)
        seconds, moving = [tiling.seconds for tiling in tilings], 0.0
        for (task, users), training, rival in zip(
            costs.users.items(), trainings, trainings[::-1], strict=True
        ):
            seconds.append(training.seconds(rival if side_by_side else None))
            moving += costs.move_seconds(task, training, [tilings[user] for user in users])
        pieces = sum(map(len, draft.teams)) - len(self.space.classes)
        return (longest_path(waits, seconds) + moving + SLACK_WEIGHT * sum(seconds)) * (
            1 + _PIECE_COST * pieces
        )

    def outline(self, draft: Draft) -> Outline | None:
        """None if a task has nowhere to run."""
        lanes = {lane: [0] * len(self.space.classes) for lane in LANES}
        for team in draft.teams:
            for index, lane, gpus in team:
                lanes[lane][index] += gpus
        return self._outlines(draft.spans, draft.barred, *map(tuple, lanes.values()))

    def _outline(self, spans: Scheme, barred: tuple[int, ...], *lanes: Counts) -> Outline | None:
        within = {lane: counts for lane, counts in zip(LANES, lanes, strict=True) if any(counts)}
        filled = sum(within)
        spans = tuple([span & filled for span in spans])
        if not all(spans):
            return None

        def counts_of(span: int) -> Counts:
            if span not in within:
                within[span] = tuple(map(add, within[span & -span], counts_of(span & span - 1)))
            return within[span]

        tilings = []
        for task in range(len(spans) - len(self.costs.trainers)):
            counts = counts_of(spans[task])
            if barred[task]:
                counts = tuple([0 if barred[task] >> index & 1 else n for index, n in enumerate(counts)])
            if not (tiling := self.costs.tiling(self.space.works[task], counts)):
                return None
            tilings.append(tiling)
        seconds = [tiling.seconds for tiling in tilings]
        for task in self.costs.trainers:
            speed = sum(map(mul, self.space.speeds[task], counts_of(spans[task])))
            seconds.append(self.space.works[task].sequences / speed)
        return Outline(spans, tilings, longest_path(self.timetable(spans).waits, seconds))

    def _timetable(self, spans: Scheme) -> Timetable:
        """Wide tasks go first, so that narrow ones meet the trainers. The critic trains before the actor."""
        space, trainers = self.space, self.costs.trainers

        def place(task: int) -> tuple[int, ...]:
            if task in trainers:
                return 2, -task
            return (1, -spans[task].bit_count(), -task) if task or space.asynchronous else (0,)

        order = sorted(range(len(spans)), key=place)
        waits = {
            task: [other for other in order[:i] if spans[task] & spans[other] or space.needs(task, other)]
            for i, task in enumerate(order)
        }
        first, *others = trainers
        return Timetable(waits, any(not spans[first] & spans[other] for other in others))
