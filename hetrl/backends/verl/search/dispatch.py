"""The search that suits a job's engine."""

from collections.abc import Callable

from hetrl.cost.evaluator import Evaluator, Step
from hetrl.solver.budget import Progress
from hetrl.solver.outcome import Limits, Outcome, Searched
from hetrl.solver.solve import Solver

Report = Callable[[Progress], None] | None


def search(
    evaluator: Evaluator, solver: Solver, limits: Limits, progress: Report, known: Step | None = None
) -> Searched:
    """For the torch engine, the result is no worse than a step that is `known` already."""
    if evaluator.workload.engine == "torch":
        return Outcome(evaluator, solver, limits, progress, known)
    from hetrl.backends.verl.search.outcome import VerlOutcome  # most plans are spared its import

    return VerlOutcome(evaluator, solver, limits, progress)


def best_seconds(evaluator: Evaluator, engine: str, limits: Limits, progress: Report) -> float | None:
    """The quickest step that `hybrid` finds for the same job on another engine; None if nothing fits."""
    other = Evaluator(evaluator.topology.cluster, evaluator.workload.model_copy(update={"engine": engine}))
    best = search(other, "hybrid", Limits(limits.seconds, limits.evaluations, limits.seed), progress).best
    return best.step.seconds if best and best.step.fits != "no" else None
