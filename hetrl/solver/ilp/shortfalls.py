"""Under-estimates of a weight move's time on the network, each linear in what the two layouts hold."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from hetrl.cost.layout import Layout
from hetrl.cost.spread import ROUNDING, by_region, layer_bytes
from hetrl.cost.topology import Floats, Topology
from hetrl.cost.transfers import inward_rate
from hetrl.cost.work import Work


class Shortfall(NamedTuple):
    """All three are by place and layer. Each layer takes as long as the place that lacks it most."""

    seconds: Floats
    wanted: Callable[[Layout], Floats]
    held: Callable[[Layout], Floats]


def shortfalls(topology: Topology, work: Work) -> list[Shortfall]:
    """Into each node, out of the others, and into a region."""
    sizes, rates = layer_bytes(work), topology.nic_rate
    if len(rates) == 1:
        return []
    found = [_into(node, sizes / rate) for node, rate in enumerate(rates)]
    found.append(
        Shortfall(sizes / (rates.sum() - rates)[:, None], _parts, lambda layout: np.sign(layout.copies))
    )
    if len(topology.regions) > 1:
        inward = [[inward_rate(topology, region)] for region in range(len(topology.regions))]
        found.append(Shortfall(sizes / inward, _whole, _whole))
    return found


def _into(node: int, seconds: Floats) -> Shortfall:
    def parts(layout: Layout) -> Floats:
        return _parts(layout)[node : node + 1]

    return Shortfall(seconds[None], parts, parts)


def _parts(layout: Layout) -> Floats:
    return np.minimum(layout.copies, 1)


def _whole(layout: Layout) -> Floats:
    return np.where(by_region(layout.topology, _parts(layout)) >= 1 - ROUNDING, 1.0, 0.0)
