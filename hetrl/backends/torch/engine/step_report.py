"""What workers tell the driver."""

from typing import NamedTuple

from hetrl.backends.torch.engine.batch import Episode
from hetrl.spec.workload import Task

WEIGHT_MOVE = "weight_move"


class StepReport(NamedTuple):
    """Times count from the barrier that starts the step."""

    spans: dict[Task | str, tuple[float, float]]
    figures: dict[str, float]  # of the learning. Ranks that have one agree on it.
    peak_bytes: int | None  # of its GPU
    weight_bytes: int = 0  # that its syncs brought from other nodes


class ReplicaNews(NamedTuple):
    """From a decoupled rollout replica."""

    episodes: dict[int, Episode]  # by the number of each sequence in the run
    seconds: dict[int, float]  # each one's share of the replica's time
    version: int  # of its weights
    load_seconds: float  # that those took
    ticks: int | None  # of its progress; None while it is paused
