"""How a replica divides its model over its GPUs."""

from itertools import accumulate
from typing import NamedTuple

import numpy as np

from hetrl.cost.caching import cached
from hetrl.cost.topology import Ints
from hetrl.spec.plan import Sharding


class StateSplit(NamedTuple):
    """The ways that a stage's parameters are divided, apart from its size."""

    sequence_parallel: int
    expert_parallel: int
    weight_shards: int
    optimizer_shards: int


class ParallelConfig(NamedTuple):
    """All that a replica's cost depends on, apart from its hardware and its share."""

    stage_sizes: tuple[int, ...]  # GPUs in each stage: TP times sequence parallelism
    layers: tuple[int, ...]
    micro_batch: int = 1  # in rollout, the most sequences live at once
    recompute: bool = False
    sharding: Sharding = "none"
    shard_size: int = 1  # replicas that divide one copy of the sharded state
    sequence_parallel: int = 1
    optimizer_on_cpu: bool = False
    weights_on_cpu: bool = False
    expert_parallel: int = 1  # consecutive replicas that divide the experts

    @property
    def pp_size(self) -> int:
        return len(self.stage_sizes)

    @property
    def uses_host(self) -> bool:
        return self.optimizer_on_cpu or self.weights_on_cpu

    @property
    def lockstep(self) -> int:
        """Replicas that exchange weights or tokens at every micro-batch, and so run at one pace."""
        return self.shard_size if self.sharding == "full" else self.expert_parallel

    @property
    def weight_shards(self) -> int:
        return self.shard_size * self.sequence_parallel if self.sharding == "full" else 1

    @property
    def split(self) -> StateSplit:
        optimizer_shards = 1 if self.sharding == "none" else self.shard_size * self.sequence_parallel
        return StateSplit(self.sequence_parallel, self.expert_parallel, self.weight_shards, optimizer_shards)


class RankTable(NamedTuple):
    """For each GPU of a replica, listed stage by stage: its stage, and the GPUs that it sends to."""

    starts: Ints
    stage: Ints
    rank: Ints
    next_in_stage: Ints
    in_next_stage: Ints


@cached(4096)
def rank_table(stage_sizes: tuple[int, ...]) -> RankTable:
    sizes = np.array(stage_sizes)
    starts = np.array([0, *accumulate(stage_sizes[:-1])])
    stage = np.repeat(np.arange(len(stage_sizes)), stage_sizes)
    rank = np.arange(len(stage)) - starts[stage]
    following = (stage + 1) % len(stage_sizes)
    return RankTable(
        starts,
        stage,
        rank,
        starts[stage] + (rank + 1) % sizes[stage],
        starts[following] + rank % sizes[following],
    )


def next_in_group(rows: Ints, size: int, by: int = 1) -> Ints:
    """For each row, the one `by` places on in the ring of its `size` consecutive rows."""
    index = np.arange(len(rows))
    return rows[index - index % size + (index + by) % size]


def split_evenly(total: int, parts: int) -> tuple[int, ...]:
    """Any left over go to the first parts, since the last stage of a pipeline has the head too."""
    each, more = divmod(total, parts)
    return (each + 1,) * more + (each,) * (parts - more)
