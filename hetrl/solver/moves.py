"""Where the hybrid search starts, and how it changes a candidate."""

from bisect import bisect_left
from collections.abc import Callable, Iterator, Sequence
from functools import cache
from itertools import accumulate, combinations
from random import Random

from hetrl.cost.topology import bit_mask
from hetrl.solver.cells import union
from hetrl.solver.restrictions import Restriction
from hetrl.solver.space import Candidate, Placement, Solution, Space, Unit
from hetrl.spec.workload import KINDS, NEEDS, TRAINING_TASKS, Task

Footprints = list[int]
"""Of each unit of a candidate."""


class Moves:
    def __init__(self, space: Space, restriction: Restriction, rng: Random) -> None:
        self.space, self.restriction, self.rng = space, restriction, rng
        self.cells = restriction.cells(space)
        self._symmetric = [cells for cells in space.symmetry_classes if len(cells) > 1]
        self._nodes = cache(self._nodes_of)
        regions: dict[int, int] = {}
        for pool in space.inventory.all_pools:
            regions[pool.region] = regions.get(pool.region, 0) | bit_mask(pool.gpus)
        self._regions = [union(cell for cell in self.cells if cell & mask) for mask in regions.values()]
        weights: dict[Callable[[Footprints, bool], None], float] = {
            self._transfer: 5,
            self._swap_gpus: 9,
            self._toggle: 3,
            self._join: 2,
            self._swap_footprints: 0.5,
        }
        self._moves, self._weights = list(weights), list(accumulate(weights.values()))

    def candidate(
        self, units: Sequence[Unit], footprints: Sequence[int], order: tuple[Task, ...] | None = None
    ) -> Candidate | None:
        """With the first variant of each unit; None if it is no plan of the space, or of the restriction."""
        variants = (self.space.variants(unit, self.restriction.style)[0] for unit in units)
        placements = tuple(map(Placement, units, footprints, variants))
        return self._checked(Candidate(placements, order or self.space.orders[0]), footprints)

    def random_start(self) -> Candidate | None:
        """The paper's first two levels: tasks in groups, and GPUs for each in proportion to its work."""
        rng, space = self.rng, self.space
        units, cells = rng.choice(space.groupings), list(self.cells)
        if rng.random() < 0.5:
            rng.shuffle(cells)
        first = rng.randrange(len(cells))
        count = rng.choice((len(cells), len(cells), rng.randint(1, len(cells))))
        cells = (cells[first:] + cells[:first])[:count]
        long = [unit for unit in units if space.exclusive or self._runs_beside_others(unit)]
        groups = {
            unit: place if space.exclusive else rng.choice((place, rng.randint(0, place)))
            for place, unit in enumerate(long)
        }
        # A short task has a turn on all GPUs, where groups may overlap. Otherwise it joins one, or a new one.
        may_overlap, joins = self.restriction.style == "free", rng.choice((0, 0, 0.5, 1))
        for unit in (unit for unit in units if unit not in groups):
            if not may_overlap or (rng.random() < joins and unit != ("rollout",)):
                groups[unit] = rng.choice([groups[other] for other in long] + [-1] * (not may_overlap))
        work = dict.fromkeys(groups.values(), 0.0)
        for unit, group in groups.items():
            seconds = sum(space.task_lower_bound(task, space.inventory.usable) for task in unit)
            work[group] += seconds * rng.uniform(0.8, 1.25)
        shares, speeds = dict.fromkeys(work, 0), list(map(space.compute_fraction, cells))
        ends = [end / sum(work.values()) * sum(speeds) for end in accumulate(work.values())]
        for cell, speed, end in zip(cells, speeds, accumulate(speeds), strict=True):
            shares[list(work)[bisect_left(ends, end - speed / 2)]] |= cell
        footprints = [shares[groups[unit]] if unit in groups else union(cells) for unit in units]
        order = None
        if not space.fixed_order:  # those on all GPUs first, since each would hold up every group
            order = self._order(lambda task: ((task,) in groups, (task,) in long, rng.random()))
        return self.candidate(units, footprints, order)

    def mutate(
        self, parent: Candidate, refine: bool, low_memory: bool, regroup: bool = True
    ) -> Candidate | None:
        """With `refine`, parts of cells may move, and with `low_memory`, variants change."""
        rng, chance = self.rng, self.rng.random()
        if chance < 0.08:
            return parent._replace(order=self._reordered(parent.order))
        if chance < 0.12:
            return rng.choice(list(self._alignments(parent)) or [None])
        if chance < 0.25 and low_memory:
            place = rng.randrange(len(parent.placements))
            own, style = parent.placements[place], self.restriction.style
            variants = (
                self.space.variants(own.unit, style)[0],
                *self.space.low_memory_variants(own.unit, style)[:2],
            )
            return _with(parent, place, own._replace(variant=rng.choice(variants)))
        if chance < 0.16 and self.space.inventory.has_one_gpu_cells and not self.space.exclusive:
            place = rng.randrange(len(parent.placements))  # with one stage, it may need no weight sync
            shorter = self.space.shortened(parent.placements[place], 2)
            return _with(parent, place, shorter) if shorter else None
        footprints = parent.footprints
        most = len(self._moves) if regroup else 2
        for move in rng.choices(self._moves[:most], cum_weights=self._weights[:most], k=1 + (chance > 0.6)):
            move(footprints, refine)
        order = self._reordered(parent.order) if chance > 0.92 else parent.order
        if rng.random() < 0.2 and not self.space.fixed_order:  # a task on more GPUs holds up more others
            sizes = dict(zip(parent.units, map(int.bit_count, footprints), strict=True))
            order = self._order(lambda task: (-sizes[task,], parent.order.index(task)))
        return self._checked(Candidate(parent.placements, order), footprints)

    def with_random_variant(self, parent: Candidate) -> Candidate:
        """With any other variant of one unit or two, in any style that the restriction allows."""
        rng, space, style = self.rng, self.space, self.restriction.style
        for place in rng.sample(
            range(len(parent.placements)), min(len(parent.placements), rng.choice((1, 1, 2)))
        ):
            unit, footprint, _ = own = parent.placements[place]
            variants = space.variants(
                unit, rng.choice(space.styles(unit, footprint)) if style == "free" else style
            )
            parent = _with(parent, place, own._replace(variant=rng.choice(variants)))
        return rng.choice([parent, parent, *self._alignments(parent)])

    def variant_neighbours(self, parent: Candidate, place: int) -> Iterator[Candidate]:
        """With each other variant of one unit. Those that are laid out like it follow."""
        unit, footprint, own = parent.placements[place]
        for variant in self.space.variants(unit, self.restriction.style):
            if variant != own:
                child = _with(parent, place, Placement(unit, footprint, variant))
                yield child
                yield from self._alignments(child, unit)
        yield from self._alignments(parent, unit)

    def all_low_memory(self, parent: Candidate) -> Iterator[Candidate]:
        """With every unit in a variant that spares memory, from the mildest."""
        low_memory = (
            self.space.low_memory_variants(own.unit, self.restriction.style) for own in parent.placements
        )
        for variants in zip(*low_memory, strict=True):
            yield Candidate(tuple(map(Placement, parent.units, parent.footprints, variants)), parent.order)

    def simplifications(self, solution: Solution) -> Iterator[Candidate]:
        """With shorter pipelines, and without each region and each cell in turn."""
        parent, layouts = solution.candidate, solution.step.layouts
        longest = max(layout.pp_size for layout in layouts.values())
        shorter = [
            self.space.shortened(own, longest) if layouts[own.unit[-1]].pp_size == longest else own
            for own in parent.placements
        ]
        if all(shorter):
            yield parent._replace(placements=tuple(filter(None, shorter)))
        used = union(parent.footprints)
        for gpus in dict.fromkeys(gpus for gpus in (*self._regions, *self.cells) if gpus & used):
            if child := self._checked(parent, [own & ~gpus for own in parent.footprints]):
                yield child

    def _checked(self, parent: Candidate, footprints: Sequence[int]) -> Candidate | None:
        space, style, placements = self.space, self.restriction.style, []
        footprints = self._canonical(parent.units, footprints)
        pairs = list(zip(parent.placements, footprints, strict=True))
        trainer_moves = any(own.footprint != new and own.unit[0] in TRAINING_TASKS for own, new in pairs)
        for placement, wanted in pairs:
            if not (footprint := wanted & space.usable(placement.unit)):
                return None
            if footprint != placement.footprint or (trainer_moves and space.is_aligned(placement)):
                placement = Placement(placement.unit, footprint, space.variant_after_move(placement, style))
            placements.append(placement)
        if space.exclusive and any(a.footprint & b.footprint for a, b in combinations(placements, 2)):
            return None
        is_admitted = self.restriction.admits(space, placements)
        return Candidate(tuple(placements), parent.order) if is_admitted else None

    def _canonical(self, units: Sequence[Unit], footprints: Sequence[int]) -> Sequence[int]:
        """Interchangeable cells go in the space's order. Parts of cells stay where they are."""
        ranked = dict(zip(map(self.space.symmetry_weight, units), footprints, strict=True))
        for cells in self._symmetric:
            if all(own & cell in (0, cell) for own in footprints for cell in cells):
                sums = [sum([rank for rank, own in ranked.items() if own & cell]) for cell in cells]
                for cell, new in zip(cells, sorted(sums, reverse=True), strict=True):
                    ranked = {rank: own | cell if new & rank else own & ~cell for rank, own in ranked.items()}
        return list(ranked.values())

    def _transfer(self, footprints: Footprints, refine: bool) -> None:
        """Some GPUs go to the tasks that have some others, or to none."""
        gpus = self._gpus(footprints, refine)
        like = 0 if self.rng.random() < 0.15 else self.rng.choice(self.cells)
        footprints[:] = [own | gpus if own & like else own & ~gpus for own in footprints]

    def _swap_gpus(self, footprints: Footprints, refine: bool) -> None:
        """Two sets of GPUs change tasks."""
        one, other = self._gpus(footprints, refine), self._gpus(footprints, refine)
        footprints[:] = [
            own & ~(one | other) | (one if own & other else 0) | (other if own & one else 0)
            for own in footprints
        ]

    def _toggle(self, footprints: Footprints, refine: bool) -> None:
        """One unit gains or loses some GPUs."""
        place, gpus = self.rng.randrange(len(footprints)), self._gpus(footprints, refine)
        own = footprints[place]
        footprints[place] = own & ~gpus if own & gpus else own | gpus

    def _join(self, footprints: Footprints, _refine: bool) -> None:
        """One unit moves to the GPUs of others, or to all but theirs, or to all that are in use."""
        others = self.rng.choice(footprints) | self.rng.choice((0, self.rng.choice(footprints)))
        used = union(footprints)
        place = self.rng.randrange(len(footprints))
        footprints[place] = self.rng.choice((others, others, used & ~others, used))

    def _swap_footprints(self, footprints: Footprints, _refine: bool) -> None:
        """The units on one footprint change places with those on another."""
        one, other = self.rng.choice(footprints), self.rng.choice(footprints)
        footprints[:] = [other if own == one else one if own == other else own for own in footprints]

    def _gpus(self, footprints: Footprints, refine: bool) -> int:
        """A cell or a region; or with `refine`, some nodes of a cell that have the same tasks."""
        rng = self.rng
        if not refine:
            return rng.choice(self._regions if rng.random() < 0.1 else self.cells)
        alike = cell = rng.choice(self.cells)
        for own in footprints:
            alike = rng.choice([side for side in (alike & own, alike & ~own) if side])
        nodes = [node for node in self._nodes(cell) if node & alike]
        count = round((len(nodes) + 0.49) ** rng.random())
        start = rng.choice((0, len(nodes) - count, rng.randint(0, len(nodes) - count)))
        return union(nodes[start : start + count])

    def _nodes_of(self, cell: int) -> list[int]:
        inventory = self.space.inventory
        return [bit_mask(node) for pool in inventory.pools(cell) for node in inventory.by_price(pool.gpus)]

    def _reordered(self, order: tuple[Task, ...]) -> tuple[Task, ...]:
        """With one task elsewhere."""
        task, place = self.rng.choice(order), self.rng.uniform(-1, len(order))
        return self.space.fixed_order or self._order(
            lambda own: (place if own == task else order.index(own),)
        )

    def _order(self, priority: Callable[[Task], tuple[float, ...]]) -> tuple[Task, ...]:
        """By priority, as far as each task still follows those that it needs."""
        evaluator, order = self.space.evaluator, list[Task]()
        waiting = sorted(evaluator.costs, key=priority)
        while waiting:
            awaited = {task for task in waiting if task != "rollout" or not evaluator.asynchronous}
            order.append(next(task for task in waiting if awaited.isdisjoint(NEEDS[task])))
            waiting.remove(order[-1])
        return tuple(order)

    def _alignments(self, parent: Candidate, trainer: Unit | None = None) -> Iterator[Candidate]:
        """With the users of a trainer's weights laid out like it: each alone, and then all."""
        places = {placement.unit: place for place, placement in enumerate(parent.placements)}
        for task, users in self.space.evaluator.weight_users.items():
            if (task,) not in places or trainer not in (None, (task,)):
                continue
            source = parent.placements[places[task,]]
            for chosen in dict.fromkeys([*((user,) for user in users), tuple(users)]):
                child = parent
                for user in chosen:
                    if aligned := self.space.aligned((user,), source):
                        child = _with(child, places[user,], aligned)
                if child != parent and self.restriction.admits(self.space, child.placements):
                    yield child

    def _runs_beside_others(self, unit: Unit) -> bool:
        """Training does, and rollout where it is a step ahead."""
        return KINDS[unit[0]] == "train" or (unit == ("rollout",) and self.space.evaluator.asynchronous)


def _with(candidate: Candidate, place: int, placement: Placement) -> Candidate:
    placements = candidate.placements
    return Candidate((*placements[:place], placement, *placements[place + 1 :]), candidate.order)
