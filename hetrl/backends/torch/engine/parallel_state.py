"""Each rank's position in a task: its replica, its pipeline stage and its process groups."""

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, replace
from itertools import accumulate

from hetrl.spec.plan import Replica, TaskPlan

Ranks = tuple[int, ...]
"""The ranks of a group, ascending, as torch.distributed numbers them."""


@dataclass(frozen=True)
class ParallelState:
    rank: int
    replica_index: int
    replica: Replica
    stage: int
    layers: range
    tp_ranks: Ranks
    sp_ranks: Ranks
    pp_ranks: tuple[int, ...]  # in each stage, the first rank that has the same part of the tokens
    replica_ranks: tuple[int, ...]  # stage by stage
    shard_group: Ranks

    @property
    def is_first_stage(self) -> bool:
        return self.stage == 0

    @property
    def is_last_stage(self) -> bool:
        return self.stage == len(self.pp_ranks) - 1

    @property
    def is_tp_leader(self) -> bool:
        """Whether this rank sends and receives for its TP group."""
        return self.rank == self.tp_ranks[0]

    @property
    def is_output_rank(self) -> bool:
        """Whether this rank publishes its replica's output."""
        return self.is_last_stage and self.is_tp_leader and self.rank == self.sp_ranks[0]


def parallel_states(task: TaskPlan, rank_of: Mapping[str, int]) -> dict[int, ParallelState]:
    """The parallel state of each of the task's ranks, in replica order."""
    sp_size = task.sequence_parallel or 1
    states: list[tuple[object, ParallelState]] = []
    for index, replica in enumerate(task.replicas):
        grids = [_grid(sorted(rank_of[gpu] for gpu in stage.gpus), sp_size) for stage in replica.stages]
        ends = [0, *accumulate(stage.layers for stage in replica.stages)]
        whole = tuple(rank for grid in grids for row in grid for rank in row)
        for stage, grid in enumerate(grids):
            layers = range(ends[stage], ends[stage + 1])
            for sp_rank, row in enumerate(grid):
                pp_ranks = tuple(other[sp_rank][0] for other in grids)
                for tp_rank, rank in enumerate(row):
                    column = tuple(other[tp_rank] for other in grid)
                    unsharded = replica.sharding in (None, "none")
                    parallel = ParallelState(
                        rank, index, replica, stage, layers, row, column, pp_ranks, whole, ()
                    )
                    states.append((rank if unsharded else (replica.shard_group, stage, tp_rank), parallel))
    shard_groups = defaultdict(list)
    for key, parallel in states:
        shard_groups[key].append(parallel.rank)
    return {
        parallel.rank: replace(parallel, shard_group=tuple(sorted(shard_groups[key])))
        for key, parallel in states
    }


def _grid(ranks: list[int], rows: int) -> list[Ranks]:
    tp_size = len(ranks) // rows
    return [tuple(ranks[start : start + tp_size]) for start in range(0, len(ranks), tp_size)]
