"""Shares and layers, against trying them all."""

from itertools import product

import numpy as np
import pytest

from hetrl.backends.registry import evaluator_for
from hetrl.cost.hardware import find_hardware
from hetrl.cost.parallel import ParallelConfig
from hetrl.cost.replica_group import ReplicaGroup
from hetrl.solver.columns.shares import balanced_shares
from hetrl.solver.columns.tuning import balanced_layers
from hetrl.spec.load import load_cluster, load_workload
from tests.cases import workload

CLUSTER = {"nodes": [{"name": "a", "gpu": ["H100-SXM", "A100-SXM-40GB", "L4"]}]}


def evaluator(**job):
    return evaluator_for(load_cluster(CLUSTER), load_workload(workload(actor="Qwen/Qwen3-1.7B", **job)))


@pytest.mark.parametrize("task", ["rollout", "actor_train"])
@pytest.mark.parametrize(("prompts", "updates"), [(1, 1), (5, 1), (15, 4)])
def test_shares_are_as_good_as_the_best_of_all(task, prompts, updates):
    case = evaluator(prompts_per_step=prompts, updates_per_step=updates)
    cost, config = case.costs[task], ParallelConfig((1,), (28,), micro_batch=4)
    rows = [np.array([[gpu]]) for gpu in range(3)]
    groups = [
        ReplicaGroup(case.topology, cost, config, r, find_hardware(case.topology, r, (1,), 1)) for r in rows
    ]

    splits = (s for s in product(range(cost.sequences + 1), repeat=3) if sum(s) == cost.sequences)
    best = min(max(group.seconds(n) for group, n in zip(groups, split, strict=True) if n) for split in splits)
    shares = balanced_shares(groups, cost.sequences, may_drop=True)
    assert sum(share.sequences for share in shares) == cost.sequences
    assert max(share.group.seconds(share.largest) for share in shares) <= 1.01 * best


@pytest.mark.parametrize("memory_limit", [0.95, 0.55])
def test_layers_are_divided_as_well_as_memory_allows(memory_limit):
    case = evaluator()
    cost, hardware = (
        case.costs["actor_train"],
        find_hardware(case.topology, np.array([[2, 0, 1]]), (1, 1, 1), 1),
    )

    def slowest(layers):
        config = ParallelConfig((1, 1, 1), layers)
        fits = max(cost.utilization(config, hardware)) <= memory_limit
        return max(cost.stage_seconds(config, hardware)) if fits else np.inf

    best = min(slowest((a, b, 28 - a - b)) for a in range(1, 27) for b in range(1, 28 - a))
    assert slowest(
        balanced_layers(cost, ParallelConfig((1, 1, 1), ()), hardware, memory_limit)
    ) == pytest.approx(best)
    assert best < np.inf
