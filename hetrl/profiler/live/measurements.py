"""The results of probes, and the timing loop that sizes their trials."""

import math
from collections.abc import Callable, Mapping, Sequence
from statistics import median, quantiles
from typing import NamedTuple, Self

TRIALS = 5
_HEADROOM, _MOST_GROWTH = 1.2, 16.0


class Sample(NamedTuple):
    median: float
    spread: float  # the range of the middle half of the trials, over their median

    @classmethod
    def of(cls, trials: Sequence[float]) -> Self:
        low, median, high = quantiles(trials, method="inclusive")
        return cls(median, (high - low) / median)


Figures = Mapping[str, Sample]
"""Samples, by a name that includes the unit."""


class GpuRef(NamedTuple):
    node: str
    gpu: int

    def __str__(self) -> str:
        return f"{self.node}:{self.gpu}"


class SmiGpu(NamedTuple):
    """A GPU as nvidia-smi lists it, which needs no CUDA context. Figures that it does not give are 0."""

    ids: tuple[str, str]  # its index and its UUID
    name: str
    memory_gib: float
    used_gib: float
    load: float

    @property
    def busy(self) -> bool:
        """Whether another job is using it. A desktop's display takes a little memory and load."""
        return self.used_gib > 0.1 * self.memory_gib or self.load >= 0.2


class HostInfo(NamedTuple):
    host_name: str
    cores: int
    memory_gib: float
    cards: Sequence[SmiGpu]
    rdma: str = ""  # the kind of its RDMA network, if it has one

    def card(self, gpu_id: str) -> SmiGpu | None:
        return next((card for card in self.cards if gpu_id in card.ids), None)


class DeviceInfo(NamedTuple):
    """A GPU as PyTorch sees it, or the CPU that stands in for one."""

    name: str
    cuda: bool
    memory_gib: float
    bf16: bool


class LinkSpeed(NamedTuple):
    """Measured bandwidth and latency between two nodes, or of several pairs at once."""

    gbps: Sample  # in the slower direction
    latency_ms: Sample  # one way
    least_latency_ms: float


def best_gbps(routes: Mapping[str, LinkSpeed | None]) -> float:
    return max((route.gbps.median for route in routes.values() if route), default=0.0)


def rounded(figure: float) -> float:
    """Round to three significant digits."""
    return float(f"{figure:.3g}")


def trial_rates(timed: Callable[[int], float], amount: int, least_seconds: float) -> list[float]:
    """Return each trial's rate. `timed` does the given amount of work, and returns its seconds.

    The amount grows until a round lasts `least_seconds`, which is also the warm-up. A stall can make a small
    round last that long, so the trials must bear it out: short ones would measure a burst or a latency.
    """
    timed(amount)
    while True:
        if (seconds := timed(amount)) >= least_seconds:
            trials = [timed(amount) for _ in range(TRIALS)]
            if (seconds := median(trials)) >= least_seconds / 2:
                return [amount / each for each in trials]
        amount = math.ceil(amount * min(_MOST_GROWTH, _HEADROOM * least_seconds / seconds))
