"""What is proven about a plan: a bound, the plans that it holds for, and the gap to it."""

import hashlib
import json
from collections.abc import Mapping
from typing import Any, NamedTuple

from hetrl.cost.constants import SAFE_MEMORY_SHARE
from hetrl.cost.evaluator import Evaluator, Step
from hetrl.solver.bound import quick_bound
from hetrl.solver.ilp.settings import TOLERANCE
from hetrl.spec.plan import Search, TaskPlan
from hetrl.spec.workload import Task

_ANY = "every plan without `tokens` or `expert_parallel`"
_HOLDS_FOR = {
    SAFE_MEMORY_SHARE: f"{_ANY} whose `fits` is yes",
    1.0: f"{_ANY} whose `fits` is yes or marginal",
    float("inf"): _ANY,
}


class Proof(NamedTuple):
    """No plan whose fullest memory is within a key of `bounds` has a step under its value."""

    bounds: Mapping[float, float]
    job: str | None = None  # a digest, for bounds that are too dear to work out again

    def covering(self, step: Step) -> tuple[float, float]:
        """The highest bound that holds for it, and of those the widest, with its key."""
        return max((bound, limit) for limit, bound in self.bounds.items() if step.fullness <= limit)

    def gap(self, step: Step) -> float:
        return max(0.0, 1 - self.covering(step)[0] / step.seconds)

    def is_optimal(self, step: Step, wanted_gap: float) -> bool:
        return self.gap(step) <= max(wanted_gap, TOLERANCE)

    def record(self, step: Step, wanted_gap: float) -> dict[str, Any]:
        """The fields of a `Search`."""
        bound, limit = self.covering(step)
        return {
            "status": "optimal" if self.is_optimal(step, wanted_gap) else "feasible",
            "lower_bound_seconds": min(bound, step.seconds),
            "gap": self.gap(step),
            "wanted_gap": wanted_gap,
            "bound_holds_for": _HOLDS_FOR[limit],
            "job_digest": self.job,
        }


def quick_proof(evaluator: Evaluator) -> Proof:
    return Proof({float("inf"): quick_bound(evaluator)})


def stronger_proof(evaluator: Evaluator, bounds: Mapping[float, float]) -> Proof:
    """The quick bound is in the digest, since it changes whenever the cost model does."""
    quick = quick_bound(evaluator)
    specs = [spec.model_dump(mode="json") for spec in (evaluator.topology.cluster, evaluator.workload)]
    digest = hashlib.sha256(json.dumps([*specs, f"{quick:.9g}"], sort_keys=True).encode()).hexdigest()
    return Proof({float("inf"): quick, **bounds}, digest[:32])


def renewed(search: Search, evaluator: Evaluator, tasks: Mapping[Task, TaskPlan], step: Step) -> Search:
    """For a plan whose specs or tasks may have been edited since. Its bound stays only if it still holds."""
    if search.lower_bound_seconds is None:
        return search
    if any(
        (task.expert_parallel or 1) > 1 or any(r.tokens for r in task.replicas) for task in tasks.values()
    ):
        unproven = dict.fromkeys(("lower_bound_seconds", "gap", "bound_holds_for", "job_digest"))
        return search.model_copy(update=unproven | {"status": "feasible"})
    stated = {
        limit: search.lower_bound_seconds
        for limit, text in _HOLDS_FOR.items()
        if text == search.bound_holds_for
    }
    proof = stronger_proof(evaluator, stated)
    if proof.job != search.job_digest or proof.covering(step)[0] > step.seconds * (1 + TOLERANCE):
        proof = quick_proof(evaluator)
    return search.model_copy(update=proof.record(step, search.wanted_gap or 0.0))
