"""Where a mix of training replicas must keep its layers, on a cluster of two regions.

A region's GPUs can only compute so many of a replica's layers in the time, so the rest are in the other.
Replicas that cross at different layers leave some in both, and those sync gradients over the link.
"""

from collections.abc import Sequence

import numpy as np

from hetrl.cost.topology import Floats
from hetrl.solver.ideal import ideal
from hetrl.solver.ilp.patterns import Counts, Patterns

# The times that are tried, over the least. Each range is given the overlap of its end.
_SLOWER = np.array([1, 1.002, 1.005, 1.01, 1.02, 1.035, 1.05, 1.08, 1.12, 1.2, 1.5, 2, 4, 16])


class Sides:
    def __init__(self, patterns: Patterns) -> None:
        kinds, work, topology = patterns.kinds, patterns.work, patterns.kinds.topology
        self._deadlines, self._sequences = patterns.deadlines, work.sequences
        # Sequences a second through all layers, by kind and region.
        self.speeds = np.zeros((len(kinds.all), 2))
        for index, kind in enumerate(kinds.all):
            site = kinds.classes[kind.classes[0]].site
            self.speeds[index, site.region] = 1 / (work.model.layers * ideal(work, site, 1).layer)
        gradients = work.updates * work.gradient_bytes * work.model.layers * min(work.model.layer_parameters)
        route = topology.routes[0][1]
        self._sync_seconds = gradients / (route.rate * (1 if route.shared else len(topology.machines)))

    @staticmethod
    def known(patterns: Patterns) -> bool:
        """Whether its kinds are the GPUs of one site each, in two regions."""
        kinds = patterns.kinds
        return len(kinds.topology.regions) == 2 and len(kinds.all) == len(kinds.topology.sites) == len(
            kinds.classes
        )

    def with_sync(
        self, seconds: float, replicas: Sequence[Counts], rates: Floats, plain: Sequence[bool]
    ) -> float:
        """For replicas that need `seconds` to compute. Only `plain` ones are known to hold whole layers."""
        if sum(plain) < 2:
            return seconds
        ends = seconds * _SLOWER[1:]
        most = ends * rates[:, np.minimum(np.searchsorted(self._deadlines, ends), len(self._deadlines) - 1)]
        shares = np.maximum(1, self._sequences - (most.sum(axis=0) - most))
        # The most of its layers that each has in each region, by replica, region and time.
        parts = np.minimum(1, (np.array(replicas) @ self.speeds)[..., None] * (ends / shares)[:, None])[
            list(plain)
        ]
        overlap = np.append(np.maximum(0, 1 - parts.min(axis=0).sum(axis=0)), 0)
        return float((seconds * _SLOWER + self._sync_seconds * overlap).min())
