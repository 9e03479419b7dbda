"""Simulated annealing of one draft, as an arm of successive halving."""

import math
from collections.abc import Sequence
from itertools import chain, repeat

from hetrl.solver.draft.lanes import Draft
from hetrl.solver.draft.model import Model
from hetrl.solver.draft.moves import Moves

# A change that lengthens the step by this share is kept one time in e, as a pull starts and as it ends.
_HOT, _COLD = 0.015, 0.002
# Crews are dear to cost, and seldom win back more than this share of what a change of lanes loses.
_REGAINED = 0.04
_TRIES_BETWEEN_CHECKS = 64


class Annealer:
    def __init__(self, model: Model, moves: Sequence[Moves], draft: Draft) -> None:
        """Each pull takes the next of `moves`, until the last."""
        self.model, self._moves = model, chain(moves, repeat(moves[-1]))
        self.fitness = model.fitness(draft)
        self.records = [draft]  # each was the best when it was found

    def pull(self, effort: float) -> None:
        """Each unit of `effort` is one try."""
        model, moves, tries = self.model, next(self._moves), math.ceil(effort)
        draft, fitness = self.records[-1], self.fitness
        outline = model.outline(draft)
        assert outline
        for done in range(tries):
            if done % _TRIES_BETWEEN_CHECKS == 0:
                model.space.budget.check_time()
            if (other := moves.mutate(draft)) == draft or not (changed := model.outline(other)):
                continue
            temperature = _HOT * (_COLD / _HOT) ** (done / tries)
            allowed = 1 - temperature * math.log(1 - moves.rng.random())
            if changed.seconds > (allowed + _REGAINED) * outline.seconds:
                continue
            if (found := model.fitness(other, changed)) <= allowed * fitness:
                draft, fitness, outline = other, found, changed
                if found < self.fitness:
                    self.fitness = found
                    self.records.append(other)
