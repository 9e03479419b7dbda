from itertools import combinations
from statistics import median

import pytest

from hetrl.profiler.live.measurements import TRIALS, trial_rates

RATE, LEAST_SECONDS = 2000, 0.1

# The seconds that an amount takes. Each has the same rate in the long run, and another over a short one.
WORK = {
    "a quota that allows a burst": lambda amount: max(amount / (4 * RATE), (amount - 8) / RATE),
    "a link with a latency": lambda amount: 0.004 + amount / RATE,
}


def measure(seconds, stalls):
    """With the seconds of every round."""
    rounds = []

    def timed(amount):
        rounds.append(seconds(amount) + stalls.get(len(rounds), 0.0))
        return rounds[-1]

    return trial_rates(timed, 1, LEAST_SECONDS), rounds


@pytest.mark.parametrize("work", WORK)
@pytest.mark.parametrize("stall", [0.03, 0.06, 0.1, 2.0])
def test_stalls_in_any_two_rounds_leave_the_rate_as_it_is(work, stall):
    for stalled in combinations(range(16), 2):
        rates, _ = measure(WORK[work], dict.fromkeys(stalled, stall))
        assert len(rates) == TRIALS
        assert median(rates) == pytest.approx(RATE, rel=0.1), stalled


@pytest.mark.parametrize("work", WORK)
def test_steady_work_has_one_set_of_trials(work):
    _, rounds = measure(WORK[work], {})
    assert sum(seconds >= LEAST_SECONDS for seconds in rounds) == 1 + TRIALS
    assert max(rounds) < 1.5 * LEAST_SECONDS


def test_work_that_is_slower_than_a_trial_is_not_multiplied():
    rates, rounds = measure(lambda amount: 4.0 * amount, {})
    assert rates == [0.25] * TRIALS
    assert len(rounds) == 2 + TRIALS
