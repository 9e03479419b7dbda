from random import Random

import pytest
from pytest import approx

from hetrl.backends.torch.engine.batch_partitioning import micro_batches, mini_batches, partition_batch
from hetrl.spec.plan import Replica


def replicas(*shares, **choices):
    return [Replica(sequences=n, stages=[{"gpus": ["a:0"], "layers": 1}], **choices) for n in shares]


def spread_lengths(count, seed=0):
    rng = Random(seed)
    return [1 + int(rng.expovariate(1 / 300)) for _ in range(count)]


@pytest.mark.parametrize("seed", range(30))
def test_each_update_is_divided_in_proportion_and_a_step_exactly_as_planned(seed):
    rng = Random(seed)
    shares = [rng.choice([1, 2, 7, 8, 40]) for _ in range(rng.randint(1, 6))]
    lengths, totals = spread_lengths(total := sum(shares), seed), [0] * len(shares)
    for chosen in mini_batches(total, rng.randint(1, min(total, 5))):
        parts = partition_batch(replicas(*shares), lengths, chosen, 300)
        assert sorted(index for part in parts for index in part) == list(chosen)
        assert list(map(len, parts)) == approx([share * len(chosen) / total for share in shares], abs=2.5)
        totals = [done + len(part) for done, part in zip(totals, parts, strict=True)]
    assert totals == shares


def test_the_longest_go_to_the_fastest_and_each_gets_its_planned_tokens():
    lengths, shares = spread_lengths(1000), (100, 600, 300)
    parts = [
        [lengths[index] for index in part]
        for part in partition_batch(replicas(*shares), lengths, range(1000), 300)
    ]
    assert max(parts[1]) == max(lengths) > max(parts[2]) > max(parts[0])
    assert list(map(sum, parts)) == approx([sum(lengths) * share / 1000 for share in shares], rel=0.01)


def test_a_replica_that_is_planned_more_tokens_gets_longer_sequences():
    lengths = spread_lengths(200)
    slow, fast = partition_batch(
        [*replicas(100, tokens=15000), *replicas(100, tokens=45000)], lengths, range(200), 300
    )
    assert sum(lengths[index] for index in fast) == approx(
        3 * sum(lengths[index] for index in slow), rel=0.03
    )


def test_like_replicas_share_the_longest():
    lengths = spread_lengths(400)
    parts = partition_batch(replicas(100, 100, 100, 100), lengths, range(400), 300)
    assert sorted(lengths[part[0]] for part in parts) == sorted(lengths)[-4:]


def test_replicas_that_gather_weights_together_make_as_many_passes():
    parts = [[0, 1, 2, 3, 4], [5]]
    room = [1] * 6, [9, 9]
    assert micro_batches(replicas(5, 1, micro_batch=2), parts, 0, *room) == [[0, 3], [1, 4], [2]]
    assert micro_batches(replicas(5, 1, micro_batch=2), parts, 1, *room) == [[5]]
    assert micro_batches(replicas(5, 1, micro_batch=2, sharding="full"), parts, 1, *room) == [[5], [], []]


@pytest.mark.parametrize("sharding", ["none", "full"])
@pytest.mark.parametrize("lengths", [spread_lengths(90), [2000] * 90])
def test_no_micro_batch_has_more_tokens_than_were_planned_for(sharding, lengths):
    own, budgets = replicas(60, 30, micro_batch=16, sharding=sharding), [3 * max(lengths), max(lengths)]
    parts = partition_batch(own, lengths, range(90), 300)
    found = [micro_batches(own, parts, index, lengths, budgets) for index in range(2)]
    for batches, part, budget in zip(found, parts, budgets, strict=True):
        assert sorted(index for batch in batches for index in batch) == sorted(part)
        assert max(sum(lengths[index] for index in batch) for batch in batches) <= budget
    assert sharding == "none" or len(found[0]) == len(found[1])
