"""What a response waits for, apart from the GPUs: its tools and its reward function."""

import math
from typing import NamedTuple, Self

from hetrl.spec.workload import Workload


class Waits(NamedTuple):
    """Seconds, for one response. Tools answer each of its turns, and the last answer ends it."""

    mean: float = 0.0
    longest: float = 0.0
    returns: float = 0.0  # the mean number of times that it goes on after a wait
    reward: float = 0.0

    @classmethod
    def of(cls, workload: Workload) -> Self:
        """The longest response has the most turns, and the slowest call among them."""
        turns, most = (workload.turns.mean, workload.turns.max) if workload.turns else (1, 1)
        call, slowest = (own.mean, own.max) if (own := workload.tool_seconds) else (0, 0)
        return cls(turns * call, (most - 1) * call + slowest, turns - 1, workload.reward_seconds or 0.0)


def with_waiting(busy: float, alone: float, waiting: float) -> float:
    """The time of a replica that is `busy` for so long, if one chain of its tokens also has `waiting`.

    The chain would take `alone` by itself. The rest of the work is spread over the whole time t, and slows
    the chain's steps as it goes, so t = waiting + alone / (1 - rest / t).
    """
    rest, both = max(0.0, busy - alone), busy + waiting
    return (both + math.sqrt(both**2 - 4 * rest * waiting)) / 2
