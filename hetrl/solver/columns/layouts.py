"""One task's layout on a footprint: the pools divide into pipeline groups, which then share the batch."""

import math
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain, combinations, groupby, product

import numpy as np

from hetrl.cost.layout import BatchShare, Layout, exact_shares
from hetrl.cost.parallel import split_evenly
from hetrl.cost.replica_group import ReplicaGroup
from hetrl.cost.task_cost import TaskCost
from hetrl.cost.topology import bit_mask
from hetrl.solver.cells import NodePool, ideal_rate
from hetrl.solver.columns.pipelines import (
    PipelineBuilder,
    PipelineGrid,
    Replicas,
    TuningTarget,
    consecutive,
    round_robin,
)
from hetrl.solver.columns.shares import balanced_shares
from hetrl.solver.columns.tuning import equal_row_runs

Chain = tuple[NodePool, ...]
Division = tuple[Chain, ...]
"""A footprint's pools in chains, each of which has one pipeline group."""

ScoredLayout = tuple[float, float, Layout]
"""With its violation and its seconds."""

_WORST_SCORE = math.inf, math.inf
_LOCAL_SEARCH_ROUNDS = 3
_HOPELESS = 2.6  # times its ideal seconds, past which a layout on many pools is not worth improving


class LayoutBuilder:
    def __init__(self, pipelines: PipelineBuilder, crosses_regions: bool) -> None:
        self.pipelines, self.inventory, self.topology = pipelines, pipelines.inventory, pipelines.topology
        self._crosses_regions = crosses_regions

    def best_free(
        self, target: TuningTarget, pools: Sequence[NodePool], local_search: bool
    ) -> ScoredLayout | None:
        """The best of some divisions of the pools. With `local_search`, it is then improved pool by pool."""
        ordered = self._chain(pools)
        divisions = self._training_divisions if target.cost.kind == "train" else self._inference_divisions
        tried: set[frozenset[Chain]] = set()
        best = self._best_division(target, divisions(target, ordered), None, tried, local_search)
        ideal = target.cost.sequences / ideal_rate(target.cost, pools)
        for _ in range(_LOCAL_SEARCH_ROUNDS * local_search):
            if not (before := best) or (
                len(pools) > 3 and not before[0][0] and before[0][1] > _HOPELESS * ideal
            ):
                break
            if (
                best := self._best_division(target, self._neighbours(before[1]), before, tried, False)
            ) is before:
                break
        if best and local_search:
            best = self._best_division(target, [best[1]], best, set(), True)
        return best and best[0]

    def best_regular(self, target: TuningTarget, pools: Sequence[NodePool]) -> ScoredLayout | None:
        """One DP, PP and TP size on all of the GPUs, with shares and layers balanced."""
        best: ScoredLayout | None = None
        for ideal, (gpus, stage_sizes) in self._regular_arrangements(target, self._chain(pools), False):
            if (0.0, 1.03 * ideal) >= _score(best):
                continue
            runs = equal_row_runs(self.inventory.kind_of[gpus])
            parts = [self.pipelines.tuned(target, (gpus[rows], stage_sizes)) for rows in runs]
            best = self._better(target.cost, Replicas.all_of(parts), best, may_drop=False) or best
        return best

    def best_even(self, target: TuningTarget, pools: Sequence[NodePool]) -> list[ScoredLayout]:
        """The best few DP, PP and TP sizes on all of the GPUs, with even shares and layers."""
        found, forward = dict[tuple[int, ...], ScoredLayout](), self._chain(pools)
        # The first and last stages hold more than their layers, so the best sizes are tried in other orders.
        turned = [forward[cut:] + forward[:cut] for cut in (0, 1, len(forward) // 2, len(forward) - 1)]
        for place, ordered in enumerate(dict.fromkeys((*turned, forward[::-1]))):
            for ideal, rows in self._regular_arrangements(target, ordered, True):
                is_hopeful = (0.0, 0.9 * ideal) < min(map(_score, found.values()), default=_WORST_SCORE)
                if is_hopeful and (not place or rows[1] in found):
                    new = self._even_layout(target, rows)
                    found[rows[1]] = min(found.get(rows[1], new), new, key=_score)
            found = dict(sorted(found.items(), key=lambda entry: _score(entry[1]))[:4])
        return list(found.values())

    def _even_layout(self, target: TuningTarget, rows: PipelineGrid) -> ScoredLayout:
        cost = target.cost
        fixed = target.fixed._replace(layers=split_evenly(cost.model.layers, len(rows[1])))
        violation, _, (group,) = self.pipelines.tuned(target._replace(seconds=math.inf), rows, fixed)
        shares = [BatchShare(group, cost.sequences)]
        if not (self.inventory.merges_similar_gpus or self.inventory.is_large):
            shares = exact_shares(self.topology, cost, group.config, group.gpus, shares[0].per_replica)
        layout = Layout(self.topology, cost, shares)
        return violation, layout.seconds, layout

    def aligned(self, target: TuningTarget, trainer: Layout, even: bool) -> ScoredLayout | None:
        """With the trainer's GPUs, stages, layers and shards of the weights."""
        parts = []
        for group in trainer.groups:
            config = group.config
            is_split = config.sharding == "full" or config.sequence_parallel > 1 or config.pp_size > 2
            if target.cost.kind == "rollout" and is_split:
                return None
            fixed = target.fixed._replace(layers=config.layers, sequence_parallel=config.sequence_parallel)
            fixed = fixed._replace(sharding="full" if config.weight_shards > 1 else "none")
            fixed = fixed._replace(shard_size=config.shard_size) if config.weight_shards > 1 else fixed
            parts.append(self.pipelines.tuned(target, (group.gpus, config.stage_sizes), fixed))
        replicas = Replicas.all_of(parts)
        if not even:
            return self._better(target.cost, replicas, None, may_drop=False)
        shares = map(BatchShare, replicas.groups, (share.sequences for share in trainer.shares))
        layout = Layout(self.topology, target.cost, list(shares))
        return replicas.violation, layout.seconds, layout

    def _chain(self, pools: Iterable[NodePool]) -> Chain:
        """Along quick links. Slow GPUs go first, where activations pile up, since they get few layers."""
        pools = sorted(pools, key=lambda pool: (pool.speed, pool.gpus[0, 0]))
        ring = self.inventory.ring(frozenset(pool.region for pool in pools), False)
        speed = {pool.region: pool.speed for pool in pools}
        path = ring if speed[ring[0]] <= speed[ring[-1]] else ring[::-1]
        return tuple(sorted(pools, key=lambda pool: path.index(pool.region)))

    def _inference_divisions(self, target: TuningTarget, pools: Chain) -> Iterator[Division]:
        """Each pool alone. Those too small for the model join others of their region, or else all join."""
        yield tuple((pool,) for pool in pools)
        small = [pool for pool in pools if self._efficiency(target, (pool,)) < 0.5]
        if len(small) > 1:
            yield *((pool,) for pool in pools if pool not in small), *_by_region(small)
        if len(small) == len(pools) > 1:
            yield (pools,)

    def _training_divisions(self, target: TuningTarget, pools: Chain) -> Iterator[Division]:
        """Long chains sync few gradients between nodes, and short ones have short pipelines."""
        yield (pools,)
        yield tuple((pool,) for pool in pools)
        yield _by_region(pools)
        # Pools that are efficient alone stay so, and the rest form a chain, or one in each region.
        alone = [pool for pool in pools if self._efficiency(target, (pool,)) > 0.85]
        if rest := [pool for pool in pools if pool not in alone]:
            yield *((pool,) for pool in alone), self._chain(rest)
            yield *((pool,) for pool in alone), *_by_region(rest)
        if len(pools) > 2:
            strongest = max(pools, key=lambda own: self._rate(target, (own,)))
            yield (strongest,), self._chain(pool for pool in pools if pool is not strongest)
            yield from sorted(self._halves(pools), key=_imbalance)[:2]

    def _halves(self, pools: Chain) -> Iterator[Division]:
        """Cuts of the ring of pools into two arcs."""
        for start, end in combinations(range(0, len(pools), math.ceil(len(pools) / 12)), 2):
            yield self._chain(pools[start:end]), self._chain(pools[end:] + pools[:start])

    def _neighbours(self, division: Division) -> Iterator[Division]:
        """With one chain reordered, a pool or half of one moved, or two pools exchanged."""

        def changed(*chains: tuple[int, Iterable[NodePool]]) -> Division:
            new = dict(enumerate(division)) | {at: self._chain(own) if own else () for at, own in chains}
            return tuple(filter(None, new.values()))

        for place, own in enumerate(division):
            yield *division[:place], own[::-1], *division[place + 1 :]
            for at in range(
                1, len(own) if len(division) > 1 else 0
            ):  # which pairs off other regions in the gradient sync
                swapped = *own[: at - 1], own[at], own[at - 1], *own[at + 1 :]
                yield *division[:place], swapped, *division[place + 1 :]
            for pool in own:
                rest = [other for other in own if other is not pool]
                for target, others in enumerate((*division, ())):
                    if target != place:
                        yield changed((place, rest), (target, [*others, pool]))
                    if target != place and others and pool.gpus.shape[1] > 1:
                        halves = map(bit_mask, np.array_split(pool.gpus, 2, axis=1))
                        (stays,), (moves,) = map(self.inventory.pools, halves)
                        yield changed((place, [*rest, stays]), (target, [*others, moves]))
                    for other in others if target > place and len(own) + len(others) > 2 else ():
                        left = [each for each in others if each is not other]
                        yield changed((place, [*rest, other]), (target, [pool, *left]))

    def _best_division(
        self,
        target: TuningTarget,
        divisions: Iterable[Division],
        best: tuple[ScoredLayout, Division] | None,
        tried: set[frozenset[Chain]],
        local_search: bool,
    ) -> tuple[ScoredLayout, Division] | None:
        options = []
        for division in divisions:
            if not self._crosses_regions:
                division = tuple(chain.from_iterable(map(_by_region, division)))
            if frozenset(division) not in tried:
                tried.add(frozenset(division))
                if parts := list(
                    filter(None, (self.pipelines.best(target, own, local_search) for own in division))
                ):
                    options.append((Replicas.least_violating(parts), division))
        # Where each GPU is a cell, a trainer keeps all that it is given, which may spare a weight sync.
        may_drop = target.cost.kind != "train" or not self.inventory.has_one_gpu_cells
        for replicas, division in sorted(options, key=lambda option: option[0].rank):
            if found := self._better(target.cost, replicas, best and best[0], may_drop):
                best = found, division
        return best

    def _better(
        self, cost: TaskCost, replicas: Replicas, best: ScoredLayout | None, may_drop: bool
    ) -> ScoredLayout | None:
        """The layout of these replicas, if it beats `best`. With `may_drop`, those that do not help idle."""
        if (replicas.violation, cost.sequences / replicas.rate) >= _score(best):
            return None
        groups = _at_most(replicas.groups, cost.sequences)
        ring = self.inventory.ring(frozenset(group.regions[0] for group in groups))
        groups.sort(key=lambda group: ring.index(group.regions[0]))
        layout = Layout(self.topology, cost, balanced_shares(groups, cost.sequences, may_drop))
        if (replicas.violation, layout.compute_seconds) >= _score(best):
            return None
        found = replicas.violation, layout.seconds, layout
        return found if _score(found) < _score(best) else None

    def _efficiency(self, target: TuningTarget, pools: Chain) -> float:
        return self._rate(target, pools) / ideal_rate(target.cost, pools)

    def _rate(self, target: TuningTarget, pools: Chain) -> float:
        replicas = self.pipelines.best(target, pools, False)
        return 0.0 if not replicas or replicas.violation else replicas.rate

    def _regular_arrangements(
        self, target: TuningTarget, pools: Chain, even: bool
    ) -> Iterator[tuple[float, PipelineGrid]]:
        """Those that use every GPU, each with its ideal seconds."""
        cost, gpus = target.cost, np.concatenate([pool.gpus.ravel() for pool in pools])
        split, most = target.sequence_parallel, min(target.max_stages, cost.model.layers)
        # Where shares are balanced, inference gains nothing from long pipelines but memory.
        is_plain = not even and cost.kind != "train"
        if is_plain and all(self._efficiency(target._replace(max_stages=1), (pool,)) for pool in pools):
            most = min(most, 4 if cost.kind == "rollout" else 1)
        for size, pp_size in product(cost.tp_sizes(len(gpus)), range(1, most + 1)):
            count, left = divmod(len(gpus), size * pp_size)
            if left or count > cost.sequences or split not in (1, size):
                continue
            speeds = [cost.ideal_speed(pool.gpu_class, size // split) / (size // split) for pool in pools]
            weights = [pool.gpus.size for pool in pools]
            ideal = len(gpus) * (min(speeds) if even else float(np.average(speeds, weights=weights)))
            stages = gpus.reshape(-1, size)
            both = [consecutive(stages, count), round_robin([stages], count, pp_size)]
            for (rows,) in both[: 1 + (pp_size > 1 and count > 1 and not is_plain)]:
                if self._crosses_regions or not self.topology.crosses_regions(rows[0]):
                    yield cost.sequences / ideal, rows


def _score(ranked: ScoredLayout | None) -> tuple[float, float]:
    return ranked[:2] if ranked else _WORST_SCORE


def _by_region(pools: Sequence[NodePool]) -> Division:
    return tuple(tuple(own) for _, own in groupby(pools, lambda pool: pool.region))


def _imbalance(division: Division) -> float:
    return max(sum(pool.gpus.size * pool.speed for pool in own) for own in division)


def _at_most(groups: Sequence[ReplicaGroup], replicas: int) -> list[ReplicaGroup]:
    """The quickest groups that have no more replicas than there are sequences to give them."""
    if sum(group.count for group in groups) <= replicas:
        return list(groups)
    kept = []
    for group in sorted(groups, key=lambda group: group.seconds(1)):
        if group.count <= replicas:
            kept.append(group)
            replicas -= group.count
    return kept
