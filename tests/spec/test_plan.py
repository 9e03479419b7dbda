import copy
import json

import pytest

from hetrl.errors import InputError
from hetrl.spec.load import load_plan
from hetrl.spec.model_source import load_model
from hetrl.spec.plan import Plan, Replica, Stage, TaskPlan


def stages(*indexes, node="a"):
    return [{"gpus": [f"{node}:{index}" for index in indexes], "layers": 36}]


def halves():
    return {"replicas": [{"sequences": 4, "stages": stages(0, 1)}, {"sequences": 4, "stages": stages(2, 3)}]}


TYPED = {
    "cluster": {"nodes": [{"name": "a", "gpu": "L4", "gpus": 8}, {"name": "old", "gpu": "T4", "gpus": 1}]},
    "workload": {
        "algorithm": "GRPO",
        "actor": "Qwen/Qwen3-8B",
        "prompts_per_step": 4,
        "responses_per_prompt": 2,
        "prompt_tokens": 100,
        "response_tokens": {"mean": 100, "max": 200},
        "old_logprobs": "rollout",
    },
    "tasks": {"rollout": halves(), "reference": halves(), "actor_train": halves()},
}
RESULTS = {
    "id": "p1",
    "estimate": {
        "step_seconds": 0,
        "tokens_per_second": 0,
        "fits": "yes",
        "tasks": {"actor_train": {"start_seconds": 0, "seconds": 0}},
        "peak_memory_gib": {"a:0": 0},
    },
    "search": {"solver": "hybrid", "seed": 0, "seconds": 0, "evaluations": 0, "baselines": {"split": None}},
}


def edited(task, first=None, second=None, **choices):
    """The typed plan, with changes to one task and its two replicas."""
    data = copy.deepcopy(TYPED)
    entry = data["tasks"].setdefault(task, halves())
    entry |= choices
    for replica, changes in zip(entry["replicas"], (first, second), strict=False):
        replica |= changes or {}
    return data


def ordered(**orders):
    return TYPED | {"tasks": {task: halves() | {"order": order} for task, order in orders.items()}}


def test_unset_choices_stay_unset():
    data = load_plan(TYPED).to_dict()
    assert list(data) == ["format_version", "cluster", "workload", "tasks"]
    assert data["tasks"] == TYPED["tasks"]
    assert "reference" not in data["workload"]


def test_unknown_figures_are_null():
    data = load_plan(TYPED | RESULTS).to_dict()
    assert data["estimate"]["price_per_step"] is None
    assert (data["search"]["lower_bound_seconds"], data["search"]["gap"]) == (None, None)


def test_round_trip_with_one_replica_a_line(tmp_path):
    plan = load_plan(TYPED | RESULTS)
    plan.save(tmp_path / "plan.json")
    text = (tmp_path / "plan.json").read_text()
    assert load_plan(tmp_path / "plan.json") == plan
    assert json.loads(text) == plan.to_dict()
    assert text.count(f"\n        {json.dumps(halves()['replicas'][1])}\n") == 3


def test_built_from_objects():
    typed = load_plan(TYPED)
    task = TaskPlan(replicas=(Replica(sequences=8, stages=(Stage(gpus=("a:0",), layers=36),)),))
    plan = Plan(cluster=typed.cluster, workload=typed.workload, tasks=dict.fromkeys(typed.tasks, task))
    assert plan.cluster is typed.cluster
    assert load_plan(TYPED | {"cluster": typed.cluster, "workload": typed.workload}) == typed


def test_legal_tensor_parallel():
    sizes = {"num_hidden_layers": 2, "hidden_size": 96, "intermediate_size": 128, "vocab_size": 100}
    model = load_model(sizes | {"num_attention_heads": 24, "num_key_value_heads": 4})
    assert [tp for tp in range(50) if model.splits_over(tp)] == [1, 2, 4, 8, 12, 24]


@pytest.mark.parametrize(
    "data",
    [
        edited("actor_train", {"tokens": 1200}, {"tokens": 401}, sequence_parallel=2, optimizer_on_cpu=True),
        edited("reference", {"sharding": "full", "recompute": False}, {"stages": stages(2)}),
        edited("actor_train", {"sharding": "full", "shard_group": 0}, {"sharding": "optimizer"}),
        ordered(rollout=2, reference=0, actor_train=1),
    ],
)
def test_accepts(data):
    assert load_plan(data).to_dict()["tasks"] == data["tasks"]


@pytest.mark.parametrize(
    ("data", "field", "words"),
    [
        (edited("reward"), "reward", "no such task"),
        (edited("rolout"), "rolout", "use rollout,"),
        (ordered(rollout=0, actor_train=1), "reference", "missing"),
        (edited("rollout", replicas=[]), "rollout.replicas", "add up to 0, but a step has 8"),
        (edited("rollout", {"sequences": 5}), "rollout.replicas", "add up to 9, but a step has 8"),
        (edited("rollout", {"tokens": 800}), "rollout.replicas[0].tokens", "remove it"),
        (edited("reference", {"tokens": 1201}), "reference.replicas[0].tokens", "4 to 1,200"),
        (edited("reference", {"tokens": 3}), "reference.replicas[0].tokens", "4 to 1,200"),
        (edited("reference", {"tokens": 802}), "reference.replicas", "1,602, but a step has 1,600"),
        (edited("rollout", sequence_parallel=2), "rollout.sequence_parallel", "remove it"),
        (edited("reference", sequence_parallel=4), "reference.replicas[0].stages[0].gpus", "4, 8, 16 or 32"),
        (
            edited("reference", sequence_parallel=3),
            "reference.replicas[0].stages[0].gpus",
            "parallel to 1, 2",
        ),
        (edited("reference", optimizer_on_cpu=True), "reference.optimizer_on_cpu", "no optimizer"),
        (edited("reference", {"recompute": True}), "reference.replicas[0].recompute", "no backward"),
        (edited("reference", {"sharding": "optimizer"}), "reference.replicas[0].sharding", "none or full"),
        (edited("rollout", {"sharding": "full"}), "rollout.replicas[0].sharding", "cannot be sharded"),
        (edited("actor_train", {"shard_group": 0}), "actor_train.replicas[0].shard_group", "not sharded"),
        (
            edited("actor_train", {"sharding": "full"}, {"sharding": "full", "stages": stages(2)}),
            "actor_train.replicas[1]",
            "stage widths [1], but shares shards with replicas[0], which has [2]",
        ),
        (ordered(rollout=0, reference=1, actor_train=1), "actor_train.order", "so is that of reference"),
        (
            ordered(rollout=0, reference=2, actor_train=1),
            "actor_train.order",
            "needs the output of reference",
        ),
    ],
)
def test_refuses_tasks(data, field, words):
    with pytest.raises(InputError) as caught:
        load_plan(data)
    assert (caught.value.source, caught.value.field) == ("plan", f"tasks.{field}")
    assert words in caught.value.problem


@pytest.mark.parametrize(
    ("second", "field", "words"),
    [
        (stages(2, node="aa"), "[0].gpus[0]", "did you mean 'a:2'?"),
        (stages(8), "[0].gpus[0]", "'a:0' to 'a:7'"),
        (stages(2, 1), "[0].gpus[1]", "already at replicas[0].stages[0].gpus[1]"),
        (stages(0, node="old"), "[0].gpus[0]", "cannot run bf16"),
        (stages(2) + stages(3), "", "add up to 72, but Qwen/Qwen3-8B has 36"),
        (stages(2, 3, 4), "[0].gpus", "over 3 GPUs; give a stage 1, 2, 4, 8, 16 or 32 GPUs"),
        (stages(), "[0].gpus", "over 0 GPUs"),
    ],
)
def test_refuses_stages(second, field, words):
    with pytest.raises(InputError) as caught:
        load_plan(edited("rollout", second={"stages": second}))
    assert caught.value.field == f"tasks.rollout.replicas[1].stages{field}"
    assert words in caught.value.problem
