"""A pool's placement groups on their planned nodes, and the bundle that each rank is to take.

Ray cannot be asked for a GPU by its index. It gives a node's lowest free ones, to the bundles in any order.
So each bundle is asked which GPU it holds, and a node's are given to its ranks in the planned order.
There is no verl in this, so that the processes that answer need not import it.
"""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import ray
from ray.exceptions import GetTimeoutError, RayError
from ray.util.placement_group import PlacementGroup, placement_group, remove_placement_group
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

from hetrl.errors import RunError
from hetrl.nodes.matching import LiveNode
from hetrl.verl.placement import Group

GRANT_SECONDS, _ANSWER_SECONDS = 60, 300


class GpuLocation(NamedTuple):
    node_id: str
    gpu: str  # as CUDA_VISIBLE_DEVICES names it; empty in a process that has none


class RankBundle(NamedTuple):
    node: str  # as the placement names it
    held: PlacementGroup
    bundle: int
    location: GpuLocation


Reservation = dict[PlacementGroup, list[RankBundle]]
"""Each placement group's bundles, in rank order. A rank may use a bundle of another group on its node."""


def current_gpu() -> GpuLocation:
    return GpuLocation(ray.get_runtime_context().get_node_id(), ",".join(map(str, ray.get_gpu_ids())))


def reserve(groups: Sequence[Group], nodes: Mapping[str, LiveNode], cpus_each: int) -> Reservation:
    held = {_request(nodes[group.node], len(group.gpus), cpus_each): group for group in groups}
    try:
        _await_grants(held, cpus_each)
        return _in_planned_order(held, list(_locate_bundles(held, nodes)))
    except BaseException:
        for one in held:
            remove_placement_group(one)
        raise


def _request(node: LiveNode, gpus: int, cpus_each: int) -> PlacementGroup:
    bundles: list[dict[str, float]] = [{"GPU": 1, "CPU": cpus_each}] * gpus
    pins = [{"ray.io/node-id": node.id}] * gpus
    held: PlacementGroup = placement_group(bundles, "STRICT_PACK", bundle_label_selector=pins)
    return held


def _await_grants(held: Mapping[PlacementGroup, Group], cpus_each: int) -> None:
    for one, (node, gpus) in held.items():
        if not one.wait(GRANT_SECONDS):
            asked = f"{len(gpus)} of its GPUs and {len(gpus) * cpus_each} of its CPUs"
            problem = f"Ray did not grant {asked} in {GRANT_SECONDS} s"
            raise RunError(f"{node}: {problem}; another job may have taken them, or a part of one")


def _locate_bundles(
    held: Mapping[PlacementGroup, Group], nodes: Mapping[str, LiveNode]
) -> Iterator[RankBundle]:
    # Unless it is told otherwise, Ray starts a process for each task that has a GPU.
    ask: Any = ray.remote(num_cpus=0, num_gpus=1, max_calls=0, max_retries=0)(current_gpu)
    answers = {
        (one, bundle): ask.options(scheduling_strategy=PlacementGroupSchedulingStrategy(one, bundle)).remote()
        for one in held
        for bundle in range(one.bundle_count)
    }
    for (one, bundle), answer in answers.items():
        name = held[one].node
        try:
            location: GpuLocation = ray.get(answer, timeout=_ANSWER_SECONDS)
        except RayError as error:
            reason = "no answer" if isinstance(error, GetTimeoutError) else str(error).strip().split("\n")[-1]
            remedy = "is HetRL installed in verl's environment on every node?"
            raise RunError(f"{name}: a task could not run there ({reason}); {remedy}") from None
        if location.node_id != nodes[name].id:
            raise RunError(f"{name}: its GPUs were reserved on another Ray node, {location.node_id}")
        yield RankBundle(name, one, bundle, location)


def _in_planned_order(
    held: Mapping[PlacementGroup, Group], rank_bundles: Sequence[RankBundle]
) -> Reservation:
    on_node = defaultdict(list)
    for rank_bundle in sorted(
        rank_bundles,
        key=lambda rank_bundle: (len(rank_bundle.location.gpu), rank_bundle.location.gpu),
        reverse=True,
    ):
        on_node[rank_bundle.node].append(rank_bundle)
    planned = sorted((node, index) for node, gpus in held.values() for index in gpus)
    assigned = {(node, index): on_node[node].pop() for node, index in planned}
    return {one: [assigned[node, index] for index in gpus] for one, (node, gpus) in held.items()}
