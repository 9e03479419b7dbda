"""Why nothing fits, and the smallest change that would. Each change is tried before it is named."""

import math
from collections.abc import Callable, Iterator
from itertools import chain
from typing import Any

from hetrl.cost.constants import GIB
from hetrl.cost.evaluator import Evaluator, Step
from hetrl.cost.fullest import fullest
from hetrl.cost.topology import host_memory_gib
from hetrl.errors import NoFitError
from hetrl.solver.bound import quick_bound
from hetrl.solver.outcome import Searched
from hetrl.solver.solve import BASELINES
from hetrl.spec.cluster import Cluster
from hetrl.spec.limits import MAX_GPUS
from hetrl.spec.workload import Lengths, Workload

_Fits = Callable[[Cluster, Workload], bool]

# Shorter responses than this share of the longest make another job, not a small change to this one.
_SHORTEST = 1 / 8
_MOST_HOST_GIB = 4096


def no_plan(outcome: Searched) -> NoFitError:
    """For a solver that has no plan that fits, or none within the limit on its step."""
    limit = outcome.goal.max_step_seconds
    if limit and outcome.best and outcome.best.step.fits != "no":
        return _too_slow(outcome, outcome.best.step, limit)
    if not outcome.best:
        advice = " Give it longer, or a warm start." if outcome.evaluator.workload.engine == "torch" else ""
        advice = " Try hybrid." if outcome.solver in BASELINES else advice
        return NoFitError(f"The {outcome.solver} solver has no plan: {outcome.why_none}.{advice}")
    error = NoFitError(_explain(outcome, outcome.best.step))
    error.proven = outcome.nothing_fits
    return error


def _too_slow(outcome: Searched, quickest: Step, limit: float) -> NoFitError:
    if outcome.goal.objective == "time":
        proven = outcome.proof.covering(quickest._replace(fullness=1.0))[0] > limit
    else:
        proven = outcome.nothing_fits or quick_bound(outcome.evaluator) > limit
    within = f"a step within {limit:g} s"
    verdict = f"No plan has {within}, and that is proven" if proven else f"No plan was found with {within}"
    error = NoFitError(
        f"{verdict}. The quickest that was found is predicted to take {quickest.seconds:.6g} s. "
        "Raise the limit, or add nodes."
    )
    error.proven = proven
    return error


def _explain(outcome: Searched, closest: Step) -> str:
    """Once the budget's time is up, one change is enough."""
    evaluator, solver, budget = outcome.evaluator, outcome.solver, outcome.budget
    cluster, workload, fits = evaluator.topology.cluster, evaluator.workload, outcome.fits
    if outcome.nothing_fits:
        verdict = "No plan fits, and that is proven"
    elif solver == "ilp":
        verdict = "No plan that fits was found in time, but it is not proven that there is none"
    else:
        verdict = f"No {'' if solver == 'hybrid' else f'{solver} '}plan that fits was found"
    message = f"{verdict}. In the closest, {fullest(evaluator.topology, closest)}."
    if fits(cluster, workload):
        return f"{message}\nThe smallest change that would fit: the hybrid solver, with no limit."
    changes = []
    for change in chain(
        _host_memory(cluster, workload, fits),
        _workload_changes(cluster, workload, fits),
        _more_nodes(evaluator, fits),
    ):
        changes.append(change)
        if budget.out_of_time:
            break
    if not changes:
        return f"{message}\nNo small change fits: use a smaller model, shorter sequences or larger GPUs."
    tried_with = "" if solver in ("hybrid", "ilp") else ", with the hybrid solver"
    others = f"\nOr: {'; or '.join(changes[1:])}." if changes[1:] else ""
    return f"{message}\nThe smallest change that would fit{tried_with}: {changes[0]}.{others}"


def _least(works: Callable[[int], bool], low: int, high: int) -> int | None:
    """The least number from `low` to `high` that works, to within 4%, by doubling and bisection."""
    failed, trying = low - 1, low
    while trying <= high and not works(trying):
        failed, trying = trying, high + 1 if trying == high else min(high, 2 * trying)
    if trying > high:
        return None
    while trying - failed > max(1, trying // 25):
        middle = (failed + trying) // 2
        failed, trying = (failed, middle) if works(middle) else (middle, trying)
    return trying


def _host_memory(cluster: Cluster, workload: Workload, fits: _Fits) -> Iterator[str]:
    least = min(host_memory_gib(machine) for machine in cluster.machines if machine.gpus)

    def works(gib: int) -> bool:
        nodes = [
            n.model_copy(update={"host_memory_gib": max(gib, n.host_memory_gib or 0)}) for n in cluster.nodes
        ]
        return fits(cluster.model_copy(update={"nodes": tuple(nodes)}), workload)

    if works(_MOST_HOST_GIB) and (gib := _least(works, math.floor(least) + 1, _MOST_HOST_GIB)):
        yield f"host_memory_gib: {gib} on each node, to offload to"


def _workload_changes(cluster: Cluster, workload: Workload, fits: _Fits) -> Iterator[str]:
    def works(**changes: Any) -> bool:
        return fits(cluster, workload.model_copy(update=changes))

    def shortened(by: int) -> Lengths:
        longest = workload.response.max - by
        return Lengths(mean=min(workload.response.mean, longest), max=longest)

    if workload.precision == "fp32" and works(precision="fp16"):
        yield "precision: fp16"
    if "actor_logprob" in workload.models and works(old_logprobs="rollout"):
        yield "old_logprobs: rollout"
    most = math.floor(workload.response.max * (1 - _SHORTEST))
    if most and works(response_tokens=shortened(most)):
        by = _least(lambda by: works(response_tokens=shortened(by)), max(1, most // 64), most)
        yield f"response_tokens of at most {workload.response.max - (by or most)}"
    if "reference" in workload.models and works(reference="none"):
        yield "reference: none"
    if workload.algorithm == "ppo" and works(algorithm="grpo", critic=None):
        yield "algorithm: grpo, which has no critic"


def _more_nodes(evaluator: Evaluator, fits: _Fits) -> Iterator[str]:
    topology, cluster = evaluator.topology, evaluator.topology.cluster
    roomiest = max(topology.machines, key=lambda machine: sum(gpu.memory_gib for gpu in machine.gpus))
    specs = [node for node in cluster.nodes for _ in range(node.count or 1)]
    like = specs[cluster.machines.index(roomiest)]

    def works(count: int) -> bool:
        added = like.model_copy(update={"name": f"{like.name}:added", "count": count})
        return fits(cluster.model_copy(update={"nodes": (*cluster.nodes, added)}), evaluator.workload)

    # Past a few times the GPUs that would hold every model, more of them do not help.
    state = sum(16 * model.parameters for model in evaluator.workload.models.values()) / GIB
    enough = 4 + math.ceil(4 * state / sum(gpu.memory_gib for gpu in roomiest.gpus))
    if count := _least(works, 1, min(enough, (MAX_GPUS - len(topology.names)) // len(roomiest.gpus))):
        yield f"{count} more node{'s' * (count > 1)} like {roomiest.name}"
