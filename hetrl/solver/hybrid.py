"""The hybrid search: halving picks where to start, and evolution goes on from there."""

import math
from collections.abc import Sequence
from random import Random
from typing import NamedTuple

from hetrl.solver.allotment import allot
from hetrl.solver.candidate import Candidate
from hetrl.solver.degrees import degrees_for
from hetrl.solver.evolution import Population
from hetrl.solver.groupings import Grouping, disjoint_groupings, overlapping_groupings
from hetrl.solver.halving import GroupingArm, SplitArm, halve
from hetrl.solver.moves import Moves
from hetrl.solver.sketch import Sketcher
from hetrl.solver.space import Space

_POPULATION = 4
_SPLIT_POPULATION = 2
_MOST_SPLITS = 32
_WIDEST_TRIED = 2  # wider stages seldom win in training, and are left to mutation
# Shares of the effort: where halving ends, where coarse moves end, and how long evolution may go
# without progress before it has converged.
_HALVING_SHARE = 0.4
_COARSE_SHARE = 0.7
_PATIENCE = 0.2
_LEAST_PATIENCE = 100  # evaluations, which on a large cluster take more effort than that
# A smaller gain than this is not progress.
_PROGRESS = 0.002


class Ending(NamedTuple):
    population: list[Candidate]
    converged: bool


def search(space: Space, seeds: Sequence[Candidate], effort: float, rng: Random) -> Ending:
    """Every step that is costed on the way is offered to the space's budget."""
    moves = Moves(space, rng, coarse=True)
    population = Population(space, moves, rng, _POPULATION, regroup=True)
    population.admit(map(space.evaluate, seeds))

    arms = _arms(space, moves, _HALVING_SHARE * effort, rng)
    halve(arms, _HALVING_SHARE * effort)
    population.admit(best for arm in arms for split in arm.splits for best in split.population.members[:1])

    if space.grouped and population.members:
        _try_all_degrees(population)
    return _finish(population, effort)


def improve(space: Space, seeds: Sequence[Candidate], effort: float, rng: Random) -> Ending:
    """Evolution alone."""
    population = Population(space, Moves(space, rng, coarse=True), rng, _POPULATION, regroup=True)
    population.admit(map(space.evaluate, seeds))
    return _finish(population, effort)


def _finish(population: Population, effort: float) -> Ending:
    space = population.space
    _evolve(population, _COARSE_SHARE * effort, _PATIENCE * effort)
    population.use(Moves(space, population.rng, coarse=False))
    # Effort only estimates evaluations, so where they were asked for, they alone end the search.
    end = effort if space.budget.evaluation_limit is None else math.inf
    _evolve(population, end, _PATIENCE * effort)
    converged = space.effort < end and not space.budget.out_of_evaluations
    return Ending([member.candidate for member in population.members], converged)


def _arms(space: Space, moves: Moves, effort: float, rng: Random) -> list[GroupingArm]:
    """As many as half of `effort` can give a first evaluation."""
    starts = max(2, int(effort / 2 / (8 * len(space.tasks) + 6 * len(space.classes))))
    sketcher = Sketcher(space, rng)
    if space.grouped:  # there are hundreds, so a sketch of the likelier ones picks the arms
        likely = disjoint_groupings(space, 3 * starts // 2)
        likely.sort(key=lambda grouping: sketcher.seconds(sketcher.climb(allot(space, grouping, 0, rng))))
        groupings = likely[: max(2, starts // 4)]
    else:
        groupings = overlapping_groupings(space)
    splits = max(1, min(_MOST_SPLITS, starts // len(groupings)))

    def arm(grouping: Grouping, spread: float) -> SplitArm:
        population = Population(space, moves, rng, _SPLIT_POPULATION)
        return SplitArm(population, lambda: sketcher.climb(allot(space, grouping, spread, rng)))

    return [
        GroupingArm([arm(grouping, 0.5 * i / splits) for i in range(splits)])
        for grouping in groupings[:starts]
    ]


def _try_all_degrees(population: Population) -> None:
    """Level 4 in full, for the trainers of the best candidate."""
    space = population.space
    for task in (task for task, work in enumerate(space.works) if work.kind == "train"):
        _, candidate, step = population.members[0]
        for degrees in degrees_for(space.works[task], sum(counts[task] for counts in candidate.counts)):
            if degrees.width <= _WIDEST_TRIED:
                other = candidate.with_style(task, candidate.styles[task]._replace(degrees=degrees))
                population.admit([space.evaluate(other, step.seconds)])


def _evolve(population: Population, until: float, patience: float) -> None:
    space = population.space
    mark = population.fitness, space.effort, space.budget.evaluations
    while population.members and not population.exhausted and space.effort < until:
        (misfit, seconds), effort, evaluations = mark
        stalled = (
            space.effort - effort > patience and space.budget.evaluations - evaluations > _LEAST_PATIENCE
        )
        if stalled or space.budget.out_of_evaluations:
            return
        population.breed()
        if population.fitness < (misfit, (1 - _PROGRESS) * seconds):
            mark = population.fitness, space.effort, space.budget.evaluations
