"""The shares, micro-batches and recomputation that are worth giving to an outline."""

import math
from collections import Counter
from collections.abc import Iterator
from functools import cache
from itertools import accumulate, pairwise, product
from typing import Literal, NamedTuple

import numpy as np

from all_outlines import Numbers, Outline, Team, splits
from hetrl.cost.block import replica_seconds
from hetrl.cost.memory import stage_memory
from hetrl.cost.shape import Seats, Shape, find_seats
from hetrl.cost.topology import Topology
from hetrl.cost.work import Work

OnHost = Literal["nothing", "optimizer", "weights"]
Room = tuple[float, ...]
"""The bytes that a task may fill on each GPU, or on each stage."""


class Setting(NamedTuple):
    """How one team runs."""

    seconds: float  # with its links to itself
    sequences: int
    shape: Shape


Tuning = tuple[Setting, ...]
Menu = dict[int, list[Setting]]
"""A team's settings for each number of sequences, the quickest first."""


def host_choices(work: Work) -> tuple[OnHost, ...]:
    # Symmetry: weights on the host take the optimizer with them, whatever `optimizer_on_cpu` says.
    return ("nothing", "optimizer", "weights") if work.kind == "train" else ("nothing", "weights")


def shapes(work: Work, outline: Outline, on_host: OnHost) -> list[Shape]:
    """Of each team, with a micro-batch of 1 and no recomputation."""
    alike = Counter((team.widths, team.layers) for team in outline.teams if not team.fully_sharded)
    found = []
    for team in outline.teams:
        shape = Shape(team.widths, team.layers, sequence_parallel=outline.sequence_parallel)
        peers = alike[team.widths, team.layers]
        if team.fully_sharded:
            shape = shape._replace(sharding="full", shard_size=len(team.rows))
        elif work.kind == "train" and peers * outline.sequence_parallel > 1:
            # Dominance: optimizer shards save memory and time and send nothing, so all that may share do.
            shape = shape._replace(sharding="optimizer", shard_size=peers)
        found.append(
            shape._replace(optimizer_on_cpu=on_host == "optimizer", weights_on_cpu=on_host == "weights")
        )
    return found


class Tuner:
    """Tunes the outlines of one task."""

    def __init__(self, topology: Topology, work: Work) -> None:
        self.topology, self.work = topology, work
        self._seats, self._menu = cache(self._find_seats), cache(self._write_menu)
        self._team_menu = cache(self._find_menu)

    def least_seconds(self, outline: Outline, on_host: OnHost, room: Room) -> float:
        """Of the slowest team, in the best tuning that fits. Infinite if none does."""
        menus = self._menus(outline, on_host, room)
        return min(
            (
                max(menu[share][0].seconds for menu, share in zip(menus, shares, strict=True))
                for shares in self._shares(menus)
            ),
            default=math.inf,
        )

    def tunings(self, outline: Outline, on_host: OnHost, room: Room) -> Iterator[Tuning]:
        menus = self._menus(outline, on_host, room)
        for shares in self._shares(menus):
            yield from product(*(menu[share] for menu, share in zip(menus, shares, strict=True)))

    def _shares(self, menus: list[Menu]) -> Iterator[Numbers]:
        for shares in splits(self.work.sequences, len(menus)):
            if all(menu.get(share) for menu, share in zip(menus, shares, strict=True)):
                yield shares

    def _menus(self, outline: Outline, on_host: OnHost, room: Room) -> list[Menu]:
        teams = zip(outline.teams, shapes(self.work, outline, on_host), strict=True)
        return [self._team_menu(team, shape, room) for team, shape in teams]

    def _find_menu(self, team: Team, shape: Shape, room: Room) -> Menu:
        stages = pairwise((0, *accumulate(team.widths)))
        least = tuple(min(room[gpu] for row in team.rows for gpu in row[start:end]) for start, end in stages)
        return self._menu(shape, self._seats(team.rows, team.widths), least)

    def _find_seats(self, rows: tuple[Numbers, ...], widths: Numbers) -> Seats:
        return find_seats(self.topology, np.array(rows, dtype=np.intp), widths, len(rows))

    def _write_menu(self, shape: Shape, seats: Seats, room: Room) -> Menu:
        return {
            sequences: _undominated(sorted(self._settings(shape, seats, room, sequences)))
            for sequences in range(shape.lockstep, self.work.sequences + 1)
        }

    def _settings(self, shape: Shape, seats: Seats, room: Room, sequences: int) -> Iterator[Setting]:
        # Dominance: every replica of a group is charged for the largest share, so theirs are even.
        work, share = self.work, math.ceil(sequences / shape.lockstep)
        # Symmetry: a micro-batch above an update's part of the share is read as that part.
        for micro_batch in range(1, math.ceil(share / work.updates) + 1):
            for recompute in (False, True) if work.kind == "train" else (False,):
                tuned = shape._replace(micro_batch=micro_batch, recompute=recompute)
                if all(sum(held) <= free for held, free in zip(stage_memory(work, tuned), room, strict=True)):
                    yield Setting(replica_seconds(work, tuned, seats, share), sequences, tuned)


def _undominated(quickest_first: list[Setting]) -> list[Setting]:
    """Dominance: of settings that fit, a slower one can win only by sending less."""
    kept: list[Setting] = []
    for setting in quickest_first:
        if not any(_sends_no_more(quicker.shape, setting.shape) for quicker in kept):
            kept.append(setting)
    return kept


def _sends_no_more(a: Shape, b: Shape) -> bool:
    """Recomputation repeats the exchanges in a stage, and a group gathers weights at every micro-batch."""
    return a.recompute <= b.recompute and (a.lockstep == 1 or a.micro_batch >= b.micro_batch)
