"""Every solver on one job, side by side."""

import math
import time
from collections.abc import Callable, Mapping
from typing import NamedTuple

from hetrl.backends.verl.search.dispatch import search
from hetrl.cost.estimate import estimate
from hetrl.cost.evaluator import Evaluator, Step
from hetrl.cost.fullest import fullest
from hetrl.solver.bound import quick_bound
from hetrl.solver.budget import Progress
from hetrl.solver.difference import differences
from hetrl.solver.job import read_job, read_limits
from hetrl.solver.one_type import one_type_clusters
from hetrl.solver.outcome import Limits, Searched
from hetrl.solver.proof import Proof, quick_proof
from hetrl.solver.remedy import no_plan
from hetrl.solver.solve import SOLVERS, Solver
from hetrl.spec.cluster import Cluster
from hetrl.spec.comparison import Comparison, Difference, Result
from hetrl.spec.load import Source
from hetrl.spec.workload import Workload

_ONE_TYPE = "one-type"


class _Row(NamedTuple):
    result: Result
    step: Step | None = None  # if it has a plan that fits


def compare(
    cluster: Source | Cluster,
    workload: Source | Workload,
    *,
    time_limit_seconds: float | None = None,
    evaluations: int | None = None,
    seed: int = 0,
    gap: float = 0.01,
    progress: Callable[[Progress], None] | None = None,
) -> Comparison:
    """What `plan` gives with each solver, and on one type of GPU in one region.

    Each has the limits to itself. On KeyboardInterrupt it returns the results that it has. Raises
    `InputError` for a mistake, and `NoFitError` if the hybrid solver finds nothing that fits.
    """
    limits = read_limits(time_limit_seconds, evaluations, seed, gap)
    runs = _Runs(read_job(cluster, workload), limits, progress)
    found: dict[str, _Row] = {}
    try:
        for solver in (solver for solver in SOLVERS if solver != "ilp"):
            found[solver] = runs.solver(solver)
        found[_ONE_TYPE] = runs.one_type()
        found["ilp"] = runs.solver("ilp", found["hybrid"].step)  # last, since people may not wait for it
    except KeyboardInterrupt:
        if not found:
            raise
    uniform = found["uniform"].result.step_seconds if "uniform" in found else None
    results = []
    for name in (*SOLVERS, _ONE_TYPE):
        result, step = found.get(
            name, _Row(Result(solver=name, seconds=0, note="interrupted before it had a plan"))
        )
        if step:
            gain = uniform and uniform / step.seconds
            result = result.model_copy(update={"gain_over_uniform": gain, "gap": runs.proof.gap(step)})
        results.append(result)
    return Comparison(results=tuple(results), difference=_difference(found, runs.proof, limits))


def _difference(found: Mapping[str, _Row], proof: Proof, limits: Limits) -> Difference | None:
    """Of `ilp`'s plan from `hybrid`'s."""
    (result, heuristic), exact = found["hybrid"], found["ilp"].step if "ilp" in found else None
    if not heuristic or not exact:
        return None
    saving = 1 - exact.seconds / heuristic.seconds  # negative only where it buys a safer fit
    return Difference(
        optimal=proof.is_optimal(exact, limits.ilp.gap),
        saving=saving,
        most_saving=proof.gap(heuristic),
        beyond_error=saving > (result.likely_error or 0),
        changes=tuple(differences(heuristic, exact)),
    )


class _Runs:
    def __init__(
        self, evaluator: Evaluator, limits: Limits, progress: Callable[[Progress], None] | None
    ) -> None:
        self.evaluator, self._limits, self._progress = evaluator, limits, progress
        self.proof = quick_proof(evaluator, limits.goal)
        self._interrupted = False

    def solver(self, solver: Solver, known: Step | None = None) -> _Row:
        row, outcome = self._run(self.evaluator, solver, self._limits, known)
        if solver == "hybrid" and not row.step:
            raise no_plan(outcome)
        if solver == "ilp":
            self.proof = outcome.proof
        return row

    def one_type(self) -> _Row:
        """The most promising part of the cluster first, and then those that a bound does not rule out."""
        began, workload = time.monotonic(), self.evaluator.workload
        clusters = one_type_clusters(self.evaluator.topology.cluster, workload.precision)
        parts = {name: Evaluator(cluster, workload) for name, cluster in clusters.items()}
        best, notes = (
            _Row(Result(solver=_ONE_TYPE, seconds=0)),
            ["no one type of GPU in one region can hold it"],
        )
        for bound, name in sorted((quick_bound(part), name) for name, part in parts.items()):
            left = (self._limits.seconds or math.inf) - (time.monotonic() - began)
            if best.step and bound >= best.step.seconds:
                break
            if (left <= 0 or self._interrupted) and best.step:
                notes.append("stopped before it had tried the others")
                break
            row, _ = self._run(parts[name], "hybrid", self._limits._replace(seconds=max(0.0, left)))
            if row.step and (not best.step or row.step.seconds < best.step.seconds):
                best, notes = row, [name, row.result.note]
        own = {
            "solver": _ONE_TYPE,
            "seconds": time.monotonic() - began,
            "note": "; ".join(filter(None, notes)),
        }
        return best._replace(result=best.result.model_copy(update=own))

    def _run(
        self, evaluator: Evaluator, solver: Solver, limits: Limits, known: Step | None = None
    ) -> tuple[_Row, Searched]:
        if self._interrupted:
            raise KeyboardInterrupt
        began = time.monotonic()
        outcome = search(evaluator, solver, limits, self._progress, known)
        evaluator = outcome.evaluator
        seconds, stopped = time.monotonic() - began, outcome.budget.stopped
        self._interrupted = stopped == "interrupted"
        if not outcome.best or (step := outcome.best.step).fits == "no":
            why = str(fullest(evaluator.topology, outcome.best.step)) if outcome.best else outcome.why_none
            return _Row(Result(solver=solver, seconds=seconds, note=why)), outcome
        notes = {
            "barely fits": step.fits == "marginal",
            "stopped at the time limit": stopped == "time limit",
            "interrupted": self._interrupted,
        }
        figures = estimate(evaluator, step).model_dump(include=set(Result.model_fields))
        note = "; ".join(note for note, applies in notes.items() if applies)
        return _Row(Result(solver=solver, seconds=seconds, note=note, **figures), step), outcome
