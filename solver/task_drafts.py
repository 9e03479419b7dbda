"""All plans of one task as a tree: each level makes more choices, and the leaves make them all."""

import math
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from enum import IntEnum
from functools import cache, cached_property, partial
from itertools import accumulate, pairwise

from all_outlines import Outline, Team, outlines, subsets, takes_twins_in_order
from all_tunings import OnHost, Room, Setting, Tuner, Tuning, host_choices, shapes
from hetrl.cost.evaluator import Evaluator
from hetrl.cost.layout import Layout
from hetrl.cost.reading import Choice, read_layout
from hetrl.cost.residency import offload_seconds
from hetrl.spec.plan import Replica, Stage, TaskPlan
from hetrl.spec.workload import Task


class Level(IntEnum):
    """The last thing that a draft has chosen."""

    NOTHING = 0
    GPUS = 1
    OUTLINE = 2
    RESIDENCE = 3  # what stays on the host, and whether it offloads
    TUNING = 4


@dataclass(frozen=True, eq=False)
class Draft:
    """Some of a task's choices. The fields beyond its `level` are those of any one plan under it."""

    task: Task
    tuner: Tuner
    level: Level
    busy_seconds: float  # no plan under it has a slowest replica that is quicker
    outline: Outline
    parts: tuple["Draft", ...] = ()  # the drafts under it, down to outlines
    on_host: OnHost = "nothing"
    offload: bool = False
    tuning: Tuning = ()
    outlined: "Draft | None" = None  # the outline above it

    def split(self, room: Room) -> tuple["Draft", ...]:
        """The drafts of the next level, by `busy_seconds`. `room` must be final before a tuning is chosen."""
        if self.level < Level.OUTLINE:
            return self.parts
        if self.level == Level.OUTLINE:
            return self._residences
        return _quickest_first(
            replace(self, level=Level.TUNING, busy_seconds=max(s.seconds for s in tuning), tuning=tuning)
            for tuning in self.tuner.tunings(self.outline, self.on_host, room)
        )

    @cached_property
    def _residences(self) -> tuple["Draft", ...]:
        return tuple(
            replace(self, level=Level.RESIDENCE, on_host=on_host, offload=offload, outlined=self)
            for on_host in host_choices(self.tuner.work)
            # Symmetry: a task whose weights are on the host has nothing to offload.
            for offload in ((False,) if on_host == "weights" else (False, True))
        )

    def least_seconds(self, room: Room) -> float:
        """Bound: a task takes at least its slowest replica's time, and rivals for a link only add to that."""
        if self.level < Level.RESIDENCE:
            return self.busy_seconds + self.added_seconds
        if self.level == Level.RESIDENCE:
            return self._busy_seconds_in(room) + self.added_seconds
        return self.layout.seconds + self._offload_seconds

    @cached_property
    def _busy_seconds_in(self) -> Callable[[Room], float]:
        return cache(partial(self.tuner.least_seconds, self.outline, self.on_host))

    @cached_property
    def added_seconds(self) -> float:
        """The gradient sync and the offloading that it has settled. No tuning changes either."""
        if self.level < Level.OUTLINE:
            return 0.0
        fixed, loads = (self.outlined or self).layout.sync
        return fixed + (0.0 if loads is None else float(loads.max())) + self._offload_seconds

    @cached_property
    def _offload_seconds(self) -> float:
        return offload_seconds(self.task, self.layout) if self.offload else 0.0

    @cached_property
    def mask(self) -> int:
        return sum(1 << gpu for gpu in self.outline.gpus) if self.level >= Level.GPUS else 0

    @cached_property
    def layout(self) -> Layout:
        replicas, choices = zip(*self._replicas(), strict=True)
        return read_layout(self.tuner.topology, self.tuner.work, replicas, choices)

    def written(self, order: int) -> TaskPlan:
        return TaskPlan(
            order=order,
            offload=self.offload,
            optimizer_on_cpu=self.on_host == "optimizer",
            weights_on_cpu=self.on_host == "weights",
            sequence_parallel=self.outline.sequence_parallel,
            replicas=tuple(replica for replica, _ in self._replicas()),
        )

    def _replicas(self) -> Iterator[tuple[Replica, Choice]]:
        teams, plain = self.outline.teams, shapes(self.tuner.work, self.outline, self.on_host)
        # Until it is tuned, a sequence a replica stands in.
        tuning = self.tuning or [Setting(0.0, shape.lockstep, shape) for shape in plain]
        for index, (team, (_, sequences, shape)) in enumerate(zip(teams, tuning, strict=True)):
            group = {"none": None, "optimizer": plain.index(plain[index]), "full": index}[shape.sharding]
            share, more = divmod(sequences, len(team.rows))
            for place, row in enumerate(team.rows):
                replica = Replica(
                    sequences=share + (place < more),
                    micro_batch=shape.micro_batch,
                    recompute=shape.recompute,
                    sharding=shape.sharding,
                    shard_group=group,
                    stages=_stages(team, [self.tuner.topology.names[gpu] for gpu in row]),
                )
                yield replica, Choice(shape, group)


def _stages(team: Team, names: list[str]) -> tuple[Stage, ...]:
    stages = zip(pairwise((0, *accumulate(team.widths))), team.layers, strict=True)
    return tuple(Stage(gpus=tuple(names[start:end]), layers=layers) for (start, end), layers in stages)


def root(evaluator: Evaluator, task: Task, room: Room) -> Draft | None:
    """The draft that has chosen nothing. None if the task does not fit in `room` even alone."""
    tuner = Tuner(evaluator.topology, evaluator.works[task])
    every_gpu, ring_attention = tuple(range(len(room))), evaluator.workload.engine == "verl-megatron"
    by_gpus = []
    for gpus in filter(None, subsets(every_gpu)):
        drafts = []
        for outline in outlines(tuner.topology, tuner.work, gpus, ring_attention):
            # Symmetry: like GPUs of a node can be renamed throughout a plan, to put one task's in order.
            if task != "actor_train" or takes_twins_in_order(tuner.topology, outline):
                busy = min(tuner.least_seconds(outline, choice, room) for choice in host_choices(tuner.work))
                if busy < math.inf:  # Bound: what does not fit alone does not fit beside others.
                    drafts.append(Draft(task, tuner, Level.OUTLINE, busy, outline))
        if drafts:
            by_gpus.append(_gathered(Level.GPUS, drafts))
    return _gathered(Level.NOTHING, by_gpus) if by_gpus else None


def _gathered(level: Level, drafts: list[Draft]) -> Draft:
    parts = _quickest_first(drafts)
    return replace(parts[0], level=level, parts=parts)


def _quickest_first(drafts: Iterable[Draft]) -> tuple[Draft, ...]:
    return tuple(sorted(drafts, key=lambda draft: draft.busy_seconds))
