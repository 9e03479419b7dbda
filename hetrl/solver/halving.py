"""Nested successive halving: over groupings of tasks, and inside each over its splits of the GPUs."""

import math
from collections.abc import Callable, Sequence
from typing import Protocol, TypeVar

from hetrl.cost.evaluator import Score
from hetrl.solver.candidate import Candidate
from hetrl.solver.evolution import Population


class Arm(Protocol):
    @property
    def fitness(self) -> Score | float: ...

    def pull(self, effort: float) -> None: ...


ArmT = TypeVar("ArmT", bound=Arm)


def halve(arms: Sequence[ArmT], effort: float) -> None:
    """Share `effort` evenly over ceil(log2 arms) rounds, and drop the worse half after each."""
    rounds = max(1, math.ceil(math.log2(len(arms))))
    for _ in range(rounds):
        for arm in arms:
            arm.pull(effort / (rounds * len(arms)))
        arms = better_half(arms)


def better_half(arms: Sequence[ArmT]) -> list[ArmT]:
    return sorted(arms, key=lambda arm: arm.fitness)[: math.ceil(len(arms) / 2)]


class SplitArm:
    """One split of the GPUs among a grouping's groups, and what evolves from it."""

    def __init__(self, population: Population, start: Callable[[], Candidate]) -> None:
        self.population, self._start = population, start
        self._credit = 0.0  # a pull may overrun its effort, which the next one then makes up

    @property
    def fitness(self) -> Score:
        return self.population.fitness

    def pull(self, effort: float) -> None:
        population, space = self.population, self.population.space
        self._credit += effort
        while self._credit > 0 and not population.exhausted:
            before = space.effort
            if population.members:
                population.breed()
            else:
                population.admit([space.evaluate(self._start())])
                population.barren = 0 if population.members else population.barren + 1
            self._credit -= space.effort - before


class GroupingArm:
    """One grouping. Each time that it survives a round it keeps the better half of its splits."""

    def __init__(self, splits: list[SplitArm]) -> None:
        self.splits = self._contenders = splits

    @property
    def fitness(self) -> Score:
        return min(split.fitness for split in self.splits)

    def pull(self, effort: float) -> None:
        halve(self._contenders, effort)
        self._contenders = better_half(self._contenders)
