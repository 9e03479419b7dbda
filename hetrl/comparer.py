"""Every solver on one job, side by side."""

import math
import time
from collections.abc import Callable, Mapping
from typing import NamedTuple

from hetrl.arguments import read_job, read_limits
from hetrl.backends.registry import backend_of, evaluator_for
from hetrl.cost.constraints import allowed_gpus
from hetrl.cost.estimate import estimate
from hetrl.cost.evaluator import EvaluatedPlan, Evaluator
from hetrl.cost.floor import floor_seconds
from hetrl.cost.peak_memory import highest_peak
from hetrl.cost.topology import can_run
from hetrl.no_fit import no_plan
from hetrl.proof import Proof
from hetrl.report.differences import differences
from hetrl.solver.budget import Budget, Progress
from hetrl.solver.problem import SOLVERS, Options, SolverName
from hetrl.spec.cluster import Cluster, Node
from hetrl.spec.comparison import Comparison, Difference, Result
from hetrl.spec.load import Source
from hetrl.spec.workload import Workload

_ONE_TYPE = "one-type"


class _Row(NamedTuple):
    result: Result
    step: EvaluatedPlan | None = None  # if it has a plan that fits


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
    options = read_limits(time_limit_seconds, evaluations, seed, gap)
    runs = _Runs(read_job(cluster, workload).evaluator, options, progress)
    found: dict[str, _Row] = {}
    try:
        for solver in (solver for solver in SOLVERS if solver != "ilp"):
            found[solver] = runs.solver(solver)
        found[_ONE_TYPE] = runs.one_type()
        found["ilp"] = runs.ilp(found["hybrid"])  # last, since people may not wait for it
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
    return Comparison(results=tuple(results), difference=_difference(found, runs.proof, options))


def _difference(found: Mapping[str, _Row], proof: Proof, options: Options) -> Difference | None:
    """Of `ilp`'s plan from `hybrid`'s."""
    (result, heuristic), exact = found["hybrid"], found["ilp"].step if "ilp" in found else None
    if not heuristic or not exact:
        return None
    saving = 1 - exact.seconds / heuristic.seconds  # negative only where it buys a safer fit
    return Difference(
        optimal=proof.is_optimal(exact, options.gap),
        saving=saving,
        most_saving=proof.gap(heuristic),
        beyond_error=saving > (result.likely_error or 0),
        changes=tuple(differences(heuristic, exact)),
    )


class _Runs:
    def __init__(
        self, evaluator: Evaluator, options: Options, progress: Callable[[Progress], None] | None
    ) -> None:
        self.evaluator, self._options, self._progress = evaluator, options, progress
        self.proof = Proof(evaluator, options.goal)
        self._interrupted = False

    def solver(self, solver: SolverName) -> _Row:
        return self._run(self.evaluator, self._options._replace(solver=solver))

    def ilp(self, hybrid: _Row) -> _Row:
        """Its warm start has only a part of the time, so it is given `hybrid`'s plan too."""
        row = self.solver("ilp")
        if hybrid.step and (not row.step or hybrid.step.score < row.step.score):
            own = {"solver": "ilp", "seconds": row.result.seconds}
            return hybrid._replace(result=hybrid.result.model_copy(update=own))
        return row

    def one_type(self) -> _Row:
        """The most promising part of the cluster first, and then those that a bound does not rule out."""
        began, workload = time.monotonic(), self.evaluator.workload
        clusters = _one_type_clusters(self.evaluator.topology.cluster, workload.precision)
        parts = {name: evaluator_for(cluster, workload) for name, cluster in clusters.items()}
        floors = [
            (floor_seconds(part), name) for name, part in parts.items() if all(allowed_gpus(part).values())
        ]
        best = _Row(Result(solver=_ONE_TYPE, seconds=0))
        notes = ["no one type of GPU in one region can hold it"]
        for floor, name in sorted(floors):
            left = (self._options.seconds or math.inf) - (time.monotonic() - began)
            if best.step and floor >= best.step.seconds:
                break
            if (left <= 0 or self._interrupted) and best.step:
                notes.append("stopped before it had tried the others")
                break
            row = self._run(parts[name], self._options._replace(seconds=max(0.001, left)))
            if row.step and (not best.step or row.step.seconds < best.step.seconds):
                best, notes = row, [name, row.result.note]
        own = {
            "solver": _ONE_TYPE,
            "seconds": time.monotonic() - began,
            "note": "; ".join(filter(None, notes)),
        }
        return best._replace(result=best.result.model_copy(update=own))

    def _run(self, evaluator: Evaluator, options: Options) -> _Row:
        if self._interrupted:
            raise KeyboardInterrupt
        solver, budget = options.solver, Budget(options.time_limit, self._progress)
        found = backend_of(evaluator.workload).search(evaluator, options, budget)
        seconds, self._interrupted = budget.seconds_spent, budget.interrupted
        if solver == "ilp":
            self.proof = Proof(found.evaluator, options.goal, found.bound)
        if not found.best or (step := found.best.step).violation > 1:
            if self._interrupted or (solver == "hybrid" and evaluator is self.evaluator):
                raise no_plan(evaluator, found, options, budget)
            why = (
                str(highest_peak(found.evaluator.topology, found.best.step)) if found.best else found.why_none
            )
            return _Row(Result(solver=solver, seconds=seconds, note=why))
        notes = {
            "barely fits": step.fits == "marginal",
            "stopped at the time limit": found.how_it_stopped(budget) == "time limit",
            "interrupted": self._interrupted,
        }
        figures = estimate(found.evaluator, step).model_dump(include=set(Result.model_fields))
        note = "; ".join(note for note, applies in notes.items() if applies)
        return _Row(Result(solver=solver, seconds=seconds, note=note, **figures), step)


def _one_type_clusters(cluster: Cluster, precision: str) -> dict[str, Cluster]:
    """By a description of each. A node with several types gives its GPUs of that type, at its whole price."""
    nodes: dict[tuple[str, str], list[Node]] = {}
    machines = {machine.name: machine for machine in cluster.machines}
    for node in cluster.nodes:
        gpus = [gpu.name for gpu in machines[node.names[0]].gpus if can_run(gpu, precision)]
        for name in dict.fromkeys(gpus):
            own = node.model_copy(update={"gpu": name, "gpus": gpus.count(name)})
            nodes.setdefault((name, node.region or ""), []).append(own)
    return {
        f"{name} in {region}" if region else name: cluster.model_copy(
            update={"nodes": tuple(own), "links": ()}
        )
        for (name, region), own in nodes.items()
    }
