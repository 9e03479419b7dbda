"""The floor under the step of every plan, and under its memory.

It relaxes the problem to a linear programme: any part of a task's layers or head may run on any GPU at its
ideal speed, with no memory limit, bubble or link. Any prices on the types of GPU give a bound, by duality:
the cheapest way to buy all the work, over what the cluster costs a second. So the bound holds however
well the prices are chosen.
"""

import math
from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from itertools import product

import numpy as np

from hetrl.cost.constants import MOST_NODE_HOPS, NODE_LATENCY_SECONDS
from hetrl.cost.evaluator import Evaluator
from hetrl.cost.hardware import Channel, stage_hardware
from hetrl.cost.parallel import ParallelConfig
from hetrl.cost.residency import TRAINER_OF
from hetrl.cost.rollout import RolloutCost
from hetrl.cost.task_cost import TaskCost
from hetrl.cost.topology import Floats, GpuClass

_PRICE_ROUNDS = 200


def floor_seconds(evaluator: Evaluator) -> float:
    """Of plans whose replicas' sequences have the batch's mean length, as in every solver's."""
    topology, (rollout, *others) = evaluator.topology, evaluator.costs.values()
    like = {gpu_class.device: gpu_class for gpu_class in topology.classes}
    counts = Counter(like[topology.classes[gpu_class].device] for gpu_class in topology.class_of.tolist())
    assert isinstance(rollout, RolloutCost)
    tail = _longest_response_seconds(rollout, counts)
    if evaluator.workload.mode == "async":
        seconds = max(tail, _shared_seconds([rollout, *others], counts))
    else:  # every other task waits for rollout
        seconds = max(tail, _shared_seconds([rollout], counts)) + _shared_seconds(others, counts)
    return seconds + evaluator.other_seconds


def floor_price(evaluator: Evaluator) -> float:
    """Each part of the work on the GPU that does it for least. A node's GPUs share its price by speed."""
    topology, costs = evaluator.topology, list(evaluator.costs.values())
    seconds = _part_seconds(costs, topology.classes)
    prices = np.array([machine.price_per_hour or 0.0 for machine in topology.machines]) / 3600
    speeds = 1 / seconds.sum(axis=0)[topology.class_of]
    shares = (prices / np.bincount(topology.node_of, speeds))[topology.node_of] * speeds
    least = np.full(len(topology.classes), math.inf)
    np.minimum.at(least, topology.class_of, shares)
    return max(float((seconds * least).min(axis=1).sum()), float(prices.min()) * floor_seconds(evaluator))


def cannot_fit(evaluator: Evaluator) -> bool:
    """Whether it is certain: the models' state is over all memory, or one layer is too much for a GPU."""
    topology, costs = evaluator.topology, evaluator.costs.values()
    borrowers = [
        *TRAINER_OF,
        *["reference"] * bool(evaluator.workload.lora),
    ] * evaluator.software.shares_weights
    owners = (cost for task, cost in evaluator.costs.items() if task not in borrowers)
    state = sum(sum(cost.model.layer_parameters) * cost.state_bytes for cost in owners)
    usable = float((topology.memory - topology.reserve).max())
    return bool(state > topology.memory.sum() + topology.host_memory.sum()) or any(
        _least_working_bytes(cost, len(topology.names)) > usable for cost in costs
    )


def _least_working_bytes(cost: TaskCost, gpus: int) -> float:
    """Of a last stage with one layer, for one sequence."""
    stages = (
        cost.stage_memory(ParallelConfig((size,), (1,), recompute=True, sequence_parallel=split))[0]
        for size in cost.tp_sizes(gpus)
        for split in range(1, size + 1)
        if size % split == 0
    )
    return min(stage.activations + stage.logits + stage.kv_cache for stage in stages)


def _part_seconds(costs: Sequence[TaskCost], classes: Collection[GpuClass]) -> Floats:
    """What the layers and the head of each task (rows) would take on one GPU of each class."""
    parts = []
    for cost in costs:
        layer, head = np.array([cost.ideal_seconds(gpu_class) for gpu_class in classes]).T
        parts += [cost.sequences * cost.model.layers * layer, cost.sequences * head]
    return np.array(parts)


def _shared_seconds(costs: Sequence[TaskCost], counts: Mapping[GpuClass, int]) -> float:
    seconds = _part_seconds(costs, counts) / list(counts.values())
    prices, best = 1 / seconds.sum(axis=0), 0.0
    for done in range(_PRICE_ROUNDS):
        prices /= prices.sum()
        cheapest = (seconds * prices).argmin(axis=1)
        busy = np.bincount(cheapest, seconds[np.arange(len(seconds)), cheapest], len(counts))
        best = max(best, bound := float(busy @ prices))
        prices *= np.exp(np.minimum(busy / bound - 1, 1) / (2 + done))  # dearer where it is overbooked
    return best


def _longest_response_seconds(cost: RolloutCost, counts: Mapping[GpuClass, int]) -> float:
    """Its tokens come one after another, each through every layer, on the quickest stage that there is."""
    layers, heads = [], []
    for size in cost.tp_sizes(sum(counts.values())):
        ring = Channel(math.inf, min(size, MOST_NODE_HOPS) * NODE_LATENCY_SECONDS)
        for gpu_class, experts in product(counts, {1, cost.model.experts or 1}):
            hardware = (stage_hardware((gpu_class.device,), ring, ring, ring._replace(latency=0.0)),)
            configs = (ParallelConfig((size,), (n,), expert_parallel=experts) for n in (0, 1))
            head, both = (cost.decode_stage_seconds(config, hardware, 1)[0] for config in configs)
            layers.append(both - head)
            heads.append(head)
    token = cost.model.layers * min(layers) + min(heads)
    return (cost.written.max * token + cost.waits.longest) / cost.staleness
