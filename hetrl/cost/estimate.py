"""A costed step as the `estimate` of a plan file."""

from collections import Counter, defaultdict
from collections.abc import Iterator

import numpy as np

from hetrl.cost.assumptions import assumptions
from hetrl.cost.constants import GIB
from hetrl.cost.error import likely_error
from hetrl.cost.evaluator import EvaluatedPlan, Evaluator
from hetrl.cost.idle import idle_nodes
from hetrl.cost.limits import INSIDE_NODES, Part, critical_parts, shares_by_limit, task_parts
from hetrl.cost.peak_memory import highest_peak
from hetrl.cost.price import price_per_step, used_nodes
from hetrl.cost.routes import payload_rate
from hetrl.cost.topology import Topology
from hetrl.cost.traffic import region_link_seconds
from hetrl.spec.plan import IN_TRANSIT, OTHER, Estimate, LinkUse, TaskEstimate, Transfer
from hetrl.spec.workload import Task

_NOTABLE = 0.05  # of the step
_NO_OVERLAP = 0.01  # of the most that rollout and the other tasks could overlap
_CAUSES = {
    "compute": "Arithmetic",
    "memory_bandwidth": "Memory bandwidth",
    "longest_response": "The longest response, which more GPUs would not shorten,",
    "tools": "Waiting for tools or rewards",
}


def estimate(evaluator: Evaluator, step: EvaluatedPlan, objective: str | None = None) -> Estimate:
    """`objective` is that of the search which chose the plan's nodes, if one did."""
    topology, cost = evaluator.topology, evaluator.costs["rollout"]
    gpus, hosts, *_ = step.peaks
    used = np.flatnonzero(gpus).tolist()
    nodes = sorted(set(topology.node_of[used].tolist()))
    error, parts = likely_error(evaluator, step), critical_parts(evaluator, step)
    limits = shares_by_limit(parts)
    limit = next(iter(limits))
    return Estimate(
        step_seconds=step.seconds,
        likely_error=round(error.total, 3),
        tokens_per_second=cost.sequences * cost.tokens / step.seconds,
        price_per_step=price_per_step(step),
        fits=step.fits,
        tasks={task: _task(step, task) for task in step.spans},
        transfers=tuple(_transfers(evaluator, step)),
        peak_memory_gib={topology.names[gpu]: _rounded(gpus[gpu] / GIB) for gpu in used},
        host_memory_gib={topology.machines[node].name: _rounded(hosts[node] / GIB) for node in nodes},
        links=tuple(_links(topology, step)),
        limited_by=limit,
        limits={name: _rounded(share) for name, share in limits.items()},
        idle=idle_nodes(evaluator, step, limit, objective),
        bottleneck=" ".join(
            [
                _bottleneck([part for part in parts if part.limit == limit], step.seconds),
                *_no_overlap(evaluator, step),
            ]
        ),
        warnings=tuple(_warnings(evaluator, step)),
        assumptions=(str(error), *_about_deltas(evaluator, step), *assumptions(evaluator)),
    )


def _task(step: EvaluatedPlan, task: Task) -> TaskEstimate:
    span, waiting = step.spans[task], next(task_parts(step, task))
    seconds = _rounded(waiting.seconds) if waiting.link != INSIDE_NODES else None
    return TaskEstimate(start_seconds=span.start, seconds=span.seconds, network_seconds=seconds)


def _links(topology: Topology, step: EvaluatedPlan) -> Iterator[LinkUse]:
    """Where each node has a link to itself, the nodes at its smaller end share the traffic."""
    gigabytes = (region_link_seconds(step) * topology.link_gigabytes).reshape(-1, 2)
    nodes = Counter(machine.region for machine in used_nodes(step))
    for link, ways in zip(topology.cluster.links, gigabytes, strict=True):
        lanes = max(1, min(map(nodes.__getitem__, link.between))) if link.per_node else 1
        yield LinkUse(
            between=link.between,
            gb_per_step=_rounded(ways.sum()),
            busy_share=_rounded(1e9 * ways.max() / (lanes * payload_rate(link.nominal_gbps)) / step.seconds),
            price_per_step=None if link.price_per_gb is None else link.price_per_gb * float(ways.sum()),
        )


def _transfers(evaluator: Evaluator, step: EvaluatedPlan) -> Iterator[Transfer]:
    for trainer, span in step.weight_syncs.items():
        if span.seconds:
            yield Transfer(name=f"{_role(trainer)} weights", start_seconds=span.start, seconds=span.seconds)
    if step.in_transit:
        yield Transfer(name=IN_TRANSIT, start_seconds=0, seconds=step.in_transit)
    if other := evaluator.other_seconds:
        yield Transfer(name=OTHER, start_seconds=step.scheduled_seconds, seconds=other)


def _about_deltas(evaluator: Evaluator, step: EvaluatedPlan) -> Iterator[str]:
    if (changed := step.transport.changed) is not None:
        offload = {task: task in step.offloaded for task in step.layouts}
        full = evaluator.evaluate(step.layouts, step.order, offload, "full").seconds / step.seconds
        yield (
            f"Rollout gets deltas, of the {100 * changed:.2g}% of weights that change in a step. "
            f"With full weights the step would be {full:.2f} times as long."
        )


def _rounded(figure: float) -> float:
    return float(f"{figure:.6g}")


def _role(trainer: Task) -> str:
    return trainer.removesuffix("_train")


def _warnings(evaluator: Evaluator, step: EvaluatedPlan) -> Iterator[str]:
    if step.weight_sync == "delta" and (warning := step.layouts["rollout"].cost.software.delta_warning):
        yield warning
    if step.fits == "no":
        yield f"This plan does not fit: {highest_peak(evaluator.topology, step)}."
    elif step.fits == "marginal":
        yield f"This plan may run out of memory: {highest_peak(evaluator.topology, step)}."


def _bottleneck(parts: list[Part], step_seconds: float) -> str:
    """Of the parts that have the step's main limit. For the network, of those that wait for one link."""
    by_link = defaultdict[str, list[Part]](list)
    for part in sorted(parts, key=lambda own: -own.seconds):
        by_link[part.link].append(part)
    first, *others = max(by_link.values(), key=lambda own: sum(part.seconds for part in own))
    share = sum(part.seconds for part in (first, *others)) / step_seconds
    cause = f"Waiting for {first.link}" if first.link else _CAUSES[first.limit]
    named = [first, *(part for part in others if part.seconds >= _NOTABLE * step_seconds)]
    phases = ", ".join(f"{part.seconds / step_seconds:.0%} in {part.phase}" for part in named)
    return f"{cause} takes {share:.0%} of the step{f': {phases}' if others else f', in {first.phase}'}."


def _no_overlap(evaluator: Evaluator, step: EvaluatedPlan) -> Iterator[str]:
    rollout = step.spans["rollout"]
    others = [span for task, span in step.spans.items() if task != "rollout"]
    shorter = min(rollout.seconds, sum(own.seconds for own in others))
    beside = sum(max(0.0, min(own.end, rollout.end) - max(own.start, rollout.start)) for own in others)
    if step.asynchronous and beside < _NO_OVERLAP * shorter:
        gain = (
            "nothing"
            if evaluator.workload.staleness <= 1
            else "only that no step waits for its longest response"
        )
        yield f"Rollout takes turns with the other tasks, so async mode's staleness buys {gain}."
