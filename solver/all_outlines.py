"""Every way to lay one task's model over GPUs, before it is given shares and micro-batches."""

from collections.abc import Iterator
from functools import cache
from itertools import combinations, pairwise, permutations, product
from typing import NamedTuple

from hetrl.cost.topology import Topology
from hetrl.cost.work import Work
from hetrl.spec.plan_checks import legal_tensor_parallel

Numbers = tuple[int, ...]


class Team(NamedTuple):
    """Replicas that run at one pace: a fully sharded group, or else a single replica."""

    rows: tuple[Numbers, ...]  # each replica's GPUs, stage by stage
    widths: Numbers
    layers: Numbers
    fully_sharded: bool


class Outline(NamedTuple):
    """Symmetry: the evaluator reads a team as if it were listed together, so here it always is."""

    sequence_parallel: int
    teams: tuple[Team, ...]

    @property
    def gpus(self) -> list[int]:
        return [gpu for team in self.teams for row in team.rows for gpu in row]


@cache
def splits(total: int, parts: int) -> list[Numbers]:
    """Every way to write `total` as an ordered sum of `parts` positive numbers."""
    cuts = combinations(range(1, total), parts - 1)
    return [tuple(end - start for start, end in pairwise((0, *cut, total))) for cut in cuts]


def subsets(items: Numbers) -> Iterator[Numbers]:
    for size in range(len(items) + 1):
        yield from combinations(items, size)


def outlines(topology: Topology, work: Work, gpus: Numbers, ring_attention: bool) -> Iterator[Outline]:
    """Those that use exactly `gpus`. With `ring_attention`, sequence parallelism does not split the heads."""
    # Symmetry: the order of replicas sets only the ring of a gradient sync, and two regions have one ring.
    ordered = work.kind == "train" and len(set(topology.region_of[topology.node_of[list(gpus)]])) > 2
    for parallel in range(1, 2 if work.kind == "rollout" else len(gpus) + 1):
        legal = tuple(
            width
            for width in range(parallel, len(gpus) + 1, parallel)
            if legal_tensor_parallel(work.model, width // parallel)
            and (ring_attention or legal_tensor_parallel(work.model, width))
        )
        rules = _Rules(legal, work.model.layers, work.kind != "rollout", parallel > 1, ordered)
        for teams in _partitions(gpus, rules):
            if sum(len(team.rows) for team in teams) <= work.sequences:
                yield Outline(parallel, teams)


def takes_twins_in_order(topology: Topology, outline: Outline) -> bool:
    """Whether, of like GPUs in one node, it lists the lowest first and skips none."""
    listed: set[int] = set()
    for gpu in outline.gpus:
        if not _lower_twins(topology, gpu) <= listed:
            return False
        listed.add(gpu)
    return True


@cache
def _lower_twins(topology: Topology, gpu: int) -> set[int]:
    kinds = list(zip(topology.node_of, topology.site_of, strict=True))
    return {other for other in range(gpu) if kinds[other] == kinds[gpu]}


class _Rules(NamedTuple):
    widths: Numbers  # that a stage may have
    layers: int
    may_shard: bool
    splits_sequences: bool
    ordered: bool  # whether the order of replicas matters


def _partitions(gpus: Numbers, rules: _Rules) -> Iterator[tuple[Team, ...]]:
    if not gpus:
        yield ()
    for first in subsets(gpus):
        # Where order does not matter, the team with the lowest GPU comes first.
        if first and (rules.ordered or gpus[0] in first):
            others = list(_partitions(tuple(gpu for gpu in gpus if gpu not in first), rules))
            yield from ((team, *rest) for team in _teams(first, rules) for rest in others)


@cache
def _teams(gpus: Numbers, rules: _Rules) -> list[Team]:
    teams = []
    for count in range(1, len(gpus) + 1 if rules.may_shard else 2):
        size, left = divmod(len(gpus), count)
        if left:
            continue
        # Symmetry: a replica that is sharded alone is as if unsharded, unless it splits sequences.
        sharded = (True,) if count > 1 else (False, True) if rules.splits_sequences else (False,)
        for order, cut, full in product(permutations(gpus), _cuts(size, rules), sharded):
            # Symmetry: a group's replicas form a ring, so any of them may come first.
            if rules.ordered or gpus[0] in order[:size]:
                rows = tuple(order[start : start + size] for start in range(0, len(gpus), size))
                teams.append(Team(rows, *cut, full))
    return teams


def _cuts(size: int, rules: _Rules) -> list[tuple[Numbers, Numbers]]:
    """The widths and the layers of the stages of a replica with `size` GPUs."""
    return [
        (widths, layers)
        for depth in range(1, size + 1)
        for widths in splits(size, depth)
        if all(width in rules.widths for width in widths)
        for layers in splits(rules.layers, depth)
    ]
