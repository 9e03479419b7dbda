"""One layout that the exact programme may pick."""

from collections.abc import Hashable
from functools import cached_property

import numpy as np

from hetrl.cost.block import Block, Holdings
from hetrl.cost.layout import Layout, Share
from hetrl.cost.topology import Floats, Ints


class Column:
    """A layout with its GPUs renamed inside their places, which changes nothing between nodes."""

    def __init__(self, like: Layout, names: Ints | None = None) -> None:
        self.like, self._names = like, np.arange(len(like.topology.names)) if names is None else names
        self.holdings = Holdings(*np.array(like.holdings)[:, np.argsort(self._names)])
        self.used: Floats = np.sign(self.holdings.working)

    @cached_property
    def layout(self) -> Layout:
        topology, work = self.like.topology, self.like.work
        shares = [
            Share(Block(topology, work, b.shape, self._names[b.gpus], b.seats), n)
            for b, n in self.like.shares
        ]
        return Layout(topology, work, shares)

    @cached_property
    def slices(self) -> Hashable:
        """All that a weight move depends on."""
        return self.holdings.slice_key.tobytes(), self.like.copies.tobytes()
