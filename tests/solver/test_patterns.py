"""No real replica is quicker than its pattern says. The counting programme's bound rests on that."""

import math
from functools import cache
from random import Random

import numpy as np
import pytest

from hetrl.cost.block import Block
from hetrl.cost.constants import SAFE_MEMORY_SHARE
from hetrl.cost.layout import Layout, Share
from hetrl.cost.shape import find_seats
from hetrl.solver.budget import Budget
from hetrl.solver.classes import Classes
from hetrl.solver.degrees import legal_widths
from hetrl.solver.ilp.kinds import Kinds
from hetrl.solver.ilp.large import LargeReplicas
from hetrl.solver.ilp.patterns import Patterns
from hetrl.solver.job import read_job
from hetrl.solver.tuning import Given, tune
from tests.cases import random_case

SEEDS = range(1, 5)
REPLICAS = 300
DEADLINES = np.geomspace(1e-2, 1e6, 200)


@cache
def job(seed):
    evaluator = read_job(*random_case(seed))
    return evaluator, Kinds(evaluator.topology, Classes(evaluator.topology).all)


def random_block(rng, topology, work, most):
    """Of like replicas on up to `most` GPUs each, tuned, and mostly on neighbouring GPUs."""
    size = rng.randint(1, min(most, len(topology.names)))
    widths = []
    while sum(widths) < size and len(widths) < work.model.layers:
        legal = legal_widths(work, size - sum(widths))
        widths.append(rng.choice([1, widths[-1] if widths and widths[-1] in legal else rng.choice(legal)]))
    size = sum(widths)
    copies = 1 if work.kind == "rollout" else rng.randint(1, min(work.sequences, len(topology.names) // size))
    gpus = np.roll(np.arange(len(topology.names)), rng.randrange(len(topology.names)))[: copies * size]
    gpus = np.array(rng.sample(gpus.tolist(), len(gpus))) if rng.random() < 0.3 else gpus
    gpus, streamed = gpus.reshape(copies, size), rng.random() < 0.2
    given = Given(weights_on_cpu=streamed)
    if work.kind != "rollout":
        sharding = rng.choice(["optimizer" if work.kind == "train" else "none", "full"])
        given = given._replace(
            sharding=sharding,
            shard_size=1 if sharding == "none" else copies,
            sequence_parallel=rng.choice([1, math.gcd(*widths)]),
            optimizer_on_cpu=work.kind == "train" and rng.random() < 0.3,
        )
    seats = find_seats(topology, gpus, tuple(widths), copies if given.sharding == "full" else 1)
    share = math.ceil(work.sequences / copies / rng.choice([1, 1, 3, 20]))
    excess, _, shape = tune(work, tuple(widths), seats, given, share, SAFE_MEMORY_SHARE)
    return None if excess else (Block(topology, work, shape.trimmed(share, work.updates), gpus, seats), share)


def replicas(seed, work, most):
    """The first replica of each block: its GPUs of each kind, its block, its rate and its deadline."""
    (evaluator, kinds), rng = job(seed), Random(seed)
    kind_of = {gpu: kinds.of_class[i] for i, pool in enumerate(kinds.classes) for gpu in pool.gpus.tolist()}
    for block, share in filter(
        None, (random_block(rng, evaluator.topology, work, most) for _ in range(REPLICAS))
    ):
        counts = np.bincount([kind_of[gpu] for gpu in block.gpus[0].tolist()], minlength=len(kinds.all))
        seconds = block.busy_seconds(share)
        if work.tied and len(block.regions) > 1:  # its pattern may include the sync of its embeddings
            seconds = Layout(block.topology, work, [Share(block, share * block.count)]).seconds
        yield tuple(counts.tolist()), block, share / seconds, int(np.searchsorted(DEADLINES, seconds))


@pytest.mark.parametrize("task", ["rollout", "actor_train"])
@pytest.mark.parametrize("seed", SEEDS)
def test_a_small_replica_is_within_its_pattern(seed, task):
    evaluator, kinds = job(seed)
    work = evaluator.works[task]
    listed = Patterns(work, kinds, SAFE_MEMORY_SHARE, DEADLINES, Budget()).listed
    shares = []
    for counts, block, rate, deadline in replicas(seed, work, max(sum(p.counts) for p in listed)):
        own = [p.rates[deadline] for p in listed if p.counts == counts and p.group <= block.count]
        shares.append(rate / max(own))
    assert 0.7 < max(shares) <= 1 + 1e-9


@pytest.mark.parametrize("task", ["rollout", "actor_train"])
@pytest.mark.parametrize("seed", SEEDS)
def test_a_large_replica_is_within_the_rates_of_its_gpus(seed, task):
    evaluator, kinds = job(seed)
    work = evaluator.works[task]
    large = LargeReplicas(work, kinds, SAFE_MEMORY_SHARE, 2, Budget())
    rates = large.rollout_rates(DEADLINES, 0.0) if task == "rollout" else large.pass_rates(DEADLINES)
    found = [entry for entry in replicas(seed, work, 16) if sum(entry[0]) >= 2]
    assert 0.3 < max(rate / (counts @ rates[:, deadline]) for counts, _, rate, deadline in found) <= 1 + 1e-9
