"""Why nothing fits, and the smallest change that would. Each change is tried before it is named."""

import math
import sys
from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import Any

from hetrl.backends.registry import backend_of, evaluator_for
from hetrl.cost.constants import GIB, SAFE_MEMORY_SHARE
from hetrl.cost.constraints import constraints_of
from hetrl.cost.evaluator import EvaluatedPlan, Evaluator
from hetrl.cost.floor import cannot_fit, floor_seconds
from hetrl.cost.peak_memory import highest_peak
from hetrl.cost.topology import host_memory_gib
from hetrl.errors import InputError, NoFitError
from hetrl.solver.budget import Budget, BudgetExhaustedError
from hetrl.solver.problem import Options, SearchResult
from hetrl.solver.restrictions import BASELINES
from hetrl.spec.cluster import Cluster
from hetrl.spec.limits import MAX_GPUS
from hetrl.spec.workload import Constraints, Lengths, Workload

_Fits = Callable[[Cluster, Workload], bool]

# Shorter responses than this share of the longest make another job, not a small change to this one.
_SHORTEST = 1 / 8
_MOST_HOST_GIB = 4096
_HOST_CHANGE = "host_memory_gib: {} on each node, to offload to"
_LEAST_SECONDS = 0.3  # for trying changes, even past a time limit


def no_plan(evaluator: Evaluator, result: SearchResult, options: Options, budget: Budget) -> BaseException:
    """For a solver that has no plan that fits, or none within the limit on its step."""
    if budget.interrupted:
        return KeyboardInterrupt()
    if result.best and result.best.step.violation <= 1:
        return too_slow(result, result.best.step, options)
    if not result.best:
        advice = " Try hybrid." * (options.solver in BASELINES)
        return NoFitError(
            f"The {options.solver} solver has no plan: {result.why_none}.{_rules(evaluator)}{advice}"
        )
    is_certain = cannot_fit(evaluator)
    proof = (
        result.bound if result.bound and result.bound.value == math.inf and result.bound.violation else None
    )
    if is_certain or proof:
        verdict = "No plan fits, and that is proven" + (
            f" for {proof.holds_for.partition(' whose')[0]}" if proof and not is_certain else ""
        )
    elif options.solver == "ilp":
        verdict = "No plan that fits was found in time, but it is not proven that there is none"
    else:
        verdict = f"No {'' if options.solver == 'hybrid' else f'{options.solver} '}plan that fits was found"
    advice = f" {_advice(evaluator, result.best.step, options, budget)}" if options.advises else ""
    error = NoFitError(f"{verdict}.{_rules(evaluator)}{advice}")
    error.proven = is_certain or bool(proof)
    return error


def too_slow(result: SearchResult, quickest: EvaluatedPlan, options: Options) -> NoFitError:
    limit, bound = options.goal.limit, result.bound
    within, verdict = f"a step within {limit:g} s", ""
    if floor_seconds(result.evaluator) > limit:
        verdict = f"No plan has {within}, and that is proven"
    elif bound and bound.value > (limit if options.goal.objective == "time" else sys.float_info.max):
        verdict = f"No plan has {within}, and that is proven for {bound.holds_for.partition(', within')[0]}"
    error = NoFitError(
        f"{verdict or f'No plan was found with {within}'}. The quickest that was found is predicted to take "
        f"{quickest.seconds:.6g} s. Raise the limit, or add nodes.{_rules(result.evaluator)}"
    )
    error.proven = bool(verdict)
    return error


def _rules(evaluator: Evaluator) -> str:
    rules = ", ".join(f"`{name}`" for name, _ in _without_each_constraint(evaluator.workload))
    return f" It must keep to {rules}." if rules else ""


def _advice(evaluator: Evaluator, closest: EvaluatedPlan, options: Options, outer: Budget) -> str:
    topology, cluster, workload = evaluator.topology, evaluator.topology.cluster, evaluator.workload
    budget, changes = Budget(max(outer.seconds_left, _LEAST_SECONDS)), list[str]()
    peak, fitting = highest_peak(topology, closest), list[EvaluatedPlan]()

    def fits(cluster: Cluster, workload: Workload) -> bool:
        """Whether a simple plan does."""
        budget.check()
        with suppress(InputError):
            changed, simple = evaluator_for(cluster, workload), Options(effort=0, baselines=False)
            best = None if cannot_fit(changed) else backend_of(workload).search(changed, simple, budget).best
            if budget.interrupted:
                raise KeyboardInterrupt
            if best and not best.step.violation:
                fitting.append(best.step)
                return True
        return False

    held, size = closest.peaks, None
    if held.gpu_utilization <= evaluator.memory_limit and options.solver not in BASELINES:
        needs = held.hosts / SAFE_MEMORY_SHARE  # with which the closest plan itself fits
        size = math.ceil(needs[needs > topology.host_memory].max() / GIB)
        changes, peak = [_HOST_CHANGE.format(size)], peak._replace(needed=size * GIB)
    with suppress(BudgetExhaustedError):
        if not size and (options.solver in BASELINES or outer.cut_short) and fits(cluster, workload):
            changes.append("the hybrid solver, with no limit")
        else:
            freer = _without_each_constraint(workload)
            changes += (f"no `{name}`" for name, changed in freer if fits(cluster, changed))
            if not size and (size := _host_memory(cluster, workload, fits)):
                changes.append(_HOST_CHANGE.format(size))
                if peak.place.startswith(
                    "the host"
                ):  # the plan that was tried is closer, and has that figure
                    peak = highest_peak(topology, fitting[-1])._replace(needed=size * GIB)
            changes += _workload_changes(cluster, workload, fits)
            changes += _more_nodes(evaluator, fits)
    message = f"In the closest, {peak}."
    if not changes and budget.cut_short:
        return f"{message}\nWith a longer time limit, HetRL looks for the smallest change that would fit."
    if not changes:
        return f"{message}\nNo small change fits: use a smaller model, shorter sequences or larger GPUs."
    tried_with = ", with the hybrid solver" * (options.solver in BASELINES and "hybrid" not in changes[0])
    others = f"\nOr: {'; or '.join(changes[1:])}." if changes[1:] else ""
    return f"{message}\nThe smallest change that would fit{tried_with}: {changes[0]}.{others}"


def _without_each_constraint(workload: Workload) -> Iterator[tuple[str, Workload]]:
    rules, default = constraints_of(workload), Constraints()
    changes: dict[str, dict[str, Any]] = {
        f"tasks.{task}": {"tasks": {other: rule for other, rule in rules.tasks.items() if other != task}}
        for task in rules.tasks
    }
    changes |= {
        key: {key: value} for key, value in default if key != "tasks" and getattr(rules, key) != value
    }
    for name, change in changes.items():
        yield (
            f"constraints.{name}",
            workload.model_copy(update={"constraints": rules.model_copy(update=change)}),
        )


def _least(works: Callable[[int], bool], low: int, high: int) -> int | None:
    """The least number from `low` to `high` that works, to within 4%, by doubling and bisection."""
    failed, trying = low - 1, low
    while trying <= high and not works(trying):
        failed, trying = trying, high + 1 if trying == high else min(high, 2 * trying)
    if trying > high:
        return None
    with suppress(BudgetExhaustedError):  # at a time limit, the least so far
        while trying - failed > max(1, trying // 25):
            middle = (failed + trying) // 2
            failed, trying = (failed, middle) if works(middle) else (middle, trying)
    return trying


def _host_memory(cluster: Cluster, workload: Workload, fits: _Fits) -> int | None:
    least = min(host_memory_gib(machine) for machine in cluster.machines if machine.gpus)

    def works(size: int) -> bool:
        nodes = [
            n.model_copy(update={"host_memory_gib": max(size, n.host_memory_gib or 0)}) for n in cluster.nodes
        ]
        return fits(cluster.model_copy(update={"nodes": tuple(nodes)}), workload)

    return _least(works, math.floor(least) + 1, _MOST_HOST_GIB) if works(_MOST_HOST_GIB) else None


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
