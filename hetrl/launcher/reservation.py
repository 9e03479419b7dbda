"""An actor on each planned GPU.

Ray cannot be asked for a GPU by its index. So GPUs are reserved one to a placement group, each is asked which
it is, more are tried until all the planned ones have turned up, and the others are given back.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from importlib.metadata import version
from typing import Any, NamedTuple

import ray
from ray.exceptions import GetTimeoutError, RayError
from ray.util.placement_group import PlacementGroup, placement_group, remove_placement_group
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

from hetrl.errors import RunError
from hetrl.launcher.host import Host, Landing
from hetrl.launcher.placement import Claim

_GRANT_SECONDS, _START_SECONDS = 30, 180


class Seat(NamedTuple):
    claim: Claim
    actor: Any
    landing: Landing


@contextmanager
def reserved(claims: Sequence[Claim]) -> Iterator[dict[str, Seat]]:
    """By the GPUs' names in the plan. If this process dies, Ray itself gives everything back."""
    groups: list[PlacementGroup] = []
    try:
        yield _seat_all(claims, groups)
    finally:
        for group in groups:
            remove_placement_group(group)  # which ends its actor


def _seat_all(claims: Sequence[Claim], groups: list[PlacementGroup]) -> dict[str, Seat]:
    def reserve(claim: Claim, resource: str, amount: int) -> PlacementGroup:
        pin = {"ray.io/node-id": claim.node.id}
        groups.append(placement_group([{resource: amount}], bundle_label_selector=[pin]))
        return groups[-1]

    _await_grants(
        [(claim, reserve(claim, "CPU", claim.node.cpus_each * len(claim.indexes))) for claim in claims]
    )
    seats: dict[str, Seat] = {}
    unwanted = []

    def missing(claim: Claim) -> list[int]:
        return [index for index in claim.indexes if f"{claim.name}:{index}" not in seats]

    while any(map(missing, claims)):
        asked = []
        for claim in filter(missing, claims):
            tried = [seat.landing.gpu_id for seat in seats.values() if seat.claim is claim]
            if len(missing(claim)) > claim.node.free_gpus - len(tried):
                lacking, free = ", ".join(map(str, missing(claim))), ", ".join(sorted(tried))
                raise RunError(
                    f"{claim.name}: GPU {lacking} is taken or is not Ray's; the free ones include {free}"
                )
            asked += [(claim, reserve(claim, "GPU", 1)) for _ in missing(claim)]
        _await_grants(asked)
        for (claim, group), seat in zip(asked, _start(asked), strict=True):
            seats[f"{claim.name}:{seat.landing.gpu_id}"] = seat
            if seat.landing.gpu_id not in map(str, claim.indexes):
                unwanted.append(group)
    for group in unwanted:
        remove_placement_group(group)
    return {name: seats[name] for c in claims for name in (f"{c.name}:{index}" for index in c.indexes)}


def _await_grants(asked: Sequence[tuple[Claim, PlacementGroup]]) -> None:
    for claim, group in asked:
        if not group.wait(_GRANT_SECONDS):
            ((resource, amount),) = group.bundle_specs[0].items()
            problem = f"Ray did not grant {amount:g} {resource} in {_GRANT_SECONDS} s"
            raise RunError(f"{claim.name}: {problem}; another job may have taken it, or a part of it")


def _start(asked: Sequence[tuple[Claim, PlacementGroup]]) -> Iterator[Seat]:
    # A second thread answers while the first is stuck in a collective.
    remote: Any = ray.remote(Host)
    options = {"num_cpus": 0, "num_gpus": 1, "max_concurrency": 2}
    actors = [
        remote.options(**options, scheduling_strategy=PlacementGroupSchedulingStrategy(group, 0)).remote()
        for _, group in asked
    ]
    for (claim, _), actor, answer in zip(asked, actors, [a.landing.remote() for a in actors], strict=True):
        try:
            landing: Landing = ray.get(answer, timeout=_START_SECONDS)
        except RayError as error:
            reason = (
                "it did not answer" if isinstance(error, GetTimeoutError) else str(error).splitlines()[-1]
            )
            remedy = "is hetrl[run] installed on every node?"
            raise RunError(f"{claim.name}: a worker could not start ({reason}); {remedy}") from None
        if landing.node_id != claim.node.id:
            raise RunError(f"{claim.name}: its worker landed on {landing.host_name}, Ray's {landing.node_id}")
        if landing.version != version("hetrl"):
            raise RunError(f"{claim.name}: it has HetRL {landing.version}; install {version('hetrl')} there")
        yield Seat(claim, actor, landing)
