"""Every way to arrange a handful of GPUs as replicas, without telling like GPUs of a node apart."""

from collections.abc import Iterable, Iterator, Sequence
from itertools import combinations, pairwise, permutations, product
from operator import sub
from typing import NamedTuple

import numpy as np

from hetrl.cost.topology import Ints, Topology
from hetrl.cost.work import Work
from hetrl.solver.degrees import legal_widths


class Outline(NamedTuple):
    """One replica."""

    cut: tuple[tuple[int, ...], tuple[int, ...]]  # its stages' widths and layers
    places: tuple[int, ...]  # of each of its GPUs, stage by stage


class Places:
    """A place is the like GPUs of one node."""

    def __init__(self, topology: Topology) -> None:
        self.topology = topology
        found: dict[tuple[int, int], list[int]] = {}
        for gpu, key in enumerate(zip(topology.node_of.tolist(), topology.site_of.tolist(), strict=True)):
            found.setdefault(key, []).append(gpu)
        self.gpus = list(found.values())
        self.sizes = tuple(map(len, self.gpus))

    def name(self, units: Sequence[Sequence[Outline]]) -> list[Ints]:
        """The GPUs of each unit's replicas, as rows."""
        free = [iter(gpus) for gpus in self.gpus]
        return [
            np.array([[next(free[place]) for place in outline.places] for outline in unit]) for unit in units
        ]

    def counts(self, outlines: Iterable[Outline]) -> tuple[int, ...]:
        used = [place for outline in outlines for place in outline.places]
        return tuple(map(used.count, range(len(self.sizes))))

    def renamings(self) -> Ints:
        """A row for each way to swap GPUs inside their places, with each GPU's new number."""
        swaps = [sum(swapped, ()) for swapped in product(*map(permutations, self.gpus))]
        return np.array(swaps)[:, np.argsort(np.concatenate(self.gpus))]

    def outlines(self, work: Work) -> Iterator[Outline]:
        layers = work.model.layers
        for places in self._sequences(self.sizes):
            for widths in _widths(legal_widths(work, len(places)), len(places), layers):
                for cuts in combinations(range(1, layers), len(widths) - 1):
                    yield Outline((widths, tuple(b - a for a, b in pairwise([0, *cuts, layers]))), places)

    def arrangements(self, outlines: Sequence[Outline], most: int) -> Iterator[tuple[Outline, ...]]:
        """Of up to `most` replicas."""
        sized = [(outline, self.counts([outline])) for outline in outlines]

        def extend(
            options: list[tuple[Outline, tuple[int, ...]]], left: Sequence[int], most: int
        ) -> Iterator[tuple[Outline, ...]]:
            for index, (outline, counts) in enumerate(options):
                yield (outline,)
                rest = tuple(map(sub, left, counts))
                if most > 1 and sum(rest) >= len(outline.places):
                    fitting = [option for option in options[index:] if min(map(sub, rest, option[1])) >= 0]
                    yield from ((outline, *others) for others in extend(fitting, rest, most - 1))

        return extend(sorted(sized, key=lambda option: len(option[0].places)), self.sizes, most)

    def _sequences(self, left: tuple[int, ...]) -> Iterator[tuple[int, ...]]:
        for place in (place for place, count in enumerate(left) if count):
            yield (place,)
            fewer = (*left[:place], left[place] - 1, *left[place + 1 :])
            yield from ((place, *rest) for rest in self._sequences(fewer))


def _widths(legal: Sequence[int], gpus: int, stages: int) -> Iterator[tuple[int, ...]]:
    if not gpus:
        yield ()
    for width in (width for width in legal if width <= gpus and stages):
        yield from ((width, *rest) for rest in _widths(legal, gpus - width, stages - 1))
