"""The hybrid search: successive halving over ways to group tasks and divide GPUs, then evolution.

It runs in epochs of growing effort. In each, many starts are annealed on the surrogate, and the worse half
is dropped after every round. The survivors join a population that evolves on the evaluator's own figures.
Nothing but the seed decides what is tried next, so a limit only cuts the same search short.
"""

import math
from bisect import insort
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain
from random import Random
from typing import Protocol, TypeVar

from hetrl.solver.budget import BudgetExhaustedError
from hetrl.solver.incumbent import Incumbent
from hetrl.solver.moves import Moves
from hetrl.solver.problem import Options
from hetrl.solver.restrictions import Restriction, Start
from hetrl.solver.space import Candidate, Solution, Space
from hetrl.solver.surrogate import Surrogate

# The moves of each epoch of a default search over eight cells. A longer search repeats the last.
EPOCHS = (200, 2000, 26000)
_MOVES_PER_ARM = 200
# Each halving's weight on how long the GPUs are busy, and its share of the effort. The weight leads it to
# give each task the GPUs that suit it, though the step gains nothing until the tasks are balanced again.
_BRACKETS = ((0.0, 0.3), (3.0, 0.7))
_TEMPERATURE = 0.012  # a loss of this share is accepted one time in e, as a round begins
_MOVES_PER_EVALUATION, _MOVES_PER_COLUMN = 40, 3
_WORTH_PUBLISHING = 0.03  # before an epoch has ended, since looking for a simpler plan takes time
_POPULATION = 4
_LOCAL_SEARCH_GAIN = 0.05  # about the most that such a variant gains
_LEAST_EFFORT = 0.03  # however few the cells, each has its variants
_EVOLUTION_SHARE, _LEAST_EVOLUTION = 0.15, 500
_VARIANT_MUTATION_RATE = 0.4  # only the evaluator sees the memory that a variant spares
_PATIENCE = 4  # epochs with no gain, after which a long search has converged


class Arm(Protocol):
    @property
    def fitness(self) -> float: ...

    def pull(self, effort: float) -> None: ...


ArmT = TypeVar("ArmT", bound=Arm)


def halve(arms: Sequence[ArmT], effort: float) -> None:
    """Share `effort` evenly over ceil(log2 arms) rounds, and drop the worse half after each."""
    rounds = max(1, math.ceil(math.log2(len(arms))))
    for _ in range(rounds):
        for arm in arms:
            arm.pull(effort / (rounds * len(arms)))
        arms = sorted(arms, key=lambda arm: arm.fitness)[: math.ceil(len(arms) / 2)]


class AnnealedStart:
    """One arm of the halving. In its first round the tasks keep their groups, and only GPUs move."""

    def __init__(self, search: "HybridSearch", start: Candidate, work_weight: float) -> None:
        self._search, self._weight, self._is_balanced = search, work_weight, False
        self.best, self.fitness = start, math.inf

    def pull(self, effort: float) -> None:
        search, current = self._search, self.best
        loss = self.fitness = search.surrogate(current, math.inf, self._weight)
        for left in search.move_budget(effort):
            cutoff = loss + _TEMPERATURE * left * search.rng.expovariate(1)
            child = search.mutate(current, regroup=self._is_balanced)
            if (
                child
                and child != current
                and (found := search.surrogate(child, cutoff, self._weight)) < math.inf
            ):
                current, loss = child, found
                if loss < self.fitness:
                    self.best, self.fitness = child, loss
            search.evaluate_periodically(self.best, current)
        self._is_balanced = True


class HybridSearch:
    def __init__(
        self, space: Space, restriction: Restriction, incumbent: Incumbent, options: Options
    ) -> None:
        self.space, self.restriction, self.incumbent = space, restriction, incumbent
        self.rng = Random(f"{options.seed} {restriction.name}")
        self.moves = Moves(space, restriction, self.rng)
        self.evaluations, self.stopped = 0, "evaluations"  # counted from the first plan that fits
        self._goal, self._limit, self._budget = options.goal, options.evaluations, space.budget
        self._population: list[Solution] = []  # the fittest first
        self._tried: set[Candidate] = set()
        self._polished: set[Candidate] = set()
        self._surrogate, self._moves_made = Surrogate(space, self._goal), 0
        self._unranked: Iterator[Candidate] = iter(())

    def first_fit(self, seeds: Iterable[Start]) -> None:
        """Try the restriction's own starts, and then leaner variants of them, until one fits."""
        starts = (self.moves.candidate(*start) for start in chain(seeds, self.restriction.starts(self.space)))
        self._unranked = iter(dict.fromkeys(filter(None, starts)))
        for start in self._unranked:
            self._admit(start)
            self.incumbent.publish()
            if self.incumbent.fits:
                return
        for member in self._population[:2]:
            self._polish(member)
            self.incumbent.publish()

    @property
    def may_become_feasible(self) -> bool:
        """Whether other footprints might fit. On many nodes, each column of some candidate must by itself."""
        columns = (map(self.space.column, member.candidate.placements) for member in self._population)
        return not self.space.is_coarse or any(
            all(column and not column.violation for column in own) for own in columns
        )

    def run(self, effort: float) -> None:
        """With a share of the default effort. Where evaluations were asked for, they alone end it."""
        size = 2 ** (len(self.moves.cells) - 7) * len(self.space.evaluator.costs) / 6
        effort *= self.restriction.effort * max(_LEAST_EFFORT, self.space.effort * min(1.0, size))
        self._rank_starts()
        for moves in EPOCHS:
            stalled = int(not self._epoch(effort * moves))
            if effort * moves > EPOCHS[0] and not self._budget.step_seconds:
                break
        while effort and self._limit and self.incumbent.fits and stalled < _PATIENCE:
            stalled = 0 if self._epoch(effort * EPOCHS[-1]) else stalled + 1
        self.stopped = "converged" if stalled else "effort"

    def mutate(self, parent: Candidate, refine: bool = False, regroup: bool = True) -> Candidate | None:
        return self.moves.mutate(parent, refine, self._surrogate.host_memory_is_short, regroup)

    def surrogate(self, candidate: Candidate, cutoff: float, work_weight: float = 0.0) -> float:
        """With the tasks offloaded that the best plan has."""
        offloaded = self._population[0].step.offloaded if self._population else ()
        return self._surrogate.loss(candidate, offloaded, cutoff, work_weight)

    def move_budget(self, effort: float) -> Iterator[float]:
        """The share of `effort` that is left, before each move. A new column costs as much as some moves."""
        gpus, kinds = self.space.inventory.usable.bit_count(), len(self.space.inventory.all_pools)
        weight = _MOVES_PER_COLUMN * max(1.0, gpus / 64) ** 0.25 * max(1.0, kinds / 12)
        end = effort + self._moves_made + weight * len(self._surrogate.columns)
        while (left := end - self._moves_made - weight * len(self._surrogate.columns)) > 0:
            self._moves_made += 1
            yield left / effort

    def evaluate_periodically(self, best: Candidate, current: Candidate) -> None:
        """Now and then the evaluator sees what an arm has found, so evaluations measure all of the work."""
        if self._moves_made % _MOVES_PER_EVALUATION == 0:
            self._budget.check()
            self._admit(current if best in self._tried else best)
            self._publish(_WORTH_PUBLISHING)

    def _rank_starts(self) -> None:
        ranked: list[tuple[float, Candidate]] = []
        least = self.incumbent.cutoff
        for start in self._unranked:
            if (loss := self.surrogate(start, least + 0.1)) < math.inf:
                ranked.append((loss, start))
                least = min(least, loss)
        self._admit_best(ranked)

    def _admit_best(self, ranked: Sequence[tuple[float, Candidate]]) -> None:
        for _, candidate in sorted(ranked, key=lambda entry: entry[0])[:_POPULATION]:
            self._admit(candidate)
            self._publish(_WORTH_PUBLISHING)

    def _epoch(self, effort: float) -> bool:
        """Return whether it has found a better plan."""
        before = self.incumbent.cutoff
        # Where footprints are disjoint, GPUs that one leaves idle are seldom of use to another.
        for weight, share in ((0.0, 1.0),) if self.space.exclusive else _BRACKETS:
            self._halve(share * effort, weight)
        is_costly = self.restriction.style != "free" or self.space.inventory.is_large
        for member in self._population[: 1 if is_costly else None]:
            if member.loss < self._population[0].loss + 0.04:
                self._polish(member)
        if effort and self._population:
            self._evolve(max(_EVOLUTION_SHARE * effort, min(effort, _LEAST_EVOLUTION)))
            self._polish(self._population[0])
        self._publish()
        return self.incumbent.cutoff < before - 1e-4

    def _halve(self, effort: float, work_weight: float) -> None:
        wanted = max(3, round(effort / _MOVES_PER_ARM)) if effort else 0
        starts = dict.fromkeys(filter(None, (self.moves.random_start() for _ in range(4 * wanted))))
        kept = [member.candidate for member in self._population[:1]]
        if arms := [AnnealedStart(self, start, work_weight) for start in [*kept, *starts][:wanted]]:
            halve(arms, effort)
        self._admit_best([(arm.fitness, arm.best) for arm in arms])

    def _evolve(self, effort: float) -> None:
        """A child replaces the least fit member, if it is fitter. Only those that may be are evaluated."""
        refine = self.restriction.style == "free" and self.space.is_coarse
        for _ in self.move_budget(effort):
            parent = self._population[int(len(self._population) * self.rng.random() ** 3)]
            child = self.mutate(parent.candidate, refine and self.rng.random() < 0.7)
            may_vary = self.space.inventory.has_one_gpu_cells or parent.step.violation
            if may_vary and self.rng.random() < _VARIANT_MUTATION_RATE:
                source = self.rng.choice((child or parent.candidate, parent.candidate))
                child = self.moves.with_random_variant(source)
            if child:
                self._try(child, parent)
                cutoff = self._population[0].loss + _LOCAL_SEARCH_GAIN
                if not self.space.inventory.is_large and self.surrogate(child, cutoff) < math.inf:
                    placements = tuple(map(self.space.with_local_search, child.placements))
                    self._try(child._replace(placements=placements), parent)
                self._publish(_WORTH_PUBLISHING)

    def _polish(self, solution: Solution) -> None:
        """Try each variant of each unit, from the trainers, and again while that makes it fit better."""
        if solution.candidate in self._polished:
            return
        before = solution
        if not solution.step.violation < 1:  # shared memory is spared only if all units spare it
            for candidate in self.moves.all_low_memory(solution.candidate):
                if (found := self._admit(candidate)) and found.loss < solution.loss:
                    solution = found
        for place in reversed(range(len(solution.candidate.placements))):
            for child in self.moves.variant_neighbours(solution.candidate, place):
                if (found := self._try(child, solution, 0.01)) and found.loss < solution.loss:
                    solution = found
        self._polished.add(before.candidate)
        if before.step.violation and solution.loss < before.loss - 0.01:
            self._polish(solution)
        self._polished.add(solution.candidate)

    def _publish(self, gain: float = -math.inf) -> None:
        """If the fastest plan has that gain over the answer, the simplest near it becomes the answer."""
        incumbent, parent = self.incumbent, None
        if incumbent.fastest and incumbent.best and incumbent.best.loss - incumbent.fastest.loss < gain:
            return
        while incumbent.fits and (simplest := incumbent.simplest()) and simplest is not parent:
            parent = simplest
            for child in self.moves.simplifications(parent):
                self._try(child, parent, incumbent.cutoff - parent.loss)
        incumbent.publish()

    def _try(self, child: Candidate, parent: Solution, slack: float = 0.0) -> Solution | None:
        """Evaluate a child unless its surrogate is over its parent's by more than `slack`."""
        if child in self._tried:
            return None
        offloaded = parent.step.offloaded
        own = self._surrogate.loss(parent.candidate, offloaded)
        # What the surrogate does not see of the parent, such as a host that overflows, a child may mend.
        unseen = max(0.0, parent.loss - own)
        if self._surrogate.loss(child, offloaded, own + unseen + slack - 1e-9) == math.inf:
            return None
        return self._admit(child)

    def _admit(self, candidate: Candidate) -> Solution | None:
        if candidate in self._tried:
            return None
        if self.incumbent.fits and self.evaluations >= (self._limit or math.inf):
            raise BudgetExhaustedError
        self._budget.check()
        self._tried.add(candidate)
        self.evaluations = self.evaluations + 1 if self.incumbent.fits else 1
        self._budget.evaluations += 1
        if solution := self.space.evaluate(candidate, self._goal):
            self.incumbent.offer(solution)
            if all(abs(solution.loss - member.loss) > 1e-9 for member in self._population):
                insort(self._population, solution, key=lambda member: member.loss)
                del self._population[_POPULATION:]
        return solution
