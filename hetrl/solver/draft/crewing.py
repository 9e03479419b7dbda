"""The best crews found so far for a trainer on one set of GPUs."""

import math
from collections.abc import Iterator, Sequence
from itertools import pairwise
from operator import mul
from random import Random

from hetrl.solver.draft.costs import Costs, Counts
from hetrl.solver.draft.lanes import LEFT, Crew, Draft, Piece
from hetrl.solver.draft.moves import Moves

_BORROWED = 0.25
_AS_SLOW = 1.2
# The share of what an untried set loses, against its ideal, that it is hoped to win back.
_HOPE, _TRIES_TO_HALVE_HOPE = 0.5, 20


class Crewing:
    def __init__(self, costs: Costs, task: int, counts: Counts) -> None:
        self.costs, self.task, self._counts = costs, task, counts
        self.seconds = self.moving = math.inf  # to train, and to bring its weights to all of its own regions
        self.crews: tuple[Crew, ...] = ()
        space, self._tries = costs.space, 0
        self._ideal_seconds = space.works[task].sequences / sum(map(mul, space.speeds[task], counts))
        self._regions = costs.regions(counts)
        costs.space.budget.check_time()
        for crews in dict.fromkeys(self._likely()):
            self.offer(crews)

    @property
    def hoped_seconds(self) -> float:
        """Some sets start far from their best, and would never be tried if they were ranked as they stand."""
        lost = self.seconds - self._ideal_seconds
        return self._ideal_seconds + lost * (
            1 - _HOPE * _TRIES_TO_HALVE_HOPE / (_TRIES_TO_HALVE_HOPE + self._tries)
        )

    def offer(self, crews: tuple[Crew, ...]) -> None:
        training = self.costs.trainers[self.task].training(crews)
        if not training:
            self.crews = self.crews or crews
        elif (seconds := training.seconds(None)) < self.seconds + self.moving:
            moving = self.costs.crossing_seconds(training, self._regions)
            if seconds + moving < self.seconds + self.moving:
                self.crews, self.seconds, self.moving = crews, seconds, moving

    def improve(self, moves: Moves, neighbours: Sequence["Crewing"], tries: int) -> None:
        """By changes to its own crews, and to those of sets of GPUs that are nearly its own."""
        self.costs.space.budget.check_time()
        self._tries += tries
        for _ in range(tries):
            if neighbours and moves.rng.random() < _BORROWED:
                self.offer(self._adapted(moves.rng.choice(neighbours).crews, moves.rng))
            else:
                teams = tuple([tuple([Piece(index, LEFT, n) for index, n in crew]) for crew in self.crews])
                self.offer(moves.regroup(Draft((), teams, ())).crews(LEFT))

    def _adapted(self, theirs: tuple[Crew, ...], rng: Random) -> tuple[Crew, ...]:
        """Without the GPUs that this set lacks, and with its others put in anywhere."""
        left, crews = list(self._counts), [list(crew) for crew in theirs]
        for crew in crews:
            for place, (index, gpus) in enumerate(crew):
                crew[place] = index, min(gpus, left[index])
                left[index] -= crew[place][1]
        for index, gpus in enumerate(left):
            if gpus:
                crew = rng.choice(crews)
                crew.insert(rng.randint(0, len(crew)), (index, gpus))
        teams = tuple([tuple([Piece(index, LEFT, gpus) for index, gpus in crew if gpus]) for crew in crews])
        return Draft((), teams, ()).crews(LEFT)

    def _likely(self) -> Iterator[tuple[Crew, ...]]:
        """Each class alone; their ring in two runs, and in one; and that one cut at its slowest hops."""
        space, rates = self.costs.space, self.costs.topology.route_rate
        work, extents = space.works[self.task], [(index, 0, n) for index, n in enumerate(self._counts) if n]
        yield tuple([((index, gpus),) for index, _, gpus in extents])
        for number in (2, 1):
            teams = space.builder.chainer.teams(work, extents, number)
            yield (crews := tuple([tuple([(index, gpus) for index, _, gpus in team]) for team in teams]))
        (run,), regions = crews, [space.classes[index].site.region for index, _ in crews[0]]
        hops = [rates[pair] for pair in pairwise(regions)]
        if hops and min(hops) < math.inf:
            cuts = [place + 1 for place, rate in enumerate(hops) if rate <= _AS_SLOW * min(hops)]
            yield tuple([run[start:end] for start, end in pairwise([0, *cuts, len(run)])])
