"""The pieces in which weights reach a decoupled rollout, and from where each node takes each."""

from collections import defaultdict
from collections.abc import Sequence
from functools import cache
from typing import NamedTuple

from hetrl.backends.torch.engine.resharding import TensorChunk, buckets_by_unit, shard_map
from hetrl.backends.torch.engine.training_job import TrainingJob, node_of
from hetrl.backends.torch.engine.weight_shards import Weight
from hetrl.cost.routes import find_routes

_PIECE_VALUES = 2**23


class Piece(NamedTuple):
    """Chunks of one layer that the same trainers hold."""

    unit: int
    chunks: list[TensorChunk]
    frozen: bool
    publishers: tuple[str, ...]  # one of those GPUs in each region that has any

    @property
    def size(self) -> int:
        return sum(chunk.size for chunk in self.chunks)


def weight_pieces(job: TrainingJob) -> list[Piece]:
    """Of the learners' job. Trainers that hold the same values take turns to publish them."""
    held, found = shard_map(job.task_ranks["actor_train"].values(), Weight.held), list[Piece]()
    for frozen in (False, True):
        weights = [weight for weight in job.definition("actor_train").weights if weight.frozen == frozen]
        for unit, buckets in buckets_by_unit(weights, held, lambda _: (), _PIECE_VALUES).items():
            for bucket in buckets:
                regions = defaultdict(list)
                for rank in bucket.src_ranks:
                    regions[job.topology.region_of[rank]].append(job.gpus[rank])
                publishers = tuple(gpus[len(found) % len(gpus)] for gpus in regions.values())
                found.append(Piece(unit, bucket.chunks, frozen, publishers))
    return found


class WeightRoutes:
    """A node keeps the pieces of its own stages, and passes them on. So each enters a region once."""

    def __init__(self, job: TrainingJob) -> None:
        self.pieces, cluster = weight_pieces(job), job.plan.cluster
        self.held: dict[str, set[int]] = defaultdict(set)  # the pieces of each node
        weights = job.definition("rollout").weights
        for replica in map(job.of_replica, range(len(job.plan.tasks["rollout"].replicas))):
            for rank, parallel in replica.task_ranks["rollout"].items():
                units = {weight.unit for weight in weights if weight.in_stage(parallel)}
                own = (index for index, piece in enumerate(self.pieces) if piece.unit in units)
                self.held[node_of(replica.gpus[rank])].update(own)
        regions = list(dict.fromkeys(machine.region for machine in cluster.machines if machine.gpus))
        self._region = {own.name: regions.index(own.region) for own in cluster.machines if own.gpus}
        self._routes = find_routes(regions, cluster.links)
        trainers = {gpu for piece in self.pieces for gpu in piece.publishers}
        self.nearest_first = sorted(
            self.held, key=lambda node: max(self._nearness(gpu, node) for gpu in trainers), reverse=True
        )
        self.sources = cache(self._sources)

    def _sources(self, node: str, before: Sequence[str]) -> dict[str, list[int]]:
        """A node's pieces, by the trainer's GPU or the node `before` it that it takes them from."""
        found = defaultdict(list)
        for index in sorted(self.held[node]):
            holders = [other for other in before if index in self.held[other]]
            # Inside a region they form a binary tree.
            near = [other for other in holders if self._region[other] == self._region[node]]
            others = (*near[(len(near) - 1) // 2 :][:1], *self.pieces[index].publishers, *holders)
            found[max(others, key=lambda source: self._nearness(source, node))].append(index)
        return dict(found)

    def _nearness(self, source: str, node: str) -> tuple[float, ...]:
        here, there = self._region[node], self._region[node_of(source)]
        route = self._routes[there][here]
        return node_of(source) == node, here == there, route.rate, -len(route.links), -route.latency
