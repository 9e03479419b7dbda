"""A costed step as the `estimate` of a plan file."""

from collections.abc import Iterator

import numpy as np

from hetrl.cost.assumptions import assumptions
from hetrl.cost.constants import GIB
from hetrl.cost.error import likely_error
from hetrl.cost.evaluator import EvaluatedPlan, Evaluator
from hetrl.cost.peak_memory import highest_peak
from hetrl.cost.price import price_per_step
from hetrl.cost.rollout import RolloutCost
from hetrl.cost.routes import payload_rate
from hetrl.cost.topology import Topology
from hetrl.cost.traffic import region_link_seconds
from hetrl.spec.plan import IN_TRANSIT, OTHER, Estimate, TaskEstimate, Transfer
from hetrl.spec.workload import Task

# The network is named as the bottleneck once it takes this share of the longest task.
_NETWORK_BOUND = 0.25
_NOTABLE_LINK = 0.02  # of the step


def estimate(evaluator: Evaluator, step: EvaluatedPlan) -> Estimate:
    topology, cost = evaluator.topology, evaluator.costs["rollout"]
    gpus, hosts, *_ = step.peaks
    used = np.flatnonzero(gpus).tolist()
    nodes = sorted(set(topology.node_of[used].tolist()))
    error = likely_error(evaluator, step)
    return Estimate(
        step_seconds=step.seconds,
        likely_error=round(error.total, 3),
        tokens_per_second=cost.sequences * cost.tokens / step.seconds,
        price_per_step=price_per_step(step),
        fits=step.fits,
        tasks={
            task: TaskEstimate(start_seconds=s.start, seconds=s.seconds) for task, s in step.spans.items()
        },
        transfers=tuple(_transfers(evaluator, step)),
        peak_memory_gib={topology.names[gpu]: _rounded(gpus[gpu]) for gpu in used},
        host_memory_gib={topology.machines[node].name: _rounded(hosts[node]) for node in nodes},
        bottleneck=" ".join([_bottleneck(topology, step), *_busiest_link(topology, step)]),
        warnings=tuple(_warnings(topology, step)),
        assumptions=(str(error), *_about_deltas(evaluator, step), *assumptions(evaluator)),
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


def _rounded(size: float) -> float:
    return float(f"{size / GIB:.6g}")


def _role(trainer: Task) -> str:
    return trainer.removesuffix("_train")


def _warnings(topology: Topology, step: EvaluatedPlan) -> Iterator[str]:
    if step.weight_sync == "delta" and (warning := step.layouts["rollout"].cost.software.delta_warning):
        yield warning
    if step.fits == "no":
        yield f"This plan does not fit: {highest_peak(topology, step)}."
    elif step.fits == "marginal":
        yield f"This plan may run out of memory: {highest_peak(topology, step)}."


def _bottleneck(topology: Topology, step: EvaluatedPlan) -> str:
    task = max(_setting_the_pace(step), key=lambda task: step.spans[task].seconds)
    trainer, move = max(step.weight_syncs.items(), key=lambda item: item[1].seconds)
    if step.in_transit >= step.seconds:
        return "The actor's new weights are on their way for the whole step, and so set its pace."
    if move.seconds > step.spans[task].seconds:
        share = move.seconds / step.seconds
        return f"Moving the {_role(trainer)}'s new weights takes {share:.0%} of the step."
    share = step.spans[task].seconds / step.seconds
    return f"{task} takes {share:.0%} of the step, {_cause(topology, step, task)}."


def _setting_the_pace(step: EvaluatedPlan) -> list[Task]:
    """An async rollout on GPUs of its own does not, unless it ends last."""
    others: list[Task] = [task for task in step.spans if task != "rollout"]
    rollout = step.layouts["rollout"]
    is_apart = step.asynchronous and not any(step.layouts[task].mask & rollout.mask for task in others)
    if is_apart and step.spans["rollout"].end < max(step.spans[task].end for task in others):
        return others
    return list(step.spans)


def _busiest_link(topology: Topology, step: EvaluatedPlan) -> Iterator[str]:
    """Of those between regions, if it is busy for long enough to notice."""
    seconds = region_link_seconds(step).reshape(-1, 2)
    if seconds.max(initial=0) > _NOTABLE_LINK * step.seconds:
        place = int(seconds.argmax()) // 2
        link, share = topology.cluster.links[place], seconds[place].max() / step.seconds
        gigabytes = seconds[place].sum() * payload_rate(link.nominal_gbps) / 1e9
        size = f"{gigabytes:,.0f}" if gigabytes >= 10 else f"{gigabytes:.2g}"
        yield (
            f"The link between {' and '.join(link.between)} carries {size} GB a step, "
            f"and is busy for {share:.0%} of it."
        )


def _cause(topology: Topology, step: EvaluatedPlan, task: Task) -> str:
    layout, seconds = step.layouts[task], step.spans[task].seconds
    streams, sync = layout.compute_loads, layout.gradient_sync.loads
    if streams is not None and streams.max() >= layout.compute_seconds:
        return f"held up by activations or shards on {topology.link_name(int(streams.argmax()))}"
    if sync is not None and sync.max() > _NETWORK_BOUND * seconds:
        link = topology.link_name(int(sync.argmax()))
        return f"{sync.max() / seconds:.0%} of it syncing gradients over {link}"
    if task in step.offloaded and layout.host_copy_seconds > _NETWORK_BOUND * seconds:
        return "much of it copying its state to and from the host"
    group, _ = max(layout.shares, key=lambda share: share.group.seconds(share.largest))
    if isinstance(cost := layout.cost, RolloutCost):
        if cost.waits.longest / cost.staleness > 0.5 * layout.compute_seconds:
            return "waiting for tools, which more GPUs would not shorten"
        calls = (
            cost.repeats
            * cost.sequences
            / (cost.software.reward_workers or sum(g.count for g in layout.groups))
        )
        if calls * cost.waits.reward > 0.5 * layout.compute_seconds:
            return "waiting for the reward function"
    if task == "rollout" and group.seconds(1) > 0.6 * layout.compute_seconds:
        return "waiting for the longest response, which more GPUs would not shorten"
    gpus, kinds = layout.mask.bit_count(), layout.gpu_types
    where = f"{gpus:,} {kinds[0] if len(kinds) == 1 else 'mixed'} GPU{'s' * (gpus > 1)}"
    return f"{'decoding' if layout.cost.generates else 'computing'} on {where}"
