"""What the planner asks of an engine. A new one is a subclass, with a line in `registry.py`."""

from abc import ABC, abstractmethod
from collections.abc import Iterable
from functools import cache
from typing import NamedTuple

from hetrl.cost.evaluator import Evaluator
from hetrl.cost.software import Software
from hetrl.errors import InputError
from hetrl.solver.budget import Budget
from hetrl.solver.columns.space import PerTaskSpace
from hetrl.solver.problem import Options, Problem, SearchResult
from hetrl.solver.replanning import kept_tasks
from hetrl.solver.solve import solver_named
from hetrl.solver.space import Space
from hetrl.spec.cluster import Cluster
from hetrl.spec.engines import Engine
from hetrl.spec.plan import Plan, Tasks
from hetrl.spec.workload import Workload

WORTH_MOVING = 0.005
"""An earlier plan stays as it is, unless another is better by this share."""


class ResolvedPlan(NamedTuple):
    """A plan's tasks as an engine would run them, and what to warn of."""

    evaluator: Evaluator
    tasks: Tasks
    warnings: tuple[str, ...] = ()


class Backend(ABC):
    """By default an engine runs any plan that a file can hold, and HetRL cannot launch it."""

    compared_with: Engine | None = None  # whose best step its plans report beside their own
    runs_on_verl = False  # `hetrl apply` then starts verl, and otherwise HetRL's own trainer

    @abstractmethod
    def software(self, cluster: Cluster) -> Software:
        """What its kernels and its scheduler do, as far as that bears on time and memory."""

    def evaluator(self, cluster: Cluster, workload: Workload) -> Evaluator:
        return Evaluator(cluster, workload, self.software(cluster))

    def refusals(self, workload: Workload) -> Iterable[InputError]:
        """Why it cannot be planned for at all."""
        return ()

    def spaces(self, evaluator: Evaluator, budget: Budget) -> Iterable[Space]:
        """The plans that it can run, from the preferred ones to the last resorts."""
        return PerTaskSpace.widening(evaluator, budget)

    def search(self, evaluator: Evaluator, options: Options, budget: Budget) -> SearchResult:
        spaces = cache(lambda own: list(self.spaces(own, budget)))
        return solver_named(options.solver).solve(Problem(evaluator, options, spaces), budget)

    def resolve(self, evaluator: Evaluator, plan: Plan) -> ResolvedPlan:
        """With the choices made that a hand-written plan leaves out, where the engine has its own way."""
        return ResolvedPlan(evaluator, dict(plan.tasks))

    def reuse(self, evaluator: Evaluator, earlier: Plan) -> ResolvedPlan | None:
        """What is left of an earlier plan on a changed cluster, if that is a plan."""
        tasks = (
            kept_tasks(evaluator, earlier) if earlier.workload.engine == evaluator.workload.engine else None
        )
        return ResolvedPlan(evaluator, tasks) if tasks else None

    def check_runnable(self, plan: Plan) -> None:
        """Raises `InputError` if `hetrl apply` cannot run it."""
        raise InputError(f"HetRL can plan for {plan.workload.engine}, but not launch it", "workload.engine")
