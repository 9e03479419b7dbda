"""Typed plans: those that verl can run are completed its way, and the others refused with the reason."""

import subprocess

import pytest

import hetrl
from hetrl.backends.verl.export import export
from hetrl.backends.verl.expressing import express
from hetrl.spec.load import load_plan
from hetrl.verl.placement import Group
from tests.cases import TINY, cluster, replica, task, workload

NODES = cluster(("a", 4), ("b", 4), ("m", 2, {"gpu": ["round", "L4"]}))
SAVED = TINY | {"_name_or_path": "/models/tiny"}
FOUR = task(*(replica(64, f"a:{gpu}") for gpu in range(4)))


def typed(others=FOUR, job=None, **tasks):
    models = {"actor": SAVED, "reference": SAVED}
    job = workload(**models | {"engine": "verl", "old_logprobs": "recompute"} | (job or {}))
    names = ("rollout", "reference", "actor_logprob", "actor_train")
    return load_plan({"cluster": NODES, "workload": job, "tasks": dict.fromkeys(names, others) | tasks})


def each(**choices):
    return task(*(given | choices for given in FOUR["replicas"]))


def test_open_choices_are_made_as_verl_makes_them():
    plan = hetrl.evaluate(typed())
    assert plan.workload.engine == "verl-fsdp"
    assert plan.tasks["reference"].weights_on_cpu
    assert {replica.sharding for replica in plan.tasks["actor_train"].replicas} == {"full"}
    assert export(plan) == export(typed())


def test_ranks_follow_the_stages_whichever_node_comes_first():
    stages = [{"gpus": ["b:0", "b:1"], "layers": 3}, {"gpus": ["a:0", "a:1"], "layers": 5}]
    rollout = task(replica(128, "a:0 a:1"), replica(128, "b:0 b:1"))
    launch, placement, *_ = express(typed(task({"sequences": 256, "stages": stages}), rollout=rollout))
    assert placement == {"trainer": (Group("b", (0, 1)), Group("a", (0, 1)))}
    assert (launch.megatron, launch.roles["actor"].tensor, launch.roles["actor"].layers) == (True, 2, (3, 5))


def test_the_order_of_an_engines_gpus_is_no_reason_to_refuse():
    stages = task(replica(128, "a:0", "a:1"), replica(128, "a:2", "a:3"))
    assert express(typed(stages, rollout=task(replica(256, "a:0 a:1 a:2 a:3")))).launch.rollout.tensor == 4


def test_a_typed_micro_batch_stays_a_count_of_sequences():
    overrides = export(typed(actor_train=each(micro_batch=4))).overrides
    assert "actor_rollout_ref.actor.ppo_micro_batch_size_per_gpu=4" in overrides


@pytest.mark.parametrize(
    ("tasks", "words"),
    [
        ({"others": task(replica(200, "a:0"), replica(56, "a:1"))}, "uneven shares"),
        ({"others": task(replica(128, "a:0 a:1"), replica(128, "a:2"))}, "verl's are all alike"),
        ({"others": task(replica(256, "a:0 a:1", "a:2"))}, "one TP"),
        ({"others": task(replica(256, "a:0", "a:1"))}, "engines have one stage"),
        ({"others": task(replica(256, "a:3"))}, "cannot choose GPU 3 of a"),
        ({"others": task(replica(256, "m:0"))}, "unlike GPUs"),
        ({"rollout": task(replica(256, "b:0"))}, "only with `mode: async`"),
        ({"rollout": task(replica(256, "a:0")), "job": {"mode": "async"}}, "GPUs of its own"),
        ({"reference": task(replica(256, "b:0"))}, "just the GPUs that train the actor"),
        ({"actor_logprob": task(replica(256, "a:0 a:1 a:2 a:3"))}, "cut one way"),
        (
            {"others": task(replica(256, "a:0 a:1"), sequence_parallel=1), "job": {"engine": "verl-fsdp"}},
            "no tensor",
        ),
        ({"actor_train": each(sharding="none"), "job": {"engine": "verl-fsdp"}}, "FSDP shards fully"),
        ({"reference": FOUR | {"weights_on_cpu": False}}, "always streams the reference"),
        ({"actor_train": each(micro_batch=24)}, "would not start"),
        ({"reference": FOUR | {"order": 0}, "actor_logprob": FOUR | {"order": 1}}, "in this order"),
        ({"others": task(*(replica(85 + (g == 0), f"a:{g}") for g in range(3)))}, "would not start"),
        ({"rollout": FOUR | {"memory_share": 0.001}}, "does not hold the weights"),
        ({"actor_train": FOUR | {"lora": True}}, "adapters"),
        ({"job": {"updates_per_step": 3}}, "workload.updates_per_step"),
    ],
)
def test_what_verl_cannot_be_told_is_refused_and_can_still_be_evaluated(tasks, words):
    with pytest.raises(hetrl.InputError, match=words):
        export(typed(**tasks))
    assert words in hetrl.evaluate(typed(**tasks)).estimate.warnings[-1]


def test_a_shell_hands_verl_the_very_overrides_and_runs_none_of_the_users_text(tmp_path):
    text = "it's a \"$(touch ran) `touch ran`; ${HOME} \\ é,*.parquet"
    exported = export(typed(job={"training": {"data": text}}))
    script = "python3() { shift 2; printf '%s\\0' \"$@\"; }\n" + exported.script
    printed = subprocess.run(["sh", "-c", script], cwd=tmp_path, capture_output=True, check=True).stdout
    assert printed.decode().split("\0")[:-1] == exported.overrides
    assert any("touch ran" in override for override in exported.overrides)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("tasks", "words"),
    [
        ({"rollout": FOUR | {"memory_share": 0.5}, "job": {"engine": "torch"}}, "is for verl"),
        ({"actor_train": FOUR | {"memory_share": 0.5}}, "does not apply"),
        ({"actor_train": FOUR | {"max_tokens": 500}}, "a sequence may have 512"),
    ],
)
def test_verls_own_choices_are_checked(tasks, words):
    with pytest.raises(hetrl.InputError, match=words):
        typed(**tasks)
