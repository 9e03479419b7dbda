"""Which of a placement's GPUs go to each pool that verl asks for."""

import re
from collections import deque
from collections.abc import Sequence
from itertools import groupby

from hetrl.errors import RunError
from hetrl.spec.wording import counted
from hetrl.verl.placement import Group, Placement, PoolName

_WHOLE_POOLS: dict[str, PoolName] = {
    "global_pool": "trainer",
    "trainer_pool": "trainer",  # as the experimental trainers call it
    "reward_pool": "reward",
}
_REPLICA = re.compile(r"rollout_pool_\d+")
_REMEDY = "launch with the overrides that were exported with this placement, or plan again"


class Dealer:
    def __init__(self, placement: Placement) -> None:
        self._placement = placement
        # Replicas ask in order, but their numbers start after those of any on the trainer's GPUs.
        self._unused = deque((node, index) for node, gpus in placement.get("rollout", ()) for index in gpus)

    def deal(self, name: str, sizes: Sequence[int]) -> Sequence[Group]:
        """`name` is verl's for the pool, and `sizes` are those of the groups that it wants."""
        pool = "rollout" if _REPLICA.fullmatch(name) else _WHOLE_POOLS.get(name)
        if not pool or pool not in self._placement:
            raise RunError(f"verl asks for {name}, and the placement has no such pool; {_REMEDY}")
        groups = self._replica(sizes) if pool == "rollout" else self._placement[pool]
        if (planned := [len(group.gpus) for group in groups]) != list(sizes):
            has = f"the placement has {_shape(planned)} for it"
            raise RunError(f"verl asks for {name} as {_shape(sizes)}, and {has}; {_REMEDY}")
        return groups

    def _replica(self, sizes: Sequence[int]) -> list[Group]:
        """A group that would span nodes comes in pieces."""
        groups = []
        for size in sizes:
            taken = [self._unused.popleft() for _ in range(min(size, len(self._unused)))]
            for node, gpus in groupby(taken, key=lambda gpu: gpu[0]):
                groups.append(Group(node, tuple(index for _, index in gpus)))
        return groups


def _shape(sizes: Sequence[int]) -> str:
    runs = (f"{len(list(run))} x {counted(size, 'GPU')}" for size, run in groupby(sizes))
    return " and ".join(runs) or "no GPU left"
