"""What a plan says is proven about it: a bound, the plans that it holds for, the gap to it, and the floor."""

import hashlib
import json
from collections.abc import Mapping
from typing import Any

from hetrl.cost.evaluator import EvaluatedPlan, Evaluator
from hetrl.cost.floor import floor_price, floor_seconds
from hetrl.cost.price import price_per_second
from hetrl.solver.goal import TOLERANCE, Bound, Goal
from hetrl.spec.plan import Search, TaskPlan
from hetrl.spec.workload import Task

_EVERY_PLAN = "every plan without `tokens`"
_BOUND_FIELDS = {"time": "lower_bound_seconds", "cost": "lower_bound_price"}


class Proof:
    """The floor under every plan, and a solver's `bound` over its search space where that is higher."""

    def __init__(self, evaluator: Evaluator, goal: Goal, bound: Bound | None = None) -> None:
        self._evaluator, self._goal, self._bound = evaluator, goal, bound
        self.floor_seconds = floor_seconds(evaluator)
        self._floor = self.floor_seconds if goal.objective == "time" else floor_price(evaluator)

    def covering(self, step: EvaluatedPlan) -> Bound:
        """The highest bound that is about plans which fit as this one does."""
        bound = self._bound
        if self._refutes_floor(step):
            return Bound(0.0, 1.0, _EVERY_PLAN)
        if bound and bound.value > self._floor and step.violation <= bound.violation:
            return bound
        return Bound(self._floor, 1.0, _EVERY_PLAN)

    def _refutes_floor(self, step: EvaluatedPlan) -> bool:
        """Then a cost is under its own ideal, on which every bound rests, and so nothing is proven."""
        pairs = (self.floor_seconds, step.seconds), (self._floor, self._goal.value(step))
        return any(floor > value * (1 + TOLERANCE) for floor, value in pairs)

    def gap(self, step: EvaluatedPlan) -> float:
        value = self._goal.value(step)
        return max(0.0, 1 - self.covering(step).value / value) if value else 0.0

    def is_optimal(self, step: EvaluatedPlan, wanted_gap: float) -> bool:
        return step.seconds <= self._goal.limit and self.gap(step) <= max(wanted_gap, TOLERANCE)

    def record(self, step: EvaluatedPlan, wanted_gap: float) -> dict[str, Any]:
        """The fields of a `Search`."""
        bound = self.covering(step)
        return {
            **self._goal._asdict(),
            "status": "optimal" if self.is_optimal(step, wanted_gap) else "feasible",
            _BOUND_FIELDS[self._goal.objective]: min(bound.value, self._goal.value(step)),
            "floor_seconds": 0.0 if self._refutes_floor(step) else min(self.floor_seconds, step.seconds),
            "gap": self.gap(step),
            "wanted_gap": wanted_gap,
            "bound_holds_for": bound.holds_for,
            "job_digest": self.job_digest() if bound is self._bound else None,
        }

    def job_digest(self) -> str:
        """For a bound that is too dear to work out again. The floor changes whenever the cost model does."""
        specs = self._evaluator.topology.cluster, self._evaluator.workload
        facts = [
            *(spec.model_dump(mode="json", exclude_none=True) for spec in specs),
            f"{self._floor:.9g}",
            *(self._goal if self._goal.objective == "cost" else ()),
        ]
        return hashlib.sha256(json.dumps(facts, sort_keys=True).encode()).hexdigest()[:32]


def bound_of(search: Search) -> Bound | None:
    value, holds_for = (
        getattr(search, _BOUND_FIELDS.get(search.objective, "lower_bound_seconds")),
        search.bound_holds_for or "",
    )
    return None if value is None else Bound(value, float("marginal" in holds_for), holds_for)


def renewed(
    search: Search, evaluator: Evaluator, tasks: Mapping[Task, TaskPlan], step: EvaluatedPlan
) -> Search:
    """For a plan whose specs or tasks may have been edited since. Its bound stays only if it still holds."""
    goal = Goal("cost" if search.objective == "cost" else "time", search.max_step_seconds)
    field = _BOUND_FIELDS[goal.objective]
    if not (bound := bound_of(search)):
        return search
    unpriced = goal.objective == "cost" and price_per_second(evaluator.topology.machines) is None
    uneven = any(replica.tokens for task in tasks.values() for replica in task.replicas)
    if unpriced or uneven:
        unproven = dict.fromkeys((field, "floor_seconds", "gap", "bound_holds_for", "job_digest"))
        return search.model_copy(update=unproven | {"status": "feasible"})
    proof = Proof(evaluator, goal, bound)
    too_slow = goal.objective == "cost" and step.seconds > goal.limit
    if (
        too_slow
        or proof.job_digest() != search.job_digest
        or bound.value > goal.value(step) * (1 + TOLERANCE)
    ):
        proof = Proof(evaluator, goal)
    return search.model_copy(update=proof.record(step, search.wanted_gap or 0.0))
