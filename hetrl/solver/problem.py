"""What a solver is asked, and what it answers."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any, Literal, NamedTuple, Protocol, get_args

from hetrl.cost.evaluator import EvaluatedPlan, Evaluator
from hetrl.cost.price import price_per_step
from hetrl.solver.budget import Budget
from hetrl.spec.plan import Plan, TaskPlan
from hetrl.spec.workload import Task

if TYPE_CHECKING:
    from hetrl.solver.space import Solution, Space

Objective = Literal["time", "cost"]
SolverName = Literal["hybrid", "ilp", "grouped", "uniform", "split"]
SOLVERS: tuple[SolverName, ...] = get_args(SolverName)
Tasks = dict[Task, TaskPlan]

ILP_SECONDS = 60.0
"""The time limit of `ilp`, where none is given."""

TOLERANCE = 1e-6
"""A smaller gap than this is none: a solver's arithmetic is no finer."""

# Losses are logarithms. Each kind of fault adds more than any two plans can differ by.
_MARGINAL, _TOO_SLOW, _NO_FIT = 100.0, 200.0, 400.0
_FREE = 1e-12  # the price of a second on nodes that cost nothing, so that the quicker plan still wins


class Goal(NamedTuple):
    """What a search minimises."""

    objective: Objective = "time"
    max_step_seconds: float | None = None

    @property
    def limit(self) -> float:
        return self.max_step_seconds or math.inf

    def value(self, step: EvaluatedPlan) -> float:
        """Its seconds, or its price."""
        return step.seconds if self.objective == "time" else price_per_step(step) or 0.0

    def allows(self, step: EvaluatedPlan) -> bool:
        return step.violation <= 1 and step.seconds <= self.limit

    def loss(self, violation: float, seconds: float, value: float) -> float:
        """Lower is better: a plan fits, then keeps to the limit, then fits safely, then has a low value.

        Between like plans, a difference of 0.01 is 1% of the value.
        """
        if violation > 1:
            return _NO_FIT + 10 * math.log(violation) + 0.01 * math.log(seconds)
        if seconds > self.limit:
            return _TOO_SLOW + math.log(seconds)
        return _MARGINAL * violation + math.log(value + _FREE * seconds)

    def loss_of(self, step: EvaluatedPlan) -> float:
        return self.loss(step.violation, step.seconds, self.value(step))


class Options(NamedTuple):
    """How to search, as the user gave it."""

    solver: SolverName = "hybrid"
    goal: Goal = Goal()
    seconds: float | None = None
    evaluations: int | None = None
    seed: int = 0
    gap: float = 0.01
    warm_start: bool = True
    mip_solver: str = "highs"
    earlier: Plan | None = None  # with every choice made
    effort: float = 1.0  # as a share of the default. With none, only simple plans are tried.
    baselines: bool = True  # and all else that only a plan's own record needs

    @property
    def time_limit(self) -> float | None:
        return self.seconds or (ILP_SECONDS if self.solver == "ilp" else None)


@dataclass(frozen=True)
class Problem:
    """One job on one engine."""

    evaluator: Evaluator
    options: Options
    # From the preferred one to the last resort. A later one is searched only if nothing fits before it.
    spaces: Callable[[Evaluator], Sequence[Space]]

    def with_options(self, **changes: Any) -> Problem:
        return replace(self, options=self.options._replace(**changes))


class Bound(NamedTuple):
    """No plan that `holds_for` names, with a violation of at most `violation`, is under `value`."""

    value: float
    violation: float
    holds_for: str


@dataclass
class SearchResult:
    """`best` may not fit. It is None if the solver has no plan of its kind."""

    evaluator: Evaluator
    best: Solution | None = None
    space: Space | None = None  # the last that was searched
    why_none: str = ""
    bound: Bound | None = None  # over the search space; infinite if none of its plans is allowed
    evaluations: int = 0
    stopped: str = "converged"
    baselines: dict[str, float | None] = field(default_factory=dict)  # the step of each that ran to its end

    def how_it_stopped(self, budget: Budget) -> str:
        return self.stopped if self.stopped == "proven" else budget.cut_short or self.stopped


class Solver(Protocol):
    def solve(self, problem: Problem, budget: Budget) -> SearchResult:
        """Returns what it has when the budget ends, and on Ctrl-C."""
