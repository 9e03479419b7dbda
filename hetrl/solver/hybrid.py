"""The hybrid search: drafts pick where to start, and evolution goes on from there on the true costs."""

import math
from collections.abc import Sequence
from random import Random

from hetrl.solver.candidate import Candidate
from hetrl.solver.draft.drafter import Drafter
from hetrl.solver.evolution import Ending, evolve, new_population
from hetrl.solver.finishing import finished
from hetrl.solver.moves import Moves
from hetrl.solver.repair import repaired
from hetrl.solver.space import Space

_REPAIRED, _FINISHED = 3, 2


def search(space: Space, drafter: Drafter, seeds: Sequence[Candidate], effort: float, rng: Random) -> Ending:
    """Every step that is costed on the way is offered to the space's budget."""
    return improve(space, [*drafter.candidates(space, effort, rng), *seeds], effort, rng)


def improve(space: Space, seeds: Sequence[Candidate], effort: float, rng: Random) -> Ending:
    """Evolution alone."""
    trials = sorted(filter(None, map(space.evaluate, seeds)), key=lambda trial: trial.step.seconds)
    population = new_population(space, Moves(space, rng, coarse=space.hasty), trials)
    for trial in [trial for trial in trials if trial.fitness[0]][:_REPAIRED]:
        misfit, to_beat = population.members[0].step.score
        population.admit([repaired(space, trial, math.inf if misfit else to_beat)])
    population.admit([finished(space, member) for member in population.members[: _FINISHED - space.hasty]])
    return evolve(population, space.hasty * effort, effort)
