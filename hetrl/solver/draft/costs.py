"""What each task and each move of weights takes in a draft, whenever it runs."""

import math
from collections.abc import Sequence
from functools import lru_cache
from typing import NamedTuple

from hetrl.cost.evaluator import WEIGHT_USERS
from hetrl.cost.transfers import broadcast_rate, local_move_seconds
from hetrl.cost.work import Work
from hetrl.solver.draft.tiled import Tiled
from hetrl.solver.draft.training import Trainer, Training
from hetrl.solver.space import Space

Counts = tuple[int, ...]
"""GPUs by class."""


class Tiling(NamedTuple):
    """A task that does not train, with each class on its own."""

    seconds: float
    counts: Counts
    regions: int  # a bit for each
    nic_rate: float  # the slowest


class Costs:
    """The trainers are the last tasks."""

    def __init__(self, space: Space) -> None:
        self.space, self.topology = space, space.evaluator.topology
        self.tiled = Tiled(space)
        trainers = {work: Trainer(self.tiled, work) for work in space.works if work.kind == "train"}
        self.trainers = {task: trainers[work] for task, work in enumerate(space.works) if work in trainers}
        self.users = {
            task: [space.tasks.index(user) for user in WEIGHT_USERS[space.tasks[task]] if user in space.tasks]
            for task in self.trainers
        }
        bus_rate = min(gpu_class.site.bus_rate for gpu_class in space.classes)
        self._local_moves = {
            task: local_move_seconds(self.topology, trainer.work, trainer.weight_bytes / bus_rate)
            for task, trainer in self.trainers.items()
        }
        self.tiling = lru_cache(maxsize=16384)(self._tile)
        self._broadcast = lru_cache(maxsize=16384)(self._broadcast_rate)

    def regions(self, counts: Counts) -> int:
        return sum({1 << c.site.region for c, n in zip(self.space.classes, counts, strict=True) if n})

    def move_seconds(self, task: int, training: Training, users: Sequence[Tiling]) -> float:
        wants, nic_rate = 0, math.inf
        for user in users:
            wants, nic_rate = wants | user.regions, min(nic_rate, user.nic_rate)
        receiving = self.trainers[task].weight_bytes / nic_rate
        return max(self.crossing_seconds(training, wants), receiving) + self._local_moves[task]

    def crossing_seconds(self, training: Training, wants: int) -> float:
        """To bring its weights to some regions."""
        return sum([size / self._broadcast(regions, wants) for regions, size in training.holders.items()])

    def slowest_hop(self, counts: Counts) -> float:
        """The rate at which weights spread from any of some GPUs to all of them."""
        sites = [gpu_class.site for gpu_class, n in zip(self.space.classes, counts, strict=True) if n]
        rates = [self._broadcast((site.region,), self.regions(counts)) for site in sites[:1]]
        return min([*rates, *(site.nic_rate for site in sites)], default=math.inf)

    def _broadcast_rate(self, holders: tuple[int, ...], wants: int) -> float:
        regions = range(len(self.topology.regions))
        return broadcast_rate(
            self.topology, [r in holders for r in regions], [wants >> r & 1 for r in regions]
        )

    def _tile(self, work: Work, counts: Counts) -> Tiling | None:
        classes, seconds = self.space.classes, math.inf
        lines = {index: self.tiled.tiles(work, index, n, False).line for index, n in enumerate(counts) if n}
        # A class that would end nothing by the deadline is left out, which brings the deadline forward.
        while lines := {
            i: line for i, line in lines.items() if line.rate and line.lost < line.rate * seconds
        }:
            rate, lost = map(sum, zip(*lines.values(), strict=True))
            seconds, before = (work.sequences + lost) / rate, seconds
            if seconds == before:
                regions = sum({1 << classes[index].site.region for index in lines})
                return Tiling(
                    seconds, counts, regions, min([classes[index].site.nic_rate for index in lines])
                )
        return None
