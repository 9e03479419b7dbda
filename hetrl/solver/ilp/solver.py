"""The `ilp` solver: programmes propose plans and bound the rest, and the evaluator has the last word."""

import math
from itertools import count
from random import Random

from hetrl.cost.evaluator import Evaluator
from hetrl.solver.builder import Builder
from hetrl.solver.candidate import Candidate
from hetrl.solver.hybrid import improve
from hetrl.solver.ilp.closing import close_gap
from hetrl.solver.ilp.columns import listable
from hetrl.solver.ilp.counted import MOST_MIXED_GPUS, Counted, Tables
from hetrl.solver.ilp.kinds import Kinds
from hetrl.solver.ilp.links import charge_links
from hetrl.solver.ilp.pattern_builder import Known, PatternBuilder
from hetrl.solver.ilp.settings import Settings
from hetrl.solver.ilp.standing import Standing
from hetrl.solver.solve import Phases
from hetrl.solver.space import Rules, Space

# Kept back for starting the process and writing the plan, but never over a share of the limit.
_SPARE_SECONDS, _MOST_SPARE = 1.6, 0.2
# Each is a share of the time that is left when it begins.
_WARM_START = 0.5
_SHORT_WARM_START, _WARM_SECONDS = 0.1, 1.5
_BEFORE_LISTING = 0.3
_TABLES = 0.9  # unfinished, they are of no use
_COUNTING_MIXES = 0.85
_COUNTING_RATES = 0.15  # its bound hardly rises after the first seconds
_LISTING = 0.9
_BEFORE_MARGINAL = 0.5  # while no plan fits safely
# With no plan yet, the horizon is this many times the bound, for so many tries.
_COLD_HORIZON, _COLD_TRIES = 3, 4
_COUNTING_GAP = 0.001
# Each search for a better plan has this effort. After this many without progress there is no other.
_EFFORT, _PATIENCE, _PROGRESS = 20_000, 12, 0.001


class Ilp:
    def __init__(self, evaluator: Evaluator, phases: Phases, settings: Settings) -> None:
        self.evaluator, self.budget, self.settings = evaluator, phases.budget, settings
        self.standing = Standing(evaluator, phases.budget, settings)
        self._phases, self._rng = phases, Random(f"{phases.seed} ilp")
        self._builder: Builder = phases.builder
        self._seeds: list[Candidate] = []
        self._ending = "time limit"

    def run(self) -> None:
        standing, budget = self.standing, self.budget
        with budget.hurried(1 - min(_MOST_SPARE, _SPARE_SECONDS / max(budget.seconds_left, _SPARE_SECONDS))):
            if self.settings.warm_start:
                with budget.hurried(self._warm_share()):
                    self._seeds = self._phases.hybrid()
            self._solve()
            if not standing.has_plan:
                standing.limit = 1.0
                self._solve()
            budget.conclude("proven" if standing.settled else self._ending)
        if standing.bound == math.inf and not budget.finalists:
            self._phases.first_fit()  # to show by how much nothing fits

    def _warm_share(self) -> float:
        """On a few GPUs the search is soon done, and listing every replica needs all the time there is."""
        if len(self.evaluator.topology.names) > MOST_MIXED_GPUS:
            return _WARM_START
        return min(_WARM_START, max(_SHORT_WARM_START, _WARM_SECONDS / max(self.budget.seconds_left, 1.0)))

    def _solve(self) -> None:
        standing, budget = self.standing, self.budget
        if standing.settled or budget.out_of_time:
            return
        tiny = listable(self.evaluator)
        with budget.hurried(_BEFORE_LISTING if tiny else 1.0):
            self._count()
            if tiny and self._seeds:  # a better plan leaves fewer layouts to list
                with budget.phase("ilp"):
                    self._seeds = improve(self._space(), self._seeds, _EFFORT / 4, self._rng).population
        if tiny and not standing.settled:
            with budget.phase("ilp, exact", _LISTING):
                close_gap(standing)
        if not standing.has_plan and standing.limit < 1:
            with budget.phase("ilp", _BEFORE_MARGINAL):
                self._polish()
        if standing.has_plan or standing.limit == 1:
            with budget.phase("ilp"):
                self._polish()

    def _count(self) -> None:
        """Solves the counting programme, and makes a plan of its solution."""
        standing, searched = self.standing, self._phases.evaluator
        kinds = Kinds(self.evaluator.topology, self._builder.classes.all)
        for _ in range(_COLD_TRIES):
            horizon, tables = standing.horizon if standing.has_plan else _COLD_HORIZON * standing.bound, None
            with self.budget.phase("ilp, costing replicas", _TABLES):
                tables = Tables(self.evaluator, kinds, standing.limit, horizon, self.budget)
            if not tables:
                return
            known = {
                searched.works[task]: Known(own, tables.mixes.get(task, ()))
                for task, own in tables.patterns.items()
            }
            self._builder = PatternBuilder(searched.topology, known, self.budget)
            with self.budget.phase("ilp, counting", _COUNTING_MIXES if tables.mixes else _COUNTING_RATES):
                self._propose(tables)
            with self.budget.phase("ilp"):
                for candidate in self._seeds[-1:]:
                    self._space().evaluate(candidate)
            if standing.has_plan or standing.bound < horizon:
                return

    def _propose(self, tables: Tables) -> None:
        if not tables.possible:
            self.standing.prove(tables.horizon)
            return
        counted = Counted(self.standing.programme(), tables)
        charge_links(counted)
        step, horizon = counted.timetable.step, tables.horizon
        if self.standing.minimise(counted.programme, step, horizon, _COUNTING_GAP, horizon):
            self._seeds.append(counted.candidate())

    def _polish(self) -> None:
        """The programme leaves costs out, so the time that is left goes to the neighbours of its plan.

        After a warm start, every other search also begins afresh.
        """
        standing, vain, self._ending = self.standing, 0, "time limit"
        for done in count():
            if vain == _PATIENCE or standing.settled or self.budget.out_of_evaluations:
                self._ending = "converged" if vain == _PATIENCE else "evaluations"
                return
            self.budget.check_deadline()
            before, afresh = standing.seconds, not self._seeds or (self.settings.warm_start and done % 2)
            space, rng = self._space(), self._rng
            drafts = self._phases.drafter.candidates(space, _EFFORT, rng) if afresh else []
            self._seeds = improve(space, [*drafts, *self._seeds], _EFFORT, rng).population
            vain = 0 if standing.seconds < (1 - _PROGRESS) * before else vain + 1

    def _space(self) -> Space:
        phases = self._phases
        return Space(
            phases.evaluator,
            self._builder,
            self.budget,
            Rules(phases.asynchronous, desperate=phases.desperate),
        )
