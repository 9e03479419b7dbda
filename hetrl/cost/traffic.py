"""What a step sends between its tasks, and how long that and the tasks' own traffic keep each link busy.

The time of a transfer is that of its slowest link. Here is each link's part.
"""

from collections.abc import Iterable, Iterator, Sequence

import numpy as np

from hetrl.cost.evaluator import EvaluatedPlan
from hetrl.cost.layer_copies import ROUNDING, by_region, layer_bytes, segments
from hetrl.cost.layout import Layout
from hetrl.cost.schedule import Span, batch_bytes, batch_seconds
from hetrl.cost.topology import Floats, Topology, total
from hetrl.cost.weight_sync import FULL, WEIGHT_USERS, Transport
from hetrl.spec.workload import NEEDS, Task

_Hop = tuple[int, int]
"""From one region to another."""


def deliveries(step: EvaluatedPlan) -> dict[Task, Span]:
    """For each task whose output leaves its node: from its end until the furthest reader has it."""
    spans = {}
    for source, layout in step.layouts.items():
        times = [batch_seconds(layout, reader) for reader in _readers(step, source)]
        if any(times):
            spans[source] = Span(step.spans[source].end, max(times))
    return spans


def link_loads(step: EvaluatedPlan) -> dict[str, Floats]:
    """Seconds on each of the topology's links: by task, then for `batches` and for new `weights`."""
    layouts = step.layouts
    loads: dict[str, Floats | None] = {task: layout.link_loads for task, layout in layouts.items()}
    loads["batches"] = total([_batch_loads(layouts[task], _readers(step, task)) for task in deliveries(step)])
    loads["weights"] = total(
        [
            transport.payload_share(layouts[trainer].cost) * weight_loads(layouts[trainer], users)
            for trainer, move in step.weight_syncs.items()
            for transport, users in _syncs(step, trainer)
            if move.seconds and users
        ]
    )
    return {cause: load for cause, load in loads.items() if load is not None and load.any()}


def region_link_seconds(step: EvaluatedPlan) -> Floats:
    """How long each direction of each link between regions is busy in a step."""
    topology = step.layouts["rollout"].topology
    loads = sum(link_loads(step).values(), np.zeros(topology.link_count))
    return loads[2 * len(topology.machines) :]


def _syncs(step: EvaluatedPlan, trainer: Task) -> list[tuple[Transport, list[Layout]]]:
    users = [step.layouts[user] for user in WEIGHT_USERS[trainer] if user in step.layouts]
    is_apart = trainer == "actor_train" and step.transport != FULL
    return [(step.transport, users[:1]), (FULL, users[1:])] if is_apart else [(FULL, users)]


def _readers(step: EvaluatedPlan, source: Task) -> list[Layout]:
    return [layout for task, layout in step.layouts.items() if source in NEEDS[task]]


def _batch_loads(source: Layout, readers: Sequence[Layout]) -> Floats:
    """Each node sends once what its replicas made, and each node that reads gets all the rest."""
    topology = source.topology
    made, reads = np.zeros((2, len(topology.machines)))
    for share in source.shares:
        np.add.at(made, topology.node_of[share.group.gpus[:, -1]], share.per_replica)
    made *= batch_bytes(source.cost) / made.sum()
    for group in (group for reader in readers for group in reader.groups):
        reads[topology.node_of[group.gpus]] = 1
    regions = {region for reader in readers for region in reader.regions}
    crossings = (
        ([(origin, region) for region in regions], size)
        for origin, size in enumerate(by_region(topology, made).tolist())
    )
    return _loads(topology, made * (reads.sum() > reads), (made.sum() - made) * reads, crossings)


def weight_loads(trainer: Layout, users: Sequence[Layout]) -> Floats:
    """Once into each region and node that lacks a layer. Its holders send it in proportion to their NICs."""
    topology, sizes, key = trainer.topology, layer_bytes(trainer.cost), trainer.gpu_bytes.slice_key
    missing = np.sum([user.gpu_bytes.weights * (user.gpu_bytes.slice_key != key) for user in users], axis=0)
    held = np.minimum(trainer.weight_copies, 1)
    short = np.bincount(topology.node_of, missing, len(held))[:, None] > 0
    wanted = np.minimum(np.sum([user.weight_copies for user in users], axis=0), 1) * short
    lacking, rates = wanted * (1 - held), topology.nic_rate[:, None] * (held > 0)
    sent = rates / rates.sum(axis=0) @ (sizes * lacking.max(axis=0))

    holds, wants = np.minimum(by_region(topology, held), 1), np.minimum(by_region(topology, wanted), 1)
    crossings = (
        (list(_tree(topology, column[: len(holds)], column[len(holds) :])), size)
        for column, size in segments(np.concatenate([holds, wants]), sizes)
    )
    return _loads(topology, sent, lacking @ sizes, crossings)


def _tree(topology: Topology, holds: Sequence[float], wants: Sequence[float]) -> Iterator[_Hop]:
    """The hops of the widest tree from the regions that hold a layer to those that want it."""
    reached = [region for region, part in enumerate(holds) if part >= 1 - ROUNDING]
    waiting = [region for region, part in enumerate(wants) if part and region not in reached]
    if waiting and not reached:  # the layer is sharded across regions, which must all take part
        first, *others = (region for region, part in enumerate(holds) if part)
        reached, waiting = [first], sorted({*waiting, *others} - {first})
    while waiting:
        rates = topology.route_rate[np.ix_(reached, waiting)]
        sender, receiver = divmod(int(rates.argmax()), len(waiting))
        reached.append(waiting.pop(receiver))
        yield reached[sender], reached[-1]


def _loads(
    topology: Topology, sent: Floats, received: Floats, crossings: Iterable[tuple[Sequence[_Hop], float]]
) -> Floats:
    """Of each node's bytes, and of bytes that cross a link once however many of their hops it is on.

    As in `Topology.loads`, a link that each node has to itself slows the NIC behind it.
    """
    shared, inwards = np.zeros(2 * len(topology.cluster.links)), np.zeros(len(topology.regions))
    for hops, size in crossings:
        for link, rate in {link for a, b in hops for link in topology.routes[a][b].links}:
            shared[link] += size / rate
        for a, b in hops:
            inwards[b] += size / topology.routes[a][b].node_rate
    receiving = np.maximum(received / topology.nic_rate, inwards[topology.region_of] * (received > 0))
    return np.concatenate([sent / topology.nic_rate, receiving, shared])
