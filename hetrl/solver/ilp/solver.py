"""The exact solver: prune columns by the relaxation's duals, solve the programme, and score its answer."""

import math

import numpy as np

from hetrl.cost.floor import cannot_fit, floor_price, floor_seconds
from hetrl.cost.schedule import ancestors
from hetrl.solver.budget import Budget
from hetrl.solver.goal import TOLERANCE, Bound
from hetrl.solver.ilp.column_pool import ColumnPool
from hetrl.solver.ilp.mip import Mip
from hetrl.solver.ilp.programme import Programme
from hetrl.solver.ilp.tables import ColumnTables
from hetrl.solver.incumbent import Incumbent
from hetrl.solver.problem import Options, Problem, SearchResult, Solver
from hetrl.solver.space import Candidate, Solution, Space

_WARM_START_SHARE = 0.5
_FIRST_STEP = 0.006  # of the cutoff above the bound
_FEW_OPTIONS = 400  # each of which is then a choice by itself
_LONGEST = 1e4  # no step is so many times its slowest task, however slow its links
_WORTH_PRUNING = 0.9  # another round is worth its time while one leaves no more than this share


class IlpSolver:
    def __init__(self, heuristic: Solver) -> None:
        self._heuristic = heuristic

    def solve(self, problem: Problem, budget: Budget) -> SearchResult:
        """Each space in turn until a plan fits, and last the plans that barely do."""
        evaluator, options = problem.evaluator, problem.options
        result, incumbent = SearchResult(evaluator), Incumbent(options)
        if options.warm_start:
            with budget.time_slice(_WARM_START_SHARE):
                result = self._heuristic.solve(problem, budget)
        if result.best:
            incumbent.offer(result.best)
        result.evaluations = 0
        spaces = [result.space] if incumbent.fits and result.space else problem.spaces(evaluator)
        floor = (floor_seconds if options.goal.objective == "time" else floor_price)(evaluator)
        for space, violation in [*((space, 0.0) for space in spaces), (spaces[-1], 1.0)]:
            prover = Prover(space, violation, options, incumbent, floor)
            result.stopped = "proven" if cannot_fit(evaluator) or prover.prove() else "time limit"
            result.evaluations += prover.evaluations
            result.bound = space.bound(prover.bound, violation, options.goal)
            if incumbent.fits or result.stopped != "proven":
                break
        # The simplest, unless only the fastest is proven.
        found = [incumbent.simplest(), incumbent.fastest]
        result.best = next(filter(prover.proves, found), found[0])
        if not result.best and result.stopped == "proven":  # the closest plan shows what is short
            result.best = self._heuristic.solve(problem.with_options(effort=0, baselines=False), budget).best
        result.why_none = result.why_none or "it found none in time, and has not proved that there is none"
        return result


def relaxed_bound(space: Space, options: Options, best: Solution, budget: Budget) -> Bound | None:
    """From the programme's relaxation alone."""
    prover = Prover(space, 0.0, options, Incumbent(options), 0.0)
    with budget.phase("bound"):
        prover.pruned(
            ColumnPool.of(ColumnTables(space, 0.0, best.step.seconds)), best.step.seconds, has_syncs=False
        )
    return space.bound(prover.bound, 0.0, options.goal) if prover.bound else None


class Prover:
    """Raises `bound` over one space's plans within a violation, and offers those that it meets."""

    def __init__(
        self, space: Space, violation: float, options: Options, incumbent: Incumbent, floor: float
    ) -> None:
        self._space, self._violation, self._options, self._incumbent = space, violation, options, incumbent
        self._goal, self._budget, self.evaluations = options.goal, space.budget, 0
        self._bound, self._least_scored = floor, math.inf  # of the plans that have not been scored, and have
        self._scored: list[list[int]] = []
        self._split: set[int] = set()  # the first option of each set that a solution has chosen
        self._overfilled: set[int] = set()  # GPUs whose memory a solution has exceeded
        self._longest = math.inf

    @property
    def bound(self) -> float:
        return min(self._bound, self._least_scored)

    def proves(self, solution: Solution | None) -> bool:
        return self.bound >= self._target(solution)

    def prove(self) -> bool:
        """Return whether the best plan is within the gap of the bound, or there is none."""
        incumbent, horizon = self._incumbent, self._goal.limit
        if self.proves(incumbent.simplest()):
            return True
        if self._goal.objective == "time":
            known = incumbent.fastest
            horizon = known.step.seconds if known and self._is_feasible(known) else math.inf
        with self._budget.phase("ilp, building columns"):
            pool = ColumnPool.of(ColumnTables(self._space, self._violation, horizon))
            self._longest = _LONGEST * float(pool.tables.options.seconds.max(initial=0))
            dearest = self._longest * max(1.0, self._space.price(self._space.inventory.usable))
            # With no plan to beat, any will do, though a near cutoff is quicker to search.
            for cutoff in (1.5 * self._bound, 8 * self._bound, dearest):
                while self._bound < cutoff and self._target(incumbent.fastest) == math.inf:
                    self._search(pool, cutoff, math.inf)
            self._bound = self._bound if self._bound < dearest else math.inf
            while goal := next(
                (own for own in (incumbent.fastest, incumbent.simplest()) if not self.proves(own)), None
            ):
                self._search(pool, self._target(goal))
        return self.proves(incumbent.fastest)

    def pruned(self, pool: ColumnPool, cutoff: float, has_syncs: bool = True) -> ColumnPool:
        """By the relaxation's reduced costs: at first without the syncs, which are costly to work out."""
        horizon, size = self._horizon(cutoff), math.inf
        pool = pool.pruned_by_horizon(horizon, has_syncs)
        while pool.sets and pool.size < _WORTH_PRUNING * size:
            size = pool.size if has_syncs else math.inf
            mip = Mip("highs", self._budget, self._options.gap / 2, relaxed=True)
            programme = Programme(mip, pool, self._goal, horizon, self._overfilled)
            if not mip.solve(programme.objective) and mip.bound < math.inf:
                return pool
            self._bound = max(self._bound, min(cutoff, mip.bound * horizon))
            if self._bound >= cutoff:
                return ColumnPool(pool.tables, [], [])
            slack, (costs, extras) = cutoff / horizon - mip.bound + TOLERANCE, programme.reduced_costs()
            tables = [
                np.where(extra <= slack, own.table, math.inf)
                for own, extra in zip(pool.pairs, extras, strict=True)
            ]
            pool = pool.filtered(costs <= slack, tables)
            pool, has_syncs = pool if has_syncs else pool.pruned_by_horizon(horizon, with_syncs=True), True
        self._bound = self._bound if pool.sets else max(self._bound, cutoff)
        return pool

    def _target(self, solution: Solution | None) -> float:
        """The bound that would prove it optimal."""
        if not solution or not self._is_feasible(solution):
            return math.inf
        return self._goal.value(solution.step) * (1 - 0.999 * max(self._options.gap, TOLERANCE))

    def _is_feasible(self, solution: Solution) -> bool:
        step = solution.step
        is_in_time = self._goal.objective == "time" or step.seconds <= self._goal.limit
        return step.violation <= self._violation and is_in_time

    def _horizon(self, cutoff: float) -> float:
        """The longest step of a plan that is under `cutoff`."""
        if self._goal.objective == "time":
            return cutoff
        cheapest = min(machine.price_per_hour or 0.0 for machine in self._space.evaluator.topology.machines)
        return min(self._goal.limit, self._longest, 3600 * cutoff / cheapest if cheapest else math.inf)

    def _search(self, everything: ColumnPool, cutoff: float, step: float = _FIRST_STEP) -> None:
        """Raise the bound to `cutoff`, or find a better plan than the fastest.

        Few choices are left under a cutoff near the bound, so it rises from there in ever larger steps.
        """
        before = self._incumbent.fastest
        everything = self.pruned(everything, cutoff, has_syncs=False)
        while self._bound < cutoff and self._incumbent.fastest is before:
            pool, trial, step = everything, max(self._bound, cutoff / 2) * (1 + step), 2.5 * step
            trial = cutoff if trial * (1 + step / 5) > cutoff else trial
            while self._bound < trial and self._incumbent.fastest is before:
                self._budget.check()
                pool = self.pruned(pool.split(self._split), trial)
                if len(pool.sets) < sum(map(len, pool.sets)) <= _FEW_OPTIONS:
                    self._split.update(int(own[0]) for own in pool.sets)
                elif pool.sets:
                    with self._budget.phase("ilp, solving"):
                        self._solve(pool, trial)

    def _solve(self, pool: ColumnPool, cutoff: float) -> None:
        """Score and exclude solutions until there is none, or the programme has something to learn."""
        horizon, columns = self._horizon(cutoff), [int(pool.tables.column_of[own[0]]) for own in pool.sets]
        mip = Mip(self._options.mip_solver, self._budget, self._options.gap / 2)
        programme = Programme(mip, pool, self._goal, horizon, self._overfilled)
        mip.constrain(programme.objective <= cutoff / horizon)
        before, excluded = (self._incumbent.cutoff, len(self._overfilled)), 0
        alone = {choice: column for choice, column in enumerate(columns) if len(pool.sets[choice]) == 1}
        while (self._incumbent.cutoff, len(self._overfilled)) == before:
            for scored in self._scored[excluded:]:
                if set(scored) <= set(alone.values()):
                    programme.exclude([own for own, column in alone.items() if column in scored], len(scored))
            excluded = len(self._scored)
            try:
                choices = programme.chosen() if mip.solve(programme.objective, cutoff / horizon) else []
            finally:
                self._bound = max(self._bound, min(cutoff, mip.bound * horizon))
            if choices:
                self._score(pool.tables, [columns[choice] for choice in choices])
                self._split.update(int(pool.sets[choice][0]) for choice in choices)
            if not choices or not alone.keys() >= set(choices):
                return

    def _score(self, tables: ColumnTables, columns: list[int]) -> None:
        """In every order."""
        space, topology = self._space, self._space.evaluator.topology
        masks = {task: own.mask for column in columns for task, own in tables.layouts[column].items()}
        orders = {}
        for order in () if columns in self._scored else space.orders:
            earlier = ancestors(space.evaluator.predecessors(order, masks))
            orders[frozenset((a, b) for b in earlier for a in earlier[b])] = order
        for order in orders.values():
            self._budget.check()
            self.evaluations, self._budget.evaluations = self.evaluations + 1, self._budget.evaluations + 1
            candidate = Candidate(tuple(tables.placements[column] for column in columns), order)
            if not (solution := space.evaluate(candidate, self._goal, exact=True)):
                break
            self._incumbent.offer(solution)
            self._budget.found(step := solution.step, self._goal)
            if self._is_feasible(solution):
                self._least_scored = min(self._least_scored, self._goal.value(step))
            elif step.violation > self._violation:  # in any order
                self._overfilled.add(int((step.peaks.gpus / topology.memory).argmax()))
                break
        self._scored.append(columns)
