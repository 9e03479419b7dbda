"""The baselines, each as the part of the search space that it may use."""

from collections.abc import Iterator, Sequence
from itertools import accumulate, combinations, product
from operator import or_

from hetrl.cost.topology import bit_mask
from hetrl.solver.cells import union
from hetrl.solver.space import Placement, Space, Style, Unit

Start = tuple[Sequence[Unit], Sequence[int]]
"""Units, and a footprint for each."""

_MOST_START_POOLS = 8


class Restriction:
    """The whole space."""

    name = "hybrid"
    style: Style = "free"
    effort = 1.0  # as a share of the hybrid's. With none, its starts are all of its footprints.
    why_none = "no layout was found that the engine can run on these GPUs"

    def cells(self, space: Space) -> list[int]:
        return space.cells()

    def admits(self, space: Space, placements: Sequence[Placement]) -> bool:
        return True

    def starts(self, space: Space) -> Iterator[Start]:
        """All tasks together: on the whole cluster, in one region, on one kind of GPU and on one node."""
        inventory = space.inventory
        kinds = sorted(inventory.all_pools, key=lambda pool: -pool.speed * pool.gpus.size)[:_MOST_START_POOLS]
        regions = dict.fromkeys(pool.region for pool in kinds)
        nodes = {pool: bit_mask(inventory.by_price(pool.gpus)[0]) for pool in inventory.all_pools}
        cheapest = sorted(nodes, key=lambda pool: space.price(nodes[pool]) / pool.speed / pool.gpus.shape[1])
        places = [nodes[pool] for pool in (*kinds, *cheapest[:2])]
        places += [bit_mask(pool.gpus) for pool in kinds]
        places += [
            union(bit_mask(p.gpus) for p in inventory.all_pools if p.region == region) for region in regions
        ]
        # The first is quick to cost on any cluster, and the second is the likeliest to fit.
        for place, units in product(dict.fromkeys([places[0], inventory.usable, *places]), space.groupings):
            # A unit that the constraints keep from there goes wherever it may.
            yield units, [place & space.usable(unit) or space.usable(unit) for unit in units]


class Uniform(Restriction):
    """Every task on all GPUs, with even shares and layers."""

    name, style, effort = "uniform", "even", 0.0
    why_none = "no TP and PP sizes put every task on all of these GPUs"

    def admits(self, space: Space, placements: Sequence[Placement]) -> bool:
        return all(placement.footprint == space.usable(placement.unit) for placement in placements)

    def starts(self, space: Space) -> Iterator[Start]:
        return ((units, [space.usable(unit) for unit in units]) for units in space.groupings)


class Split(Restriction):
    """Rollout on GPUs of one type in one region, and the rest on another such set, both even."""

    name, style, effort = "split", "even", 0.0
    why_none = "it needs two sets of GPUs, each of one type in one region, that can hold their tasks"

    def cells(self, space: Space) -> list[int]:
        return space.cells(mixed=False)

    def admits(self, space: Space, placements: Sequence[Placement]) -> bool:
        rollout = union(own.footprint for own in placements if "rollout" in own.unit)
        rest = {own.footprint for own in placements if "rollout" not in own.unit}
        return (
            len(rest) == 1
            and not any({"rollout", "actor_train"} <= set(own.unit) for own in placements)
            and not rollout & union(rest)
            and all(len(_types(space, own)) == 1 for own in (rollout, *rest))
        )

    def starts(self, space: Space) -> Iterator[Start]:
        """The trainer takes a type's first cells, and rollout its last, or those next to the trainer's."""
        by_type: dict[frozenset[tuple[str, int]], list[int]] = {}
        for cell in self.cells(space):
            by_type.setdefault(_types(space, cell), []).append(cell)
        for first, second in product(by_type.values(), repeat=2):
            for trainer in accumulate(first, or_):
                free = [cell for cell in second if not cell & trainer]
                pools = dict.fromkeys([*accumulate(free[::-1], or_), *accumulate(free, or_)])
                for rollout, units in product(pools, space.groupings):
                    yield units, [rollout if "rollout" in unit else trainer for unit in units]


class Grouped(Restriction):
    """The paper's: disjoint groups of tasks that use all GPUs, each task with one DP, PP and TP size."""

    name, style, effort = "grouped", "regular", 0.09
    why_none = "no disjoint groups were found that use all of these GPUs"

    def admits(self, space: Space, placements: Sequence[Placement]) -> bool:
        groups = {placement.footprint for placement in placements}
        return union(groups) == space.inventory.usable and not any(a & b for a, b in combinations(groups, 2))


BASELINES = {restriction.name: restriction for restriction in (Uniform(), Split(), Grouped())}


def _types(space: Space, gpus: int) -> frozenset[tuple[str, int]]:
    return frozenset((pool.gpu_class.gpu_type, pool.region) for pool in space.inventory.pools(gpus))
