"""Replicas of any speed, which load late and are lost, never get a prompt trained on twice or too late."""

from collections import Counter
from itertools import pairwise
from random import Random
from types import SimpleNamespace

import pytest

from hetrl.backends.torch.engine.ledger import Ledger

PROMPTS, GROUP, STEPS, SHARES = 4, 3, 12, (7, 3, 2)


def plan(staleness):
    workload = SimpleNamespace(prompts_per_step=PROMPTS, responses_per_prompt=GROUP, staleness=staleness)
    replicas = [SimpleNamespace(sequences=share) for share in SHARES]
    return SimpleNamespace(workload=workload, tasks={"rollout": SimpleNamespace(replicas=replicas)})


def simulate(staleness, seed, losses=0.0, resumes=0.0, speeds=(0.9, 0.3, 0.05)):
    """Gives each step's sequences with the replica and the version that made each."""
    rng, ledger, steps = Random(seed), Ledger(plan(staleness), 0, STEPS), []
    versions, work, away = [0, 0, 0], [{}, {}, {}], set()
    for _ in range(100_000):
        replica = rng.randrange(3)
        if rng.random() < losses:
            away ^= {replica}
            ledger.give_back(replica)
            work[replica] = {}
        if replica not in away:
            versions[replica] = ledger.steps_done if rng.random() < 0.3 else versions[replica]
            given = ledger.assign(replica, versions[replica], 6, away)
            work[replica] |= dict.fromkeys(given, (replica, versions[replica]))
            ended = [own for own in work[replica] if rng.random() < speeds[replica]]
            ledger.finish(replica, {own: work[replica].pop(own) for own in ended})
        if ledger.next_positions() and rng.random() < 0.5:
            steps.append(dict(zip(*ledger.take(), strict=True)))
            if len(steps) == STEPS:
                return steps
            if rng.random() < resumes:
                ledger, work = Ledger(plan(staleness), len(steps), STEPS, ledger.skipped), [{}, {}, {}]
    raise AssertionError("it is stuck")


@pytest.mark.parametrize("staleness", [0, 1, 2, 4])
@pytest.mark.parametrize("seed", range(8))
def test_each_prompt_is_trained_on_once_whole_and_in_time(staleness, seed):
    steps = simulate(staleness, seed, losses=0.03 * (seed % 2), resumes=0.3 * (seed % 4 > 1))
    assert sorted(own for step in steps for own in step) == [*range(STEPS * PROMPTS * GROUP)]
    for done, step in enumerate(steps):
        assert set(Counter(own // GROUP for own in step).values()) == {GROUP}
        assert all(done - version <= staleness for _, version in step.values())


@pytest.mark.parametrize("staleness", [0, 1])
def test_with_a_barrier_the_steps_and_the_shares_are_the_planned_ones(staleness):
    for done, step in enumerate(simulate(staleness, 0)):
        assert list(step) == [*range(12 * done, 12 * done + 12)]
        assert [replica for replica, _ in step.values()] == [0] * 7 + [1] * 3 + [2] * 2


def test_without_one_the_fast_replica_does_more_and_slow_responses_are_overtaken():
    steps = simulate(4, 0, speeds=(0.05, 0.3, 0.9))
    made = Counter(replica for step in steps for replica, _ in step.values())
    assert made[2] > 2 * made[0]
    assert any(max(early) > min(late) for early, late in pairwise(steps))
