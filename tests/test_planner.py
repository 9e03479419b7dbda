"""The library's calls: limits, repeats, refusals and stored plans."""

import json
import re
import subprocess
import sys
from pathlib import Path

import pytest

import hetrl
from tests.cases import cluster, random_case, workload

CASE = random_case(3)
FIXTURES = Path(__file__).parent / "fixtures"


def test_a_seed_and_a_number_of_evaluations_repeat_exactly():
    first, second = (hetrl.plan(*CASE, evaluations=90, seed=7) for _ in range(2))
    assert (first.tasks, first.estimate) == (second.tasks, second.estimate)
    assert first.search.evaluations == second.search.evaluations == 90


@pytest.mark.parametrize(
    ("limit", "stopped"), [({"time_limit_seconds": 0.001}, "time limit"), ({"evaluations": 1}, "evaluations")]
)
def test_the_tightest_limit_still_gives_a_plan(limit, stopped):
    plan = hetrl.plan(*CASE, **limit)
    assert plan.search.stopped == stopped
    assert plan.estimate.fits != "no"


def test_a_small_space_converges_long_before_a_large_budget_is_spent():
    search = hetrl.plan(cluster(("a", 2)), workload(), evaluations=10**8).search
    assert search.stopped == "converged"
    assert search.evaluations < 50_000


def test_an_interrupt_returns_the_best_so_far():
    seen = []

    def interrupt(progress):
        seen.append(progress.step_seconds)
        if progress.evaluations > 20:
            raise KeyboardInterrupt

    plan = hetrl.plan(*CASE, progress=interrupt)
    assert plan.search.stopped == "interrupted"
    assert plan.estimate.step_seconds <= seen[-1] * (1 + 1e-9)


@pytest.mark.parametrize(
    "option",
    [{"solver": "best"}, {"evaluations": 0}, {"time_limit_seconds": float("nan")}, {"engine": "trl"}],
)
def test_a_bad_option_is_named(option):
    with pytest.raises(hetrl.InputError) as caught:
        hetrl.plan(*CASE, **option)
    assert [caught.value.field] == list(option)


def test_a_cluster_with_no_gpu_for_the_precision_is_a_mistake():
    with pytest.raises(hetrl.InputError, match=r"precision: .*use fp16"):
        hetrl.plan({"nodes": [{"name": "a", "gpu": "T4", "gpus": 4}]}, workload())


def refusal(nodes, job):
    with pytest.raises(hetrl.NoFitError) as caught:
        hetrl.plan(nodes, job, evaluations=50)
    message = str(caught.value)
    assert re.search(
        r"(rollout|actor_train) needs [\d.,]+ GiB on .* which has [\d.,]+ GiB; the largest term is \w",
        message,
    )
    return message


def test_the_host_memory_that_a_refusal_asks_for_is_enough():
    def nodes(gib):
        return cluster(("a", 2, {"host_memory_gib": gib}), memory_gib=24)

    job = workload(actor="Qwen/Qwen3-4B")
    gib = int(re.search(r"host_memory_gib: (\d+)", refusal(nodes(4), job))[1])
    assert hetrl.plan(nodes(gib), job, evaluations=50).estimate.fits == "yes"
    refusal(nodes(gib // 2), job)


def test_the_nodes_that_a_refusal_asks_for_are_enough():
    job = workload(actor="Qwen/Qwen3-32B")
    host = {"host_memory_gib": 64}
    more = int(re.search(r"(\d+) more nodes like a", refusal(cluster(("a", 1, host)), job))[1])
    assert (
        hetrl.plan(cluster(("a", 1, host | {"count": 1 + more})), job, evaluations=50).estimate.fits == "yes"
    )


def test_the_length_that_a_refusal_asks_for_is_short_enough():
    nodes = cluster(("a", 1), memory_gib=16)
    longest = int(re.search(r"at most (\d+)", refusal(nodes, workload(response_tokens=100_000)))[1])
    assert hetrl.plan(nodes, workload(response_tokens=longest), evaluations=50).estimate.fits == "yes"


def test_a_baseline_with_no_plan_of_its_kind_says_why():
    with pytest.raises(hetrl.NoFitError, match="two sets of GPUs"):
        hetrl.plan(cluster(("a", 1)), workload(), solver="split")


def contains(opened, stored):
    if isinstance(stored, dict):
        return all(key in opened and contains(opened[key], value) for key, value in stored.items())
    if isinstance(stored, list):
        return len(opened) == len(stored) and all(map(contains, opened, stored))
    return opened == stored


@pytest.mark.parametrize("name", ["plan-v1.json", "plan-verl-v1.json", "plan-profiled-v1.json"])
def test_a_stored_version_1_plan_opens_whole(name):
    stored = json.loads((FIXTURES / name).read_text())
    opened = hetrl.evaluate(FIXTURES / name).to_dict()
    assert opened["estimate"].keys() >= stored.pop("estimate").keys()
    assert contains(opened, stored)


def test_stored_version_1_specs_open_whole():
    stored = json.loads((FIXTURES / "plan-v1.json").read_text())
    plan = hetrl.plan(FIXTURES / "cluster-v1.yaml", FIXTURES / "workload-v1.yaml", evaluations=1).to_dict()
    assert contains(plan, {key: stored[key] for key in ("cluster", "workload")})


def test_importing_the_package_is_light():
    code = "import sys, hetrl; print(*{'numpy', 'fastapi', 'pydantic'} & set(sys.modules))"
    assert subprocess.run([sys.executable, "-c", code], capture_output=True, check=True).stdout.strip() == b""
