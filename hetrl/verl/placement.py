"""Which node each of verl's groups of GPUs is on. It needs only the standard library, for `pinning`'s sake."""

from typing import Literal, NamedTuple

PoolName = Literal["trainer", "rollout", "reward"]


class Group(NamedTuple):
    node: str
    gpus: tuple[int, ...]  # in the order of its ranks


Placement = dict[PoolName, tuple[Group, ...]]
"""Each pool's groups, in the order of their ranks."""
