"""Reserves the planned GPUs, and starts an actor on each.

Ray cannot be asked for a GPU by its index. So each GPU gets its own placement group, whose actor reports
which one it got. More are reserved until all the planned ones have turned up, and the rest are released.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import ray
from ray.exceptions import GetTimeoutError, RayError
from ray.util.placement_group import PlacementGroup, placement_group, remove_placement_group
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy, PlacementGroupSchedulingStrategy

from hetrl.errors import RunError
from hetrl.launcher.claims import Claim
from hetrl.launcher.environment import forwarded_environment
from hetrl.launcher.gpu_actor import THREADS, ActorLocation, GpuActor
from hetrl.nodes.matching import LiveNode

_GRANT_SECONDS, _START_SECONDS = 30, 180


class ReservedGpu(NamedTuple):
    claim: Claim
    actor: Any
    location: ActorLocation


class Companions:
    """Actors that reserve nothing, on nodes whose GPUs are reserved already."""

    def __init__(self) -> None:
        self._actors: set[Any] = set()

    @contextmanager
    def started(self, kind: type, node: LiveNode, threads: int, *arguments: object) -> Iterator[Any]:
        remote: Any = ray.remote(kind)
        there = NodeAffinitySchedulingStrategy(node.id, soft=False)
        actor = remote.options(num_cpus=0, max_concurrency=threads, scheduling_strategy=there).remote(
            *arguments
        )
        self._actors.add(actor)
        try:
            yield actor
        finally:
            self._actors.discard(actor)
            ray.kill(actor)

    def end_all(self) -> None:
        for actor in self._actors.copy():
            ray.kill(actor)


@contextmanager
def reserved(claims: Sequence[Claim]) -> Iterator[dict[str, ReservedGpu]]:
    """Reserve the claimed GPUs, keyed by their names in the plan. Ray frees them if this process dies."""
    groups: list[PlacementGroup] = []
    try:
        yield _reserve_all(claims, groups)
    finally:
        for group in groups:
            remove_placement_group(group)  # which ends its actor


def _reserve_all(claims: Sequence[Claim], groups: list[PlacementGroup]) -> dict[str, ReservedGpu]:
    def reserve(claim: Claim, resource: str, amount: int) -> PlacementGroup:
        pin = {"ray.io/node-id": claim.node.id}
        groups.append(placement_group([{resource: amount}], bundle_label_selector=[pin]))
        return groups[-1]

    _await_grants(
        [(claim, reserve(claim, "CPU", claim.node.cpus_each * len(claim.indexes))) for claim in claims]
    )
    reserved_gpus: dict[str, ReservedGpu] = {}
    unwanted = []

    def missing(claim: Claim) -> list[int]:
        return [index for index in claim.indexes if f"{claim.name}:{index}" not in reserved_gpus]

    while any(map(missing, claims)):
        asked = []
        for claim in filter(missing, claims):
            tried = [
                reserved_gpu.location.gpu_id
                for reserved_gpu in reserved_gpus.values()
                if reserved_gpu.claim is claim
            ]
            if len(missing(claim)) > claim.node.free_gpus - len(tried):
                lacking, free = ", ".join(map(str, missing(claim))), ", ".join(sorted(tried))
                raise RunError(
                    f"{claim.name}: GPU {lacking} is taken or is not Ray's; the free ones include {free}"
                )
            asked += [(claim, reserve(claim, "GPU", 1)) for _ in missing(claim)]
        _await_grants(asked)
        for (claim, group), reserved_gpu in zip(asked, _start(asked), strict=True):
            reserved_gpus[f"{claim.name}:{reserved_gpu.location.gpu_id}"] = reserved_gpu
            if reserved_gpu.location.gpu_id not in map(str, claim.indexes):
                unwanted.append(group)
    for group in unwanted:
        remove_placement_group(group)
    return {
        name: reserved_gpus[name] for c in claims for name in (f"{c.name}:{index}" for index in c.indexes)
    }


def _await_grants(asked: Sequence[tuple[Claim, PlacementGroup]]) -> None:
    for claim, group in asked:
        if not group.wait(_GRANT_SECONDS):
            ((resource, amount),) = group.bundle_specs[0].items()
            problem = f"Ray did not grant {amount:g} {resource} in {_GRANT_SECONDS} s"
            raise RunError(f"{claim.name}: {problem}; another job may have taken it, or a part of it")


def _start(asked: Sequence[tuple[Claim, PlacementGroup]]) -> Iterator[ReservedGpu]:
    remote: Any = ray.remote(GpuActor)
    options = {"num_cpus": 0, "num_gpus": 1, "max_concurrency": THREADS}
    environment = forwarded_environment()
    actors = [
        remote.options(**options, scheduling_strategy=PlacementGroupSchedulingStrategy(group, 0)).remote(
            environment
        )
        for _, group in asked
    ]
    for (claim, _), actor, answer in zip(asked, actors, [a.location.remote() for a in actors], strict=True):
        try:
            location: ActorLocation = ray.get(answer, timeout=_START_SECONDS)
        except RayError as error:
            reason = (
                "it did not answer" if isinstance(error, GetTimeoutError) else str(error).splitlines()[-1]
            )
            remedy = "is hetrl[run] installed on every node?"
            raise RunError(f"{claim.name}: a worker could not start ({reason}); {remedy}") from None
        if location.node_id != claim.node.id:
            raise RunError(
                f"{claim.name}: its worker started on {location.host_name}, Ray's {location.node_id}"
            )
        yield ReservedGpu(claim, actor, location)
