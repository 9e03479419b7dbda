"""Planning again from an earlier plan."""

from functools import cache

import pytest
from pytest import approx

import hetrl
from tests.cases import TINY, cluster, gpus_of, random_case, without_choices, workload

NODES = ("a", 2), ("b", 2), ("c", 2, {"gpu": "L4"})
JOB = workload(reward=TINY, prompts_per_step=1024)


@cache
def earlier():
    return hetrl.plan(cluster(*NODES), JOB, evaluations=100)


def again(nodes, job=JOB, **options):
    plan = hetrl.plan(cluster(*nodes), job, **{"from_plan": earlier(), "evaluations": 100} | options)
    assert hetrl.evaluate(plan).estimate.step_seconds == approx(plan.estimate.step_seconds, rel=1e-9)
    return plan


def test_with_nothing_changed_nothing_moves():
    plan = again(NODES, seed=9)
    assert plan.tasks == earlier().tasks
    assert plan.search.moved == ("Every replica stays where it is.",)
    assert earlier().search.moved == ()


def test_after_a_node_is_lost_it_is_as_good_as_a_fresh_search_and_says_what_moved():
    plan, fresh = again(NODES[1:]), hetrl.plan(cluster(*NODES[1:]), JOB, evaluations=100)
    assert plan.estimate.step_seconds <= 1.02 * fresh.estimate.step_seconds
    assert plan.search.moved[0] == "Gone: a."
    assert any(
        line.startswith("actor_train keeps") and "leaves 2 GPUs (a)" in line for line in plan.search.moved
    )


def test_replicas_that_lose_nothing_stay_on_their_gpus():
    nodes = [(name, 2) for name in "abc"]
    before = hetrl.plan(cluster(*nodes), JOB, evaluations=100)
    after = again([nodes[2], nodes[0]], from_plan=before)
    for name, task in after.tasks.items():
        assert {r.stages for r in task.replicas} < {r.stages for r in before.tasks[name].replicas}


def test_a_new_node_is_used():
    plan = again([*NODES, ("d", 4)])
    assert plan.search.moved[0] == "New: d."
    assert "d:0" in gpus_of(plan.tasks["actor_train"])


def test_a_node_that_has_become_slow_is_not_kept_for_old_times_sake():
    nodes = [("a", 2, {"nic_gbps": 0.001}), *NODES[1:]]
    assert not {"a", "b"} <= set(again(nodes).estimate.host_memory_gib)


def test_the_earlier_plan_may_be_typed_and_be_for_another_job():
    job = workload(algorithm="ppo", mode="async", actor=TINY | {"num_hidden_layers": 3})
    moved = again(NODES, job, from_plan=without_choices(earlier().to_dict())).search.moved
    assert {"critic_train is new.", "reward is no longer run."} <= set(moved)


@pytest.mark.parametrize("choice", ["recompute", "sharding"])
def test_one_choice_that_the_earlier_plan_leaves_out_is_made(choice):
    typed = earlier().to_dict()
    for replica in typed["tasks"]["actor_train"]["replicas"]:
        del replica[choice]
        if choice == "sharding":
            replica.pop("shard_group", None)
    replicas = again(NODES, from_plan=typed).tasks["actor_train"].replicas
    assert None not in [getattr(replica, choice) for replica in replicas]


@pytest.mark.parametrize("seed", range(8))
def test_any_earlier_plan_leads_to_a_sound_one(seed):
    nodes, job = random_case(seed)
    before = hetrl.plan(nodes, job, evaluations=5, solver="hybrid" if seed % 2 else "grouped")
    nodes["nodes"] = [node | {"gpu": "A100-SXM-40GB"} for node in nodes["nodes"]]
    nodes["nodes"][0]["name"] = "renamed"
    plan = hetrl.plan(nodes, job | {"updates_per_step": 1}, from_plan=before, evaluations=5)
    assert hetrl.evaluate(plan).estimate.step_seconds == approx(plan.estimate.step_seconds, rel=1e-9)


def test_a_baseline_takes_no_earlier_plan():
    with pytest.raises(hetrl.InputError, match="from_plan: is only for the hybrid and ilp solvers"):
        again(NODES, solver="uniform")


def test_uneven_shares_in_a_shard_group_are_kept_as_they_are():
    specs = cluster(("a", 3), memory_gib=12), workload(actor="Qwen/Qwen2.5-1.5B")
    before = hetrl.plan(*specs, evaluations=10)
    assert {(r.sharding, r.sequences) for r in before.tasks["actor_train"].replicas} == {
        ("full", 85),
        ("full", 86),
    }
    assert hetrl.plan(*specs, evaluations=10, from_plan=before).tasks == before.tasks
    priced = cluster(("a", 3, {"price_per_hour": 1}), memory_gib=12)
    assert hetrl.plan(priced, specs[1], evaluations=10, objective="cost").tasks == before.tasks
