"""The floor, where the best plan is known."""

import pytest
from pytest import approx

import hetrl
from tests.cases import cluster, workload
from tests.cost.figures import SLOW_ARITHMETIC, SLOW_MEMORY


@pytest.mark.parametrize("mode", ["sync", "async"])
def test_it_is_met_where_only_arithmetic_counts(mode):
    nodes = cluster(("a", 2), ("b", 1, {"gpu": "double"}), **SLOW_ARITHMETIC)
    nodes["gpu_types"]["double"] = nodes["gpu_types"]["round"] | {"tflops": 0.02}
    plan = hetrl.plan(nodes, workload(mode=mode, prompts_per_step=2048), evaluations=50)
    assert 0 <= plan.search.gap < 0.005


def test_it_gives_each_type_the_work_that_suits_it():
    nodes = cluster(("a", 1), ("b", 1, {"gpu": "reader"}), tflops=1000, memory_gbyte_s=100)
    nodes["gpu_types"]["reader"] = {"tflops": 10, "memory_gib": 40, "memory_gbyte_s": 10_000}

    def bound(mode):
        job = workload(mode=mode, prompts_per_step=4096, response_tokens=8192)
        return hetrl.plan(nodes, job, solver="uniform").search.lower_bound_seconds

    assert bound("async") < 0.95 * bound("sync")


def test_it_waits_for_the_longest_response():
    job = workload(prompts_per_step=1, prompt_tokens=1, response_tokens={"mean": 2, "max": 4000})
    plan = hetrl.plan(cluster(("a", 1), **SLOW_MEMORY), job, evaluations=10)
    assert plan.search.lower_bound_seconds == approx(plan.estimate.tasks["rollout"].seconds, rel=0.02)


def test_evaluate_renews_it_for_an_edited_plan():
    plan = hetrl.plan(cluster(("a", 2), **SLOW_ARITHMETIC), workload(), evaluations=10).to_dict()
    plan["cluster"]["gpu_types"]["round"]["tflops"] *= 2
    renewed = hetrl.evaluate(plan)
    assert renewed.search.lower_bound_seconds == approx(plan["search"]["lower_bound_seconds"] / 2, rel=0.01)
    assert renewed.search.gap == 1 - renewed.search.lower_bound_seconds / renewed.estimate.step_seconds
