"""Recovery from lost nodes: detects them, and replans for those that remain."""

import time
from collections import Counter
from collections.abc import Collection, Sequence
from contextlib import suppress
from itertools import count, takewhile
from typing import Any

import ray
from ray.exceptions import RayError
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from hetrl import planner
from hetrl.backends.torch.engine.training_job import node_of, planned_gpus, planned_nodes, spot_nodes
from hetrl.errors import InputError, NoFitError, RunError
from hetrl.nodes.listing import POLL_SECONDS, live_nodes
from hetrl.nodes.matching import LiveNode, find_node
from hetrl.spec.cluster import Cluster
from hetrl.spec.plan import Plan

# Ray's own health checks take up to about a minute.
_HEALTH_CHECK_SECONDS = 120


def await_health_checks(plan: Plan) -> None:
    """Wait until each node runs a task or Ray marks it dead, which is long after its workers die."""
    deadline = time.monotonic() + _HEALTH_CHECK_SECONDS
    probe: Any = ray.remote(num_cpus=0, max_retries=0)(lambda: None)
    for name in planned_nodes(plan):
        while (node := _living(name, live_nodes())) and time.monotonic() < deadline:
            with suppress(RayError):
                there = NodeAffinitySchedulingStrategy(node.id, soft=False)
                ray.get(probe.options(scheduling_strategy=there).remote(), timeout=10 * POLL_SECONDS)
                break
            time.sleep(POLL_SECONDS)


def lost_nodes(plan: Plan, seconds: float = 0, with_spot: bool = False) -> dict[str, str]:
    """The plan's nodes that do not appear within `seconds`, each with the reason."""
    deadline, optional = time.monotonic() + seconds, () if with_spot else spot_nodes(plan)
    while True:
        nodes, missing_nodes = live_nodes(), {}
        for name in (name for name in planned_nodes(plan) if name not in optional):
            try:
                find_node(name, nodes)
            except RunError as error:
                missing_nodes[name] = str(error)
        if not missing_nodes or time.monotonic() >= deadline:
            return missing_nodes
        time.sleep(POLL_SECONDS)


def released(plan: Plan, nodes: Sequence[LiveNode]) -> list[LiveNode]:
    """The nodes as they will be once the run of this plan has given back what it holds."""
    held = Counter(node.id for gpu in planned_gpus(plan) if (node := _living(node_of(gpu), nodes)))
    return [
        own._replace(
            free_gpus=min(own.gpus, own.free_gpus + held[own.id]), free_cpus=own.free_cpus + held[own.id]
        )
        for own in nodes
    ]


def returned_nodes(plan: Plan, given: Cluster, nodes: Sequence[LiveNode]) -> set[str]:
    """The spot nodes of the run's `given` cluster that this plan had to do without, and that are back."""
    dropped = {own.name for own in plan.cluster.machines if not own.gpus}
    spot = (own for own in given.machines if own.spot and own.gpus and own.name in dropped)
    return {
        own.name for own in spot if (node := _living(own.name, nodes)) and node.free_gpus >= len(own.gpus)
    }


def replanned(plan: Plan, given: Cluster, nodes: Sequence[LiveNode], gone: Collection[str] = ()) -> Plan:
    """Plan for the `given` nodes that live, idle ones included, and `plan`'s spot ones unless `gone`."""
    held, awaited, entries = set(planned_gpus(plan)), set(spot_nodes(plan)).difference(gone), []
    for entry in given.nodes:
        for name in entry.names:
            node, usable = _living(name, nodes), 0
            if name in awaited or (node and min(node.free_gpus, node.free_cpus) >= entry.gpus):
                usable = entry.gpus
            elif node:  # a spec has no way to leave out any GPUs but the last
                usable = len(list(takewhile(held.__contains__, (f"{name}:{index}" for index in count()))))
            gpu = entry.gpu[:usable] if isinstance(entry.gpu, tuple) else entry.gpu
            # One with no GPUs stays, so that its region still carries traffic.
            changes = {"name": name, "count": None, "gpus": usable, "gpu": gpu if usable else None}
            entries.append(entry.model_dump(mode="json") | changes)
    if not any(entry["gpus"] for entry in entries):
        raise RunError("no GPU is left")
    cluster = plan.cluster.model_dump(mode="json") | {"nodes": entries}
    try:
        return planner.plan(cluster, plan.workload, from_plan=plan)
    except (NoFitError, InputError) as error:
        raise RunError(f"nothing fits on the nodes that are left: {error}") from None


def _living(name: str, nodes: Sequence[LiveNode]) -> LiveNode | None:
    try:
        return find_node(name, nodes)
    except RunError:
        return None
