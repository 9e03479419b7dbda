"""From nothing to a few good candidates."""

import math
from functools import cached_property
from random import Random

from hetrl.solver.candidate import Candidate
from hetrl.solver.draft.annealing import Annealer
from hetrl.solver.draft.costs import Costs
from hetrl.solver.draft.model import Model
from hetrl.solver.draft.moves import Moves
from hetrl.solver.draft.realising import candidate_of
from hetrl.solver.draft.shortlist import shortlist
from hetrl.solver.draft.survey import Survey
from hetrl.solver.halving import halve
from hetrl.solver.space import Space

_ARMS = 8
_CREWING_SHARE = 0.4
# Drafts that are tried for each unit of effort and each class, with the classes counted within a range.
_TRIES, _FEWEST_CLASSES, _MOST_CLASSES = 0.11, 6, 14
# More effort than this is spent in rounds, until so many in a row have found nothing better.
_ROUND_EFFORT, _PATIENCE = 15_000, 3


class Drafter:
    """What it learns of the trainers serves every search of one job, in either mode."""

    def __init__(self, space: Space) -> None:
        self._space = space

    @cached_property
    def _survey(self) -> Survey:
        return Survey(Costs(self._space))

    def candidates(self, space: Space, effort: float, rng: Random) -> list[Candidate]:
        """The likeliest first."""
        model, rounds, vain = Model(space, self._survey.costs), math.ceil(effort / _ROUND_EFFORT), 0
        tries = _TRIES * min(max(len(space.classes), _FEWEST_CLASSES), _MOST_CLASSES) * effort
        arms: list[Annealer] = []
        for _ in range(rounds):
            found = self._round(model, tries / rounds, rng)
            vain = 0 if found and (not arms or found[0].fitness < 0.999 * arms[0].fitness) else vain + 1
            arms = sorted(arms + found, key=lambda arm: arm.fitness)
            if vain == _PATIENCE:
                break
        # The model errs by a percent or two, so what an arm began with may yet be better than its last.
        return [candidate_of(model, arm.records[place]) for place in (-1, 0) for arm in arms]

    def _round(self, model: Model, tries: float, rng: Random) -> list[Annealer]:
        coarse, fine = Moves(model.costs, rng, coarse=True), Moves(model.costs, rng, coarse=model.space.hasty)
        drafts = shortlist(self._survey, model, coarse, _CREWING_SHARE * tries, _ARMS)
        arms = [Annealer(model, (coarse, coarse, fine), draft) for draft in drafts]
        if arms:
            halve(arms, (1 - _CREWING_SHARE) * tries)
        return sorted(arms, key=lambda arm: arm.fitness)
