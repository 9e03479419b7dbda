"""What each rank is in a task: its replica, its stage, and the ranks that it works with."""

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, replace
from itertools import accumulate

from hetrl.spec.plan import Replica, TaskPlan

Ranks = tuple[int, ...]
"""A group. It is in ascending order, as torch.distributed numbers its members."""


@dataclass(frozen=True)
class Role:
    rank: int
    replica_index: int
    replica: Replica
    stage: int
    layers: range
    tensor_group: Ranks
    sequence_group: Ranks
    pipeline: tuple[int, ...]  # in each stage, the first rank that has the same part of the tokens
    shard_group: Ranks

    @property
    def first(self) -> bool:
        return self.stage == 0

    @property
    def last(self) -> bool:
        return self.stage == len(self.pipeline) - 1

    @property
    def leads(self) -> bool:
        """Whether it sends and receives for its tensor group."""
        return self.rank == self.tensor_group[0]

    @property
    def speaks(self) -> bool:
        """Whether it hands on its replica's output."""
        return self.last and self.leads and self.rank == self.sequence_group[0]


def roles_in(task: TaskPlan, rank_of: Mapping[str, int]) -> dict[int, Role]:
    """By rank, in the order of the replicas."""
    parts = task.sequence_parallel or 1
    roles: list[tuple[object, Role]] = []
    for index, replica in enumerate(task.replicas):
        grids = [_grid(sorted(rank_of[gpu] for gpu in stage.gpus), parts) for stage in replica.stages]
        ends = [0, *accumulate(stage.layers for stage in replica.stages)]
        for stage, grid in enumerate(grids):
            layers = range(ends[stage], ends[stage + 1])
            for part, row in enumerate(grid):
                pipeline = tuple(other[part][0] for other in grids)
                for place, rank in enumerate(row):
                    column = tuple(other[place] for other in grid)
                    alone = replica.sharding in (None, "none")
                    role = Role(rank, index, replica, stage, layers, row, column, pipeline, ())
                    roles.append((rank if alone else (replica.shard_group, stage, place), role))
    sharers = defaultdict(list)
    for key, role in roles:
        sharers[key].append(role.rank)
    return {role.rank: replace(role, shard_group=tuple(sorted(sharers[key]))) for key, role in roles}


def _grid(ranks: list[int], rows: int) -> list[Ranks]:
    width = len(ranks) // rows
    return [tuple(ranks[start : start + width]) for start in range(0, len(ranks), width)]
