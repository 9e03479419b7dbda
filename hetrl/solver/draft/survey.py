"""Every way to deal a few units of the cluster to the lanes, costed at once for one scheme of spans."""

import math
from functools import cache, reduce
from operator import or_

import numpy as np

from hetrl.cost.topology import Floats, Ints
from hetrl.solver.draft.costs import Costs
from hetrl.solver.draft.crewing import Crewing
from hetrl.solver.draft.lanes import ALL, LANES, Draft, Piece, Scheme
from hetrl.solver.draft.model import Model
from hetrl.solver.draft.units import subsets, units
from hetrl.solver.ideal import ideal_speed

_UNITS = 8


class Survey:
    """A set of units is a number, with a bit for each. A deal is an index into the arrays of `sets`."""

    def __init__(self, costs: Costs) -> None:
        self.costs, space = costs, costs.space
        parts = units(space, _UNITS)
        self.counts = subsets(parts, len(space.classes))
        lanes = np.indices((len(LANES),) * len(parts)).reshape(len(parts), -1)
        bits = 1 << np.arange(len(parts))
        # Deals that differ only by swapping equal units are the same.
        ordered = [lanes[i - 1] <= lanes[i] for i in range(1, len(parts)) if parts[i - 1] == parts[i]]
        lanes = lanes[:, np.all(ordered, axis=0)] if ordered else lanes
        self.sets: list[Ints] = [bits @ (span >> lanes & 1) for span in range(ALL + 1)]

        tilings = [
            [costs.tiling(work, c) for c in self.counts] for work in space.works[: -len(costs.trainers)]
        ]
        self._seconds: dict[int, Floats] = dict(
            enumerate(np.array([[t.seconds if t else math.inf for t in row] for row in tilings]))
        )
        self._rates = np.array([costs.slowest_hop(counts) for counts in self.counts])
        self._moving: dict[int, Floats] = {}
        # Hundreds of schemes are made of these few terms.
        self._running, self._moves = cache(self._running_seconds), cache(self._move_seconds)
        # Trainers of one model differ only in their heads, so the first one's crews serve both.
        self.leaders = {
            task: next(t for t in costs.trainers if space.works[t].model == space.works[task].model)
            for task in costs.trainers
        }
        self.crewings = {
            (task, counts): Crewing(costs, task, counts)
            for task in dict.fromkeys(self.leaders.values())
            for counts in dict.fromkeys(self.counts[1:])
        }
        self.neighbours = {
            self.crewing(task, one): [self.crewing(task, one ^ bit) for bit in bits.tolist() if one != bit]
            for task in self.leaders
            for one in range(1, len(self.counts))
        }

    def crewing(self, task: int, units: int) -> Crewing:
        return self.crewings[self.leaders[task], self.counts[units]]

    def needed(self, spans: Scheme, deal: int) -> tuple[Crewing, ...]:
        return tuple([self.crewing(task, self.sets[spans[task]][deal]) for task in self.leaders])

    def refresh(self, hopeful: bool) -> None:
        """Reads the trainers' times from their crewings."""
        self._running.cache_clear()
        self._moves.cache_clear()
        works, site = self.costs.space.works, self.costs.space.classes[0].site
        for task, leader in self.leaders.items():
            found = [self.crewing(task, units) for units in range(1, len(self.counts))]
            # A head takes less of the time than of the arithmetic, since links take the rest.
            scale = (1 + ideal_speed(works[leader], site) / ideal_speed(works[task], site)) / 2
            seconds = [each.hoped_seconds if hopeful else each.seconds for each in found]
            self._seconds[task] = scale * np.array([math.inf, *seconds])
            self._moving[task] = np.array([math.inf, *(each.moving for each in found)])

    def steps(self, model: Model, spans: Scheme) -> Floats:
        """The seconds of every deal."""
        ends: dict[int, Floats] = {}
        waits = model.timetable(spans).waits
        for task, others in waits.items():
            ends[task] = self._running(task, spans[task])
            if others:
                ends[task] = ends[task] + _latest(ends, waits, others)
        moves = [
            self._moves(task, spans[task], reduce(or_, [spans[user] for user in users]))
            for task, users in self.costs.users.items()
        ]
        return sum(moves, _latest(ends, waits, list(waits)))

    def _running_seconds(self, task: int, span: int) -> Floats:
        return self._seconds[task].take(self.sets[span])

    def _move_seconds(self, trainer: int, span: int, users_span: int) -> Floats:
        crossing = self.costs.trainers[trainer].weight_bytes / self._rates.take(self.sets[users_span | span])
        leaves = self.sets[users_span & ~span] > 0
        moving = self._moving[trainer].take(self.sets[span])
        return np.where(leaves & (crossing > moving), crossing, moving)

    def draft(self, spans: Scheme, deal: int) -> Draft:
        """Where trainers share a lane, the crews of the one with more lanes are its teams."""
        left = {lane: list(self.counts[self.sets[lane][deal]]) for lane in LANES}
        teams = []
        for task in sorted(self.costs.trainers, key=lambda task: -spans[task].bit_count()):
            for crew in self.crewing(task, self.sets[spans[task]][deal]).crews:
                team = []
                for index, wanted in crew:
                    for lane in (lane for lane in LANES if lane & spans[task]):
                        if gpus := min(wanted, left[lane][index]):
                            team.append(Piece(index, lane, gpus))
                            left[lane][index], wanted = left[lane][index] - gpus, wanted - gpus
                teams.append(tuple(team))
        teams += [(Piece(i, lane, gpus),) for lane in LANES for i, gpus in enumerate(left[lane]) if gpus]
        return Draft(spans, tuple(sorted(filter(None, teams))), (0,) * len(spans))


def _latest(ends: dict[int, Floats], waits: dict[int, list[int]], tasks: list[int]) -> Floats:
    """A task that another of them waits for cannot be the last."""
    earlier = {other for task in tasks for other in waits[task]}
    return reduce(np.maximum, [ends[task] for task in tasks if task not in earlier])
