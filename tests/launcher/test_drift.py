"""When a run's steps have changed enough for another plan to repay its restart."""

import pytest

import hetrl
from hetrl.launcher import drift
from hetrl.launcher.drift import DriftWatch
from hetrl.launcher.recovery import replanned
from hetrl.nodes.matching import LABEL, LiveNode
from hetrl.spec.load import load_cluster
from hetrl.spec.metrics import StepRecord, placement_digest
from tests.cases import cluster, link, workload

NODES = cluster(("a", 1, {"region": "x"}), ("b", 1, {"region": "y"}), links=[link("x", "y", 0.45)], tflops=20)
JOB = workload(mode="async", precision="fp16", prompt_tokens=16, response_tokens={"mean": 300, "max": 1000})


@pytest.fixture(scope="module")
def plan():
    found = hetrl.plan(NODES, JOB, evaluations=20)
    assert len(found.estimate.peak_memory_gib) == 1  # the link is too slow for so short a step
    return found


@pytest.fixture(autouse=True)
def free(monkeypatch, plan):
    """Each node's GPUs, and how many of them no run holds."""
    found = {name: (1, int(f"{name}:0" not in plan.estimate.peak_memory_gib)) for name in "ab"}
    monkeypatch.setattr(
        drift,
        "live_nodes",
        lambda: [LiveNode(n, "", "", {LABEL: n}, *own, own[1]) for n, own in found.items()],
    )
    return found


def record(plan, mean):
    """A step that takes what the cost model says, at this mean length."""
    typed = plan.to_dict()
    typed["workload"]["response_tokens"]["mean"] = mean
    estimate = hetrl.evaluate(typed).estimate
    return StepRecord(
        **dict.fromkeys(("step", "reward", "policy_loss", "actor_gradient_norm", "rollout_weights_step"), 1),
        **dict.fromkeys(("prompt_tokens_mean", "prompt_tokens_max"), 16),
        response_tokens_mean=mean,
        response_tokens_max=1000,
        step_seconds=estimate.step_seconds,
        task_seconds={task: own.seconds for task, own in estimate.tasks.items()},
        weight_move_seconds=sum(own.seconds for own in estimate.transfers),
        warm_up=False,
        device="cuda",
        precision="fp16",
        placement=placement_digest(plan.tasks),
    )


def watch(plan, *means, earlier=(), given=None):
    found = DriftWatch(
        plan,
        load_cluster(given or plan.cluster),
        [record(plan, mean) for mean in earlier],
        restart_seconds=60,
    )
    for mean in means:
        found.add(record(plan, mean))
    return found


def test_responses_that_triple_get_a_plan_that_uses_the_far_node_and_keeps_their_cap(plan):
    switch = watch(plan, *[300] * 3, *[900] * 3).better_plan(steps_left=500)
    assert len(switch.plan.estimate.peak_memory_gib) == 2
    assert (switch.plan.workload.response.mean, switch.plan.workload.response.max) == (900, 1000)
    assert "repays a restart of 60" in switch.reason
    assert not watch(switch.plan, *[900] * 9).better_plan(steps_left=500)


def test_responses_that_were_long_from_the_first_step_get_that_plan_too(plan):
    switch = watch(plan, *[900] * 6).better_plan(steps_left=500)
    assert len(switch.plan.estimate.peak_memory_gib) == 2
    assert "Responses have 900 tokens, not 300" in switch.reason


def test_a_run_that_resumes_remembers_what_its_steps_were(plan):
    assert "Steps have gone" in watch(plan, *[900] * 3, earlier=[300] * 3).better_plan(steps_left=500).reason


@pytest.mark.parametrize(
    ("means", "steps_left"),
    [([300] * 3 + [900] * 3, 8), ([300] * 3 + [340] * 3, 500), ([300] * 5 + [900], 500)],
)
def test_the_plan_stays_near_the_end_and_through_a_small_change_or_one_odd_step(plan, means, steps_left):
    assert not watch(plan, *means).better_plan(steps_left)


def test_a_new_plan_may_use_the_gpus_that_the_run_holds_with_the_idle_ones_beside_them(free):
    small = hetrl.plan(cluster(("a", 2), tflops=20), JOB, evaluations=20)
    plan = hetrl.evaluate(small.to_dict() | {"cluster": cluster(("a", 4), tflops=20), "search": None})
    free["a"] = 4, 2
    switch = watch(plan, *[300] * 3, *[900] * 3).better_plan(steps_left=500)
    assert len(switch.plan.estimate.peak_memory_gib) == 4


def test_a_spot_node_that_a_plan_had_to_do_without_is_used_once_it_is_back(free):
    given = cluster(("a", 1), ("b", 4, {"spot": True}), tflops=20)
    free.pop("b")
    nodes = [LiveNode("a", "", "", {LABEL: "a"}, 1, 1, 1)]
    alone = replanned(hetrl.plan(given, JOB, evaluations=20), load_cluster(given), nodes, gone=["b"])
    watching, free["a"] = watch(alone, *[300] * 6, given=given), (1, 0)
    assert not watching.better_plan(steps_left=500)
    free["b"] = 4, 4
    switch = watching.better_plan(steps_left=500)
    assert "The cluster has b again" in switch.reason
    assert "b:0" in switch.plan.estimate.peak_memory_gib
