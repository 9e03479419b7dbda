"""What a solver is believed about."""

import math
from random import Random

import pytest
from pytest import approx

from hetrl.solver.budget import Budget
from hetrl.solver.ilp.mip import Mip


def split_evenly(programme):
    """How far 50 items miss halving six weights at once. Coming near is easy, and a proof is not."""
    rng, taken, misses = Random(0), [programme.add_binary() for _ in range(50)], []
    for _ in range(6):
        weights, over, under = [rng.randrange(100) for _ in taken], programme.add_var(), programme.add_var()
        total = sum(weight * flag for weight, flag in zip(weights, taken, strict=True))
        programme.constrain(total + under - over == sum(weights) // 2)
        misses += [over, under]
    return sum(misses)


@pytest.mark.parametrize("backend", ["highs", "cbc"])
def test_a_solution_at_the_time_limit_is_not_its_own_bound(backend):
    budget = Budget(2.0)
    programme = Mip(backend, budget, gap=0)
    miss = split_evenly(programme)
    with budget.phase("solving"):
        found = programme.solve(miss)
    assert programme.bound < (miss.value() if found else 1)


@pytest.mark.parametrize("backend", ["highs", "cbc"])
def test_a_finished_run_proves_its_answer_or_that_there_is_none(backend):
    programme = Mip(backend, Budget(600), gap=0)
    count = programme.add_var(9, integer=True)
    programme.constrain(2 * count >= 5)
    assert programme.solve(count)
    assert (count.value(), programme.bound) == approx((3, 3))
    programme.constrain(2 * count <= 5)
    assert not programme.solve(count)
    assert programme.bound == math.inf


def test_an_interrupt_reaches_a_solver_that_has_no_time_limit():
    solving = []

    def interrupt(_):
        solving.append(True)
        if len(solving) == 12:  # once for each constraint, and then while it waits
            raise KeyboardInterrupt

    programme = Mip("highs", Budget(report=interrupt), gap=0)
    miss = split_evenly(programme)
    programme.constrain(miss <= 0.5)
    with pytest.raises(KeyboardInterrupt):
        programme.solve(miss)
    assert programme.bound < 1
