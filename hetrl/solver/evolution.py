"""Levels 3 to 5: mutate, improve by swaps, and replace the population's worst if the child is better."""

import math
from collections.abc import Iterable
from random import Random
from typing import NamedTuple

from hetrl.cost.evaluator import Score
from hetrl.solver.candidate import Candidate
from hetrl.solver.moves import Moves
from hetrl.solver.space import Space, Trial

# Swaps are spent only on a child within this factor of its parent's time.
_PROMISING = 1.12
# A change that loses less than this may be worth keeping for the time that it frees off the critical path.
_NEUTRAL = 1.01
# Many mutations lead to a plan that has been tried. After this many in a row a step gives up.
_TRIES = 8
# After this many such steps in a row for each member, a population has tried all that is near it.
_BARREN = 4
_SIZE = 4
# It has converged after this share of its effort, and this many evaluations, with no gain of this share.
_PATIENCE, _LEAST_PATIENCE, _PROGRESS = 0.2, 100, 0.002


class Ending(NamedTuple):
    population: list[Candidate]
    converged: bool


class Population:
    def __init__(self, space: Space, moves: Moves, rng: Random, size: int, regroup: bool = False) -> None:
        self.space, self.moves, self.rng = space, moves, rng
        self.size, self.regroup = size, regroup
        self.members: list[Trial] = []  # the fittest first
        self.barren = 0  # generations in a row that found nothing new to try

    @property
    def exhausted(self) -> bool:
        return self.barren > _BARREN * self.size

    def use(self, moves: Moves) -> None:
        self.moves, self.barren = moves, 0

    @property
    def fitness(self) -> Score:
        return self.members[0].fitness if self.members else (math.inf, math.inf)

    def admit(self, trials: Iterable[Trial | None]) -> None:
        for trial in trials:
            if trial and all(trial.fitness != member.fitness for member in self.members):
                self.members.append(trial)
                self.members.sort(key=lambda member: member.fitness)
                del self.members[self.size :]

    def breed(self) -> None:
        parent = self.members[int(len(self.members) * self.rng.random() ** 2)]
        misfit, seconds = parent.step.score
        evaluations = self.space.budget.evaluations
        for _ in range(_TRIES):
            mutant = self.moves.mutate(parent, self.regroup)
            # With no rivals there is no swap that could make up for a loss.
            leeway = math.inf if misfit else _PROMISING if any(mutant.apart) else _NEUTRAL
            if child := self.space.evaluate(mutant, leeway * seconds):
                self.admit([self._swapped(child, parent)])
            if self.space.budget.evaluations > evaluations:
                self.barren = 0
                return
        self.barren += 1

    def _swapped(self, child: Trial, parent: Trial) -> Trial:
        """After a swap of GPUs between groups, and if it beats its parent, one between shards."""
        child = self._better(child, self.moves.gpus.rebalance(child))
        if child.fitness < parent.fitness:
            child = self._better(
                child, self.moves.styles.swap_shards(child, self.rng.choice(child.candidate.stack))
            )
        return child

    def _better(self, trial: Trial, swapped: Candidate) -> Trial:
        cutoff = math.inf if trial.fitness[0] else _NEUTRAL * trial.step.seconds
        other = self.space.evaluate(swapped, cutoff) if swapped is not trial.candidate else None
        return other if other and other.fitness < trial.fitness else trial


def new_population(space: Space, moves: Moves, trials: Iterable[Trial | None]) -> Population:
    population = Population(space, moves, moves.rng, _SIZE, regroup=True)
    population.admit(trials)
    return population


def evolve(population: Population, coarse_effort: float, effort: float) -> Ending:
    """With its own moves until the space has had `coarse_effort`, and then with fine ones."""
    space = population.space
    _breed(population, coarse_effort, _PATIENCE * effort)
    population.use(Moves(space, population.rng, coarse=False))
    # Effort only estimates evaluations, so where they were asked for, they alone end the search.
    end = effort if space.budget.evaluation_limit is None else math.inf
    _breed(population, end, _PATIENCE * effort)
    converged = space.effort < end and not space.budget.out_of_evaluations
    return Ending([member.candidate for member in population.members], converged)


def _breed(population: Population, until: float, patience: float) -> None:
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
