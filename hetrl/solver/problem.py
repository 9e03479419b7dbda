"""What a solver is asked, and what it answers."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Literal, NamedTuple, Protocol, Self, get_args

from hetrl.cost.evaluator import Evaluator
from hetrl.solver.budget import Budget
from hetrl.solver.goal import Bound, Goal
from hetrl.solver.space import Solution, Space
from hetrl.spec.plan import Plan

SolverName = Literal["hybrid", "ilp", "grouped", "uniform", "split"]
SOLVERS: tuple[SolverName, ...] = get_args(SolverName)
FREE_SOLVERS: tuple[SolverName, ...] = ("hybrid", "ilp")
"""The others are baselines, each of which keeps to a restriction."""

ILP_SECONDS = 60.0
"""The time limit of `ilp`, where none is given."""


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
    bounds: bool = True  # on a large cluster `hybrid` proves one, which takes time
    advises: bool = True  # where nothing fits, it searches for changes that would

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

    def with_options(self, **changes: Any) -> Self:
        return replace(self, options=self.options._replace(**changes))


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
