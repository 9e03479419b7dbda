"""How much work a probe's trial is given, so that it lasts long enough to be believed."""

import math
from collections.abc import Callable
from statistics import median

TRIALS = 5
_HEADROOM, _MOST_GROWTH = 1.2, 16.0


def trial_rates(timed: Callable[[int], float], amount: int, least_seconds: float) -> list[float]:
    """Each trial's amount a second. `timed` does that much work, and gives the seconds that it took.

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
