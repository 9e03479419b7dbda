"""Every layout of one task on a handful of GPUs, apart from those that another is as good as."""

import math
from collections.abc import Iterator, Sequence
from functools import cache, lru_cache
from itertools import combinations, permutations, product
from typing import NamedTuple

import numpy as np

from hetrl.cost.block import Block, Holdings, replica_seconds
from hetrl.cost.layout import Layout, Share
from hetrl.cost.shape import Shape, find_seats
from hetrl.cost.topology import Floats, Topology
from hetrl.cost.work import Work
from hetrl.solver.budget import Budget
from hetrl.solver.ilp.arrangements import Outline, Places
from hetrl.solver.ilp.pareto import unbeaten

_KEPT_BLOCKS = 20_000
_ENDLESS_SHARDS = 2**40

_Unit = tuple[tuple[Outline, ...], Shape]
"""Replicas that run in lockstep, and their shape but for its micro-batch and recomputation."""


class _Option(NamedTuple):
    """For some units. Lower `costs` are better: seconds, each link's load, each GPU's working memory."""

    costs: Floats
    picks: tuple[tuple[Shape, int], ...]  # each unit's shape and sequences


class Listing:
    """A GPU may be `limit` full, and `spare` has the bytes of it that no other task can want."""

    def __init__(self, places: Places, work: Work, limit: float, spare: Floats, budget: Budget) -> None:
        self.places, self.work, self.spare, self.budget = places, work, spare, budget
        self.topology: Topology = places.topology
        self._room = limit * self.topology.memory - self.topology.reserve
        self._options, self._block = cache(self._unit_options), cache(self._unit_block)
        self._floors = cache(self._least_seconds)
        self._named = lru_cache(_KEPT_BLOCKS)(self._named_block)

    def layouts(self, arrangement: Sequence[Outline], seconds: float) -> Iterator[Layout]:
        """Those that take up to `seconds`."""
        self.budget.check_deadline()
        most = [int(np.searchsorted(self._floors(outline), seconds, side="right")) for outline in arrangement]
        if min(most) < 1 or sum(most) < self.work.sequences:
            return
        for choices in self._task_choices(arrangement):
            for units in dict.fromkeys(self._groupings(tuple(arrangement), choices)):
                self.budget.check_deadline()
                built = (
                    layout for picks in self._combine(units, seconds) for layout in self._built(units, picks)
                )
                yield from (layout for layout in built if layout.seconds <= seconds)

    def _least_seconds(self, outline: Outline) -> Floats:
        """For 1, 2, ... sequences or more, with no limit on memory and next to no time in the optimizer."""
        work, (widths, layers) = self.work, outline.cut
        seats = find_seats(self.topology, self.places.name([[outline]])[0], widths, 1)
        splits = {choices.sequence_parallel for choices in self._task_choices([outline])}
        shapes = [Shape(widths, layers, 1, False, "optimizer", _ENDLESS_SHARDS, split) for split in splits]
        seconds = [
            min(
                replica_seconds(work, shape._replace(micro_batch=size), seats, share)
                for shape, size in product(shapes, range(1, math.ceil(share / work.updates) + 1))
            )
            for share in range(work.sequences, 0, -1)
        ]
        return np.minimum.accumulate(seconds)[::-1]

    def _task_choices(self, arrangement: Sequence[Outline]) -> Iterator[Shape]:
        common = 1 if self.work.kind == "rollout" else math.gcd(*(w for o in arrangement for w in o.cut[0]))
        hosts = [(False, False), (True, False), (True, True)]
        for split, (optimizer, weights) in product(range(1, common + 1), hosts):
            if common % split == 0 and (self.work.kind == "train" or optimizer == weights):
                on_cpu = optimizer and self.work.kind == "train"
                yield Shape((), (), sequence_parallel=split, optimizer_on_cpu=on_cpu, weights_on_cpu=weights)

    def _groupings(self, left: tuple[Outline, ...], choices: Shape) -> Iterator[tuple[_Unit, ...]]:
        """Like replicas that are not fully sharded share their optimizer state, which costs nothing."""
        for groups, plain in self._shard_groups(left, 1 if choices.sequence_parallel > 1 else 2):
            units: list[_Unit] = [
                (group, choices._replace(sharding="full", shard_size=len(group))) for group in groups
            ]
            for outline in plain:
                size = sum(other.cut == outline.cut for other in plain)
                shared = choices._replace(sharding="optimizer", shard_size=size)
                units.append(((outline,), shared if self.work.kind == "train" else choices))
            yield tuple(sorted(units))

    def _shard_groups(
        self, left: tuple[Outline, ...], least: int
    ) -> Iterator[tuple[list[tuple[Outline, ...]], list[Outline]]]:
        if not left or self.work.kind == "rollout":
            yield [], list(left)
            return
        first, rest = left[0], left[1:]
        yield from ((groups, [first, *plain]) for groups, plain in self._shard_groups(rest, least))
        like = [index for index, other in enumerate(rest) if other.cut == first.cut]
        for mates in (chosen for n in range(least - 1, len(like) + 1) for chosen in combinations(like, n)):
            others = tuple(outline for index, outline in enumerate(rest) if index not in mates)
            rings = dict.fromkeys(permutations([first, *(rest[index] for index in mates)]))
            # Where a ring begins bears only on the order of three regions or more.
            for ring in (r for r in rings if r[0] == first or len(self.topology.regions) > 2):
                yield from (([ring, *groups], plain) for groups, plain in self._shard_groups(others, least))

    def _combine(self, units: Sequence[_Unit], seconds: float) -> list[tuple[tuple[Shape, int], ...]]:
        """Every division of the batch, unit by unit, keeping what is unbeaten for each number given out."""
        links, later = 1 + self.topology.link_count, sum(len(outlines) for outlines, _ in units)
        partial = {0: [_Option(np.zeros(links), ())]}
        for unit in units:
            later -= len(unit[0])
            grown: dict[int, list[_Option]] = {}
            for given, so_far in partial.items():
                most = self.work.sequences - given - later
                for sequences in range(len(unit[0]) if later else most, most + 1):
                    grown.setdefault(given + sequences, []).extend(
                        _Option(_joined(a.costs, b.costs, links), (*a.picks, (b.picks[0][0], sequences)))
                        for a in so_far
                        for b in self._options(unit, math.ceil(sequences / len(unit[0])))
                        if b.costs[:links].max() <= seconds
                    )
            self.budget.check_deadline()
            partial = {given: _best(options) for given, options in grown.items() if options}
        return [option.picks for option in partial.get(self.work.sequences, [])]

    def _unit_options(self, unit: _Unit, share: int) -> list[_Option]:
        options = []
        for recompute in (False, True)[: 1 + (self.work.kind == "train")]:
            for size in range(1, math.ceil(share / self.work.updates) + 1):
                block = self._block(unit, size, recompute)
                held, gpus = Holdings(*block.holdings), block.gpus.ravel()
                if (held.state + held.working > self._room[gpus]).any():
                    break
                loads = block.loads(share)
                loads = np.zeros(self.topology.link_count) if loads is None else loads
                memory = np.maximum(held.state + held.working, self.spare[gpus])
                costs = np.concatenate([[block.busy_seconds(share)], loads, memory])
                options.append(_Option(costs, ((block.shape, share),)))
        return _best(options)

    def _unit_block(self, unit: _Unit, micro_batch: int, recompute: bool) -> Block:
        outlines, choices = unit
        widths, layers = outlines[0].cut
        shape = choices._replace(widths=widths, layers=layers, micro_batch=micro_batch, recompute=recompute)
        if (micro_batch, recompute) != (1, False):
            plain = self._block(unit, 1, False)
            return Block(self.topology, self.work, shape, plain.gpus, plain.seats)
        (gpus,) = self.places.name([outlines])
        return Block(
            self.topology, self.work, shape, gpus, find_seats(self.topology, gpus, widths, len(gpus))
        )

    def _named_block(self, unit: _Unit, shape: Shape, gpus: bytes) -> Block:
        like = self._block(unit, 1, False)
        rows = np.frombuffer(gpus, dtype=np.intp).reshape(like.gpus.shape)
        return Block(self.topology, self.work, shape, rows, like.seats)

    def _built(self, units: Sequence[_Unit], picks: Sequence[tuple[Shape, int]]) -> list[Layout]:
        named = self.places.name([outlines for outlines, _ in units])
        shares = [
            Share(self._named(unit, shape, gpus.tobytes()), sequences)
            for unit, gpus, (shape, sequences) in zip(units, named, picks, strict=True)
        ]
        layout = Layout(self.topology, self.work, shares)
        if self.work.kind != "train" or len(layout.regions) < 3:
            return [layout]
        # Gradients go round the regions in the order of the replicas.
        reordered = (Layout(self.topology, self.work, order) for order in permutations(shares))
        return list({layout.regions: layout for layout in reordered}.values())


def _joined(a: Floats, b: Floats, links: int) -> Floats:
    return np.concatenate([[max(a[0], b[0])], a[1:links] + b[1:links], a[links:], b[links:]])


def _best(options: list[_Option]) -> list[_Option]:
    return unbeaten(options, lambda option: option.costs)
