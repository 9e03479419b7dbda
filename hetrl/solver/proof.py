"""What is proven about a plan: a bound, the plans that it holds for, and the gap to it."""

import hashlib
import json
from collections.abc import Mapping
from typing import Any, NamedTuple

from hetrl.cost.constants import SAFE_MEMORY_SHARE
from hetrl.cost.evaluator import Evaluator, Step
from hetrl.cost.price import price_per_second
from hetrl.solver.bound import quick_bound, quick_price_bound
from hetrl.solver.goal import Goal
from hetrl.solver.ilp.settings import TOLERANCE
from hetrl.spec.plan import Search, TaskPlan
from hetrl.spec.workload import Task

_ANY = "every plan without `tokens` or `expert_parallel`"
_HOLDS_FOR = {
    SAFE_MEMORY_SHARE: f"{_ANY} whose `fits` is yes",
    1.0: f"{_ANY} whose `fits` is yes or marginal",
    float("inf"): _ANY,
}
_BOUND_FIELDS = {"time": "lower_bound_seconds", "cost": "lower_bound_price"}


class Proof(NamedTuple):
    """No plan whose fullest memory is within a key of `bounds` has seconds, or a price, under its value."""

    bounds: Mapping[float, float]
    goal: Goal
    job: str | None = None  # a digest, for bounds that are too dear to work out again

    def covering(self, step: Step) -> tuple[float, float]:
        """The highest bound that holds for it, and of those the widest, with its key."""
        return max((bound, limit) for limit, bound in self.bounds.items() if step.fullness <= limit)

    def gap(self, step: Step) -> float:
        value = self.goal.value(step)
        return max(0.0, 1 - self.covering(step)[0] / value) if value else 0.0

    def is_optimal(self, step: Step, wanted_gap: float) -> bool:
        return step.seconds <= self.goal.limit and self.gap(step) <= max(wanted_gap, TOLERANCE)

    def record(self, step: Step, wanted_gap: float) -> dict[str, Any]:
        """The fields of a `Search`."""
        bound, limit = self.covering(step)
        return {
            **self.goal._asdict(),
            "status": "optimal" if self.is_optimal(step, wanted_gap) else "feasible",
            _BOUND_FIELDS[self.goal.objective]: min(bound, self.goal.value(step)),
            "gap": self.gap(step),
            "wanted_gap": wanted_gap,
            "bound_holds_for": _holds_for(limit, self.goal),
            "job_digest": self.job,
        }


def _holds_for(limit: float, goal: Goal) -> str:
    limited = goal.objective == "cost" and goal.max_step_seconds and limit < float("inf")
    return _HOLDS_FOR[limit] + (", within `max_step_seconds`" if limited else "")


def quick_proof(evaluator: Evaluator, goal: Goal) -> Proof:
    bound = quick_bound if goal.objective == "time" else quick_price_bound
    return Proof({float("inf"): bound(evaluator)}, goal)


def stronger_proof(evaluator: Evaluator, goal: Goal, bounds: Mapping[float, float]) -> Proof:
    """The quick bound is in the digest, since it changes whenever the cost model does."""
    quick = quick_proof(evaluator, goal).bounds
    specs = [
        spec.model_dump(mode="json", exclude_none=True)
        for spec in (evaluator.topology.cluster, evaluator.workload)
    ]
    facts = [*specs, f"{quick[float('inf')]:.9g}", *(goal if goal.objective == "cost" else ())]
    digest = hashlib.sha256(json.dumps(facts, sort_keys=True).encode()).hexdigest()
    return Proof({**quick, **bounds}, goal, digest[:32])


def renewed(search: Search, evaluator: Evaluator, tasks: Mapping[Task, TaskPlan], step: Step) -> Search:
    """For a plan whose specs or tasks may have been edited since. Its bound stays only if it still holds."""
    goal = Goal("cost" if search.objective == "cost" else "time", search.max_step_seconds)
    field = _BOUND_FIELDS[goal.objective]
    if (bound := getattr(search, field)) is None:
        return search
    unpriced = goal.objective == "cost" and price_per_second(evaluator.topology.machines) is None
    if unpriced or any(map(is_unbounded, tasks.values())):
        unproven = dict.fromkeys((field, "gap", "bound_holds_for", "job_digest"))
        return search.model_copy(update=unproven | {"status": "feasible"})
    stated = {limit: bound for limit in _HOLDS_FOR if _holds_for(limit, goal) == search.bound_holds_for}
    proof = stronger_proof(evaluator, goal, stated)
    too_slow = goal.objective == "cost" and step.seconds > goal.limit
    if (
        too_slow
        or proof.job != search.job_digest
        or proof.covering(step)[0] > goal.value(step) * (1 + TOLERANCE)
    ):
        proof = quick_proof(evaluator, goal)
    return search.model_copy(update=proof.record(step, search.wanted_gap or 0.0))


def is_unbounded(task: TaskPlan) -> bool:
    """Whether it makes a choice that no solver does, and no bound covers."""
    return (task.expert_parallel or 1) > 1 or any(replica.tokens for replica in task.replicas)
