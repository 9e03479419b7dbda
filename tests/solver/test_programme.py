"""What a solver is believed about."""

import math
from random import Random

import pytest
from pytest import approx

from hetrl.solver.budget import Budget
from hetrl.solver.ilp.programme import Programme, add_up, value


def split_evenly(programme):
    """How far 50 items miss halving six weights at once. Coming near is easy, and a proof is not."""
    rng, taken, misses = Random(0), [programme.flag() for _ in range(50)], []
    for _ in range(6):
        weights, over, under = [rng.randrange(100) for _ in taken], programme.number(), programme.number()
        total = add_up(weight * flag for weight, flag in zip(weights, taken, strict=True))
        programme.require(total + under - over == sum(weights) // 2)
        misses += [over, under]
    return add_up(misses)


@pytest.mark.parametrize("backend", ["highs", "cbc"])
def test_a_solution_at_the_time_limit_is_not_its_own_bound(backend):
    budget = Budget(2.0)
    programme = Programme(backend, budget)
    miss = split_evenly(programme)
    with budget.phase("solving"):
        found = programme.solve(miss, gap=0)
    assert programme.bound < (value(miss) if found else 1)


@pytest.mark.parametrize("backend", ["highs", "cbc"])
def test_a_finished_run_proves_its_answer_or_that_there_is_none(backend):
    programme = Programme(backend, Budget(600))
    count = programme.whole(9)
    programme.require(2 * count >= 5)
    assert programme.solve(count, gap=0)
    assert (value(count), programme.bound) == approx((3, 3))
    programme.require(2 * count <= 5)
    assert not programme.solve(count, gap=0)
    assert programme.bound == math.inf


def test_an_interrupt_reaches_a_solver_that_has_no_time_limit():
    solving = []

    def interrupt(_):
        solving.append(True)
        if len(solving) == 12:  # once for each constraint, and then while it waits
            raise KeyboardInterrupt

    programme = Programme("highs", Budget(report=interrupt))
    miss = split_evenly(programme)
    with pytest.raises(KeyboardInterrupt):
        programme.solve(miss, gap=0)
    assert programme.bound < 1
