"""What limits a step: the time on its critical path, by cause."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import NamedTuple

from hetrl.cost.device import Device
from hetrl.cost.evaluator import EvaluatedPlan, Evaluator
from hetrl.cost.hardware import Channel, Hardware, stage_hardware
from hetrl.cost.layout import Layout
from hetrl.cost.residency import offload_seconds
from hetrl.cost.rollout import RolloutCost
from hetrl.cost.task_cost import TaskCost
from hetrl.cost.topology import Floats
from hetrl.cost.traffic import link_loads
from hetrl.cost.waiting import Waits
from hetrl.spec.plan import Limit
from hetrl.spec.workload import Lengths, Task

WEIGHTS, BATCHES = "the sync of new weights", "handing on the batch"
INSIDE_NODES = "the links between a node's GPUs"
_FREE = Channel(math.inf, 0.0)


class Part(NamedTuple):
    limit: Limit
    phase: str  # a task, or a transfer
    seconds: float
    link: str = ""  # that it waits for, if the limit is the network


def critical_parts(evaluator: Evaluator, step: EvaluatedPlan) -> list[Part]:
    """They add up to the step."""
    loads, topology = link_loads(step), evaluator.topology

    def link(cause: str) -> str:
        return topology.link_name(int(loads[cause].argmax())) if cause in loads else INSIDE_NODES

    if step.in_transit >= step.seconds:
        return [Part("network", WEIGHTS, step.seconds, link("weights"))]
    path = list(_critical_path(evaluator, step))
    parts = [part for task in path for part in task_parts(step, task)]
    syncing = sum(span.seconds for span in step.weight_syncs.values())
    between = step.scheduled_seconds - syncing - sum(step.spans[task].seconds for task in path)
    parts += [
        Part("network", WEIGHTS, syncing, link("weights")),
        Part("network", BATCHES, between, link("batches")),
    ]
    parts.append(Part("compute", "the driver's work", evaluator.other_seconds))
    return [part for part in parts if part.seconds > 0]


def shares_by_limit(parts: list[Part]) -> dict[Limit, float]:
    """The largest first."""
    seconds = defaultdict[Limit, float](float)
    for part in parts:
        seconds[part.limit] += part.seconds
    whole = sum(seconds.values())
    return {limit: seconds[limit] / whole for limit in sorted(seconds, key=seconds.__getitem__, reverse=True)}


def task_parts(step: EvaluatedPlan, task: Task) -> Iterator[Part]:
    """Its slowest replica is costed again without each cause in turn. The rest is arithmetic or memory."""
    layout, whole = step.layouts[task], step.spans[task].seconds
    share = max(layout.shares, key=lambda own: own.group.busy_seconds(own.largest))
    cost, hardware = share.group.cost, _with(share.group.hardware, channel=_FREE)

    def seconds(cost: TaskCost, hardware: Hardware) -> float:
        return cost.replica_seconds(share.group.config, hardware, share.largest)

    copying = offload_seconds(task, layout) * (task in step.offloaded)
    left = min(whole - copying, seconds(cost, hardware))
    yield Part("network", task, whole - copying - left, _waited_for(layout, whole - copying - left))
    if isinstance(cost, RolloutCost):
        mean = Lengths.model_construct(mean=cost.written.mean, max=math.ceil(cost.written.mean))
        without: dict[Limit, TaskCost] = {"tools": replace(cost, waits=Waits())}
        without["longest_response"] = cost = replace(cost, waits=Waits(), own_tokens=mean)
        for limit, own in without.items():
            saved = max(0.0, left - seconds(own, hardware))
            yield Part(limit, task, saved)
            left -= saved
    now = seconds(cost, hardware)
    computing, reading = (
        max(0.0, now - seconds(cost, _with(hardware, faster))) for faster in (_computes, _reads)
    )
    computed = left * computing / (computing + reading) if reading else left
    yield Part("compute", task, computed)
    yield Part("memory_bandwidth", task, left - computed + copying)


def _critical_path(evaluator: Evaluator, step: EvaluatedPlan) -> Iterator[Task]:
    """From the task that ends last, back through whichever each waited for longest."""
    waits = evaluator.predecessors(step.order, {task: layout.mask for task, layout in step.layouts.items()})
    earlier = list(step.spans)
    while earlier:
        yield (task := max(earlier, key=lambda own: step.spans[own].end))
        earlier = waits[task]


def _waited_for(layout: Layout, seconds: float) -> str:
    """Its busiest link, if that explains the wait. Else it is latency between regions, or inside nodes."""
    topology, loads = layout.topology, layout.link_loads
    if loads is None:
        return INSIDE_NODES
    between: Floats = loads[2 * len(topology.machines) :]
    if loads.max() < 0.3 * seconds:
        is_far = layout.crosses_regions and between.any()
        return (
            topology.link_name(len(loads) - len(between) + int(between.argmax())) if is_far else INSIDE_NODES
        )
    return topology.link_name(int(loads.argmax()))


def _with(
    hardware: Hardware, change: Callable[[Device], Device] = lambda own: own, channel: Channel | None = None
) -> Hardware:
    return tuple(
        stage_hardware(
            tuple(map(change, own.devices)), channel or own.tensor, channel or own.hop, channel or own.shard
        )
        for own in hardware
    )


def _computes(device: Device) -> Device:
    return device._replace(flops=2 * device.flops, fp8_flops=2 * device.fp8_flops)


def _reads(device: Device) -> Device:
    return device._replace(memory_rate=2 * device.memory_rate, cache_rate=2 * device.cache_rate)
