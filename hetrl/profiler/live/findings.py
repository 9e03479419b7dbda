"""What the probes give back."""

from collections.abc import Mapping, Sequence
from statistics import quantiles
from typing import NamedTuple, Self


class Sample(NamedTuple):
    median: float
    spread: float  # the range of the middle half of the trials, over their median

    @classmethod
    def of(cls, trials: Sequence[float]) -> Self:
        low, median, high = quantiles(trials, method="inclusive")
        return cls(median, (high - low) / median)


Figures = Mapping[str, Sample]
"""By a name that carries the unit."""


class Place(NamedTuple):
    node: str
    gpu: int

    def __str__(self) -> str:
        return f"{self.node}:{self.gpu}"


class Card(NamedTuple):
    """A GPU as nvidia-smi lists it, which needs no CUDA context. Figures that it does not give are 0."""

    ids: tuple[str, str]  # its index and its UUID
    name: str
    memory_gib: float
    used_gib: float
    load: float

    @property
    def busy(self) -> bool:
        """A desktop's screen takes a little of both."""
        return self.used_gib > 0.1 * self.memory_gib or self.load >= 0.2


class Computer(NamedTuple):
    host_name: str
    cores: int
    memory_gib: float
    cards: Sequence[Card]

    def card(self, gpu_id: str) -> Card | None:
        return next((card for card in self.cards if gpu_id in card.ids), None)


class Processor(NamedTuple):
    """A GPU as PyTorch sees it, or the CPU that stands in for one."""

    name: str
    cuda: bool
    memory_gib: float
    bf16: bool


class Route(NamedTuple):
    """Between two nodes, or between several pairs at once."""

    gbps: Sample  # in the slower direction
    latency_ms: Sample  # one way
    least_latency_ms: float


def best_gbps(routes: Mapping[str, Route | None]) -> float:
    return max((route.gbps.median for route in routes.values() if route), default=0.0)


def rounded(figure: float) -> float:
    """To the digits that a probe can vouch for."""
    return float(f"{figure:.3g}")
