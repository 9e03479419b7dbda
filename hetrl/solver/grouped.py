"""The paper's search: halving over disjoint groups picks where to start, and evolution goes on from there."""

from random import Random

from hetrl.solver.allotment import allot, everything_shared
from hetrl.solver.degrees import degrees_for
from hetrl.solver.evolution import Ending, Population, evolve, new_population
from hetrl.solver.groupings import Grouping, disjoint_groupings
from hetrl.solver.halving import GroupingArm, SplitArm, halve
from hetrl.solver.moves import Moves
from hetrl.solver.sketch import Sketcher
from hetrl.solver.space import Space

_SPLIT_POPULATION = 2
_MOST_SPLITS = 32
_WIDEST_TRIED = 2  # wider stages seldom win in training, and are left to mutation
_HALVING_SHARE = 0.4
_COARSE_SHARE = 0.7


def search(space: Space, effort: float, rng: Random) -> Ending:
    """Every step that is costed on the way is offered to the space's budget."""
    moves = Moves(space, rng, coarse=True)
    population = new_population(space, moves, [space.evaluate(next(everything_shared(space)))])

    arms = _arms(space, moves, _HALVING_SHARE * effort, rng)
    halve(arms, _HALVING_SHARE * effort)
    population.admit(best for arm in arms for split in arm.splits for best in split.population.members[:1])

    if population.members:
        _try_all_degrees(population)
    return evolve(population, _COARSE_SHARE * effort, effort)


def _arms(space: Space, moves: Moves, effort: float, rng: Random) -> list[GroupingArm]:
    """As many as half of `effort` can give a first evaluation."""
    starts = max(2, int(effort / 2 / (8 * len(space.tasks) + 6 * len(space.classes))))
    sketcher = Sketcher(space, rng)
    # There are hundreds of groupings, so a sketch of the likelier ones picks the arms.
    likely = disjoint_groupings(space, 3 * starts // 2)
    likely.sort(key=lambda grouping: sketcher.seconds(sketcher.climb(allot(space, grouping, 0, rng))))
    groupings = likely[: max(2, starts // 4)]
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
