"""A quick lower bound on the step of every plan.

It relaxes the problem to a linear programme: any part of a task's layers or head may run on any GPU at its
ideal speed, with no memory limit, bubble or link. Any prices on the types of GPU give a bound, by duality:
the cheapest way to buy all the work, over what the cluster costs a second. So the bound holds however
well the prices are chosen.
"""

import math
from collections import Counter
from collections.abc import Collection, Mapping, Sequence

import numpy as np

from hetrl.cost.constants import NODE_LATENCY_SECONDS
from hetrl.cost.evaluator import Evaluator
from hetrl.cost.memory import stage_memory, state_bytes
from hetrl.cost.rollout import decode_stage_seconds
from hetrl.cost.shape import Channel, Shape, seat
from hetrl.cost.topology import Floats, Site
from hetrl.cost.work import Work
from hetrl.solver.degrees import legal_widths
from hetrl.solver.ideal import ideal

_PRICE_ROUNDS = 200


def quick_bound(evaluator: Evaluator) -> float:
    """It holds wherever each replica's sequences have the batch's mean length, as in every solver's plans."""
    topology, (rollout, *others) = evaluator.topology, evaluator.works.values()
    like = {site.device: site for site in topology.sites}
    counts = Counter(like[topology.sites[site].device] for site in topology.site_of.tolist())
    tail = _longest_response_seconds(rollout, counts)
    if evaluator.workload.mode == "async":
        seconds = max(tail, _shared_seconds([rollout, *others], counts))
    else:  # every other task waits for rollout
        seconds = max(tail, _shared_seconds([rollout], counts)) + _shared_seconds(others, counts)
    return seconds + evaluator.other_seconds


def quick_price_bound(evaluator: Evaluator) -> float:
    """Each part of the work on the GPU that does it for least. A node's GPUs share its price by speed."""
    topology, works = evaluator.topology, list(evaluator.works.values())
    seconds = _part_seconds(works, topology.sites)
    prices = np.array([machine.price_per_hour or 0.0 for machine in topology.machines]) / 3600
    speeds = 1 / seconds.sum(axis=0)[topology.site_of]
    shares = (prices / np.bincount(topology.node_of, speeds))[topology.node_of] * speeds
    least = np.full(len(topology.sites), math.inf)
    np.minimum.at(least, topology.site_of, shares)
    return max(float((seconds * least).min(axis=1).sum()), float(prices.min()) * quick_bound(evaluator))


def cannot_fit(evaluator: Evaluator) -> bool:
    """Whether it is certain: the models' state is over all memory, or one layer is too much for a GPU."""
    topology, works = evaluator.topology, evaluator.works.values()
    state = sum(sum(work.model.layer_parameters) * state_bytes(work) for work in works)
    room = float((topology.memory - topology.reserve).max())
    return bool(state > topology.memory.sum() + topology.host_memory.sum()) or any(
        _least_working_bytes(work, len(topology.names)) > room for work in works
    )


def _least_working_bytes(work: Work, gpus: int) -> float:
    """Of a last stage with one layer, for one sequence."""
    stages = (
        stage_memory(work, Shape((width,), (1,), recompute=True, sequence_parallel=split))[0]
        for width in legal_widths(work, gpus)
        for split in range(1, width + 1)
        if width % split == 0
    )
    return min(stage.activations + stage.logits + stage.kv_cache for stage in stages)


def _part_seconds(works: Sequence[Work], sites: Collection[Site]) -> Floats:
    """What the layers and the head of each task (rows) would take on one GPU of each site."""
    parts = []
    for work in works:
        layer, head = np.array([ideal(work, site, 1) for site in sites]).T
        parts += [work.sequences * work.model.layers * layer, work.sequences * head]
    return np.array(parts)


def _shared_seconds(works: Sequence[Work], counts: Mapping[Site, int]) -> float:
    seconds = _part_seconds(works, counts) / list(counts.values())
    prices, best = 1 / seconds.sum(axis=0), 0.0
    for done in range(_PRICE_ROUNDS):
        prices /= prices.sum()
        cheapest = (seconds * prices).argmin(axis=1)
        busy = np.bincount(cheapest, seconds[np.arange(len(seconds)), cheapest], len(counts))
        best = max(best, bound := float(busy @ prices))
        prices *= np.exp(np.minimum(busy / bound - 1, 1) / (2 + done))  # dearer where it is overbooked
    return best


def _longest_response_seconds(work: Work, counts: Mapping[Site, int]) -> float:
    """Its tokens come one after another, each through every layer, on the quickest stage that there is."""
    layers, heads = [], []
    for width in legal_widths(work, sum(counts.values())):
        ring = Channel(math.inf, width * NODE_LATENCY_SECONDS)
        for site in counts:
            seats = (seat((site.device,), ring, ring, ring),)
            head, both = (decode_stage_seconds(work, Shape((width,), (n,)), seats, 1)[0] for n in (0, 1))
            layers.append(both - head)
            heads.append(head)
    return work.response.max * (work.model.layers * min(layers) + min(heads))
