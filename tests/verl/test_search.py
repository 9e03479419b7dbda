"""Plans for verl: that they are plans which verl can run, and good ones."""

import json
from itertools import pairwise, product

import pytest
import rich
from pytest import approx

import hetrl
from hetrl.backends.verl import checking
from hetrl.backends.verl.export import export
from hetrl.backends.verl.expressing import express
from hetrl.backends.verl.reading import read_launch
from hetrl.backends.verl.text.hints import Hints
from hetrl.report.terminal import PlanView
from hetrl.spec.load import load_cluster
from tests.cases import gpus_of
from tests.verl.jobs import CLUSTERS, job

JOBS = [
    job(engine=engine, algorithm=algorithm, mode=mode)
    for engine, algorithm, mode in product(("verl-fsdp", "verl-megatron"), ("grpo", "ppo"), ("sync", "async"))
]
JOBS += [
    job(mode="async", reward="Qwen/Qwen3-0.6B", old_logprobs="rollout"),
    job(reward="Qwen/Qwen3-0.6B", reference="none", precision="fp16"),
    job(actor="Qwen/Qwen3-30B-A3B", engine="verl-megatron"),
    job(actor="meta-llama/Llama-3.1-8B", engine="verl-fsdp", response_tokens={"mean": 9000, "max": 100_000}),
]


pytestmark = pytest.mark.usefixtures("no_comparison")


def checked_plan(cluster, path, hints):
    return checking.check(load_cluster(cluster), read_launch(str(path), hints), hints).plan


@pytest.mark.parametrize(("place", "workload"), list(enumerate(JOBS)))
def test_an_export_checks_to_the_step_of_its_plan(tmp_path, place, workload):
    cluster = list(CLUSTERS.values())[place % 3]
    plan = hetrl.plan(cluster, workload, evaluations=12)
    assert hetrl.evaluate(plan.to_dict()).to_dict() == plan.to_dict()
    exported, means = export(plan), (plan.workload.prompt.mean, plan.workload.response.mean)
    forms = {"launch.sh": exported.script, "launch.json": json.dumps(exported.overrides)}
    for name, text in forms.items():
        (tmp_path / name).write_text(text)
        checked = checked_plan(cluster, tmp_path / name, Hints(*means))
        assert checked.tasks == plan.tasks
        assert checked.estimate.step_seconds == approx(plan.estimate.step_seconds)


def test_on_like_gpus_and_whole_sequences_the_sizing_overrides_alone_give_the_step(tmp_path):
    plan = hetrl.plan(CLUSTERS["alike"], job(mode="async", prompt_tokens=256, response_tokens=1024))
    (path := tmp_path / "overrides").write_text(
        "\n".join(o for o in export(plan).overrides if "env_vars" not in o)
    )
    checked = checked_plan(plan.cluster, path, Hints())
    assert checked.estimate.step_seconds == approx(plan.estimate.step_seconds)


@pytest.mark.parametrize("cluster", ["alike", "apart"])
def test_every_solver_keeps_to_verl_and_none_beats_a_wider_search(cluster):
    steps = {}
    for solver in ("ilp", "hybrid", "grouped", "uniform", "split"):
        plan = hetrl.plan(CLUSTERS[cluster], job(mode="async"), solver=solver)
        assert express(plan).tasks == plan.tasks
        steps[solver] = plan.estimate.step_seconds
        used = {gpu for task in plan.tasks.values() for gpu in gpus_of(task)}
        assert solver not in ("uniform", "grouped") or len(used) == sum(
            len(m.gpus) for m in plan.cluster.machines
        )
    assert set(gpus_of(plan.tasks["rollout"])).isdisjoint(gpus_of(plan.tasks["actor_train"]))
    assert steps["ilp"] <= steps["hybrid"] <= min(steps["grouped"], steps["split"])
    assert steps["grouped"] <= steps["uniform"]


def test_tasks_run_in_verls_order_one_at_a_time():
    found = hetrl.plan(
        CLUSTERS["alike"], job(algorithm="ppo", reward="Qwen/Qwen3-0.6B"), evaluations=5
    ).estimate
    order = ["rollout", "reward", "actor_logprob", "reference", "critic_value", "critic_train", "actor_train"]
    spans = [found.tasks[name] for name in order]
    assert all(a.start_seconds + a.seconds <= b.start_seconds + 1e-9 for a, b in pairwise(spans))


def test_uneven_nodes_are_cut_into_equal_groups():
    cluster = {"nodes": CLUSTERS["uneven"]["nodes"][:2]}
    placement = express(hetrl.plan(cluster, job(), solver="uniform")).placement
    assert [(group.node, len(group.gpus)) for group in placement["trainer"]] == [
        ("big", 4),
        ("big", 4),
        ("small", 4),
    ]


def test_slow_gpus_are_left_out_of_fsdp_and_get_fewer_layers_under_megatron():
    nodes = [
        {"name": name, "gpu": gpu, "gpus": 4, "nic_gbps": 400}
        for name, gpu in (("h", "H100-SXM"), ("l", "L4"))
    ]
    assert {
        gpu[0] for gpu in gpus_of(hetrl.plan({"nodes": nodes}, job(engine="verl-fsdp")).tasks["rollout"])
    } == {"h"}
    nodes[1]["gpu"] = "A100-SXM-80GB"
    plan = hetrl.plan({"nodes": nodes}, job(engine="verl-megatron", actor="Qwen/Qwen3-8B"), solver="grouped")
    layers = {stage.gpus[0][0]: stage.layers for stage in plan.tasks["actor_train"].replicas[0].stages}
    assert layers["h"] > layers["l"]


def test_long_sequences_get_sequence_parallelism_and_experts_are_divided():
    assert hetrl.plan(CLUSTERS["apart"], JOBS[-1], evaluations=9).tasks["actor_train"].sequence_parallel > 1
    assert hetrl.plan(CLUSTERS["uneven"], JOBS[-2], evaluations=9).tasks["actor_train"].expert_parallel > 1


def test_it_says_what_an_unrestricted_plan_would_gain(capsys, monkeypatch):
    monkeypatch.undo()
    plan, free = (
        hetrl.plan(CLUSTERS["uneven"], job(prompts_per_step=1024), engine=engine, evaluations=20)
        for engine in ("verl-fsdp", "torch")
    )
    # Its search runs no baselines, and one of those may be a little faster.
    assert plan.search.alternatives == {"torch": approx(free.estimate.step_seconds, rel=1e-3)}
    rich.print(PlanView(plan))
    assert (
        f"would be {plan.estimate.step_seconds / free.estimate.step_seconds:.2f}" in capsys.readouterr().out
    )


def test_the_cheapest_plan_and_a_plan_from_an_earlier_one_keep_to_verl_too():
    quickest, cheapest = (hetrl.plan(CLUSTERS["uneven"], job(), objective=goal) for goal in ("time", "cost"))
    assert express(cheapest).tasks == cheapest.tasks
    assert cheapest.estimate.price_per_step <= quickest.estimate.price_per_step
    again = hetrl.plan(CLUSTERS["uneven"], job(), from_plan=quickest)
    assert (again.tasks, again.search.moved) == (quickest.tasks, ("Every replica stays where it is.",))


@pytest.mark.parametrize(
    ("changes", "options", "error", "words"),
    [
        ({"updates_per_step": 5}, {}, hetrl.InputError, "updates_per_step"),
        ({}, {"solver": "split"}, hetrl.NoFitError, "only in async mode"),
        ({"actor": "Qwen/Qwen3-235B-A22B", "algorithm": "ppo"}, {}, hetrl.NoFitError, "In the closest"),
    ],
)
def test_what_verl_cannot_do_is_said(changes, options, error, words):
    with pytest.raises(error, match=words):
        hetrl.plan(CLUSTERS["alike"], job(**changes), **options)


def test_megatron_is_chosen_only_for_a_gain_of_a_tenth():
    gains = []
    for cluster, actor in product(("alike", "apart"), ("Qwen/Qwen3-0.6B", "Qwen/Qwen3-4B", "Qwen/Qwen3-8B")):
        fsdp, megatron, either = (
            hetrl.plan(CLUSTERS[cluster], job(actor=actor), engine=engine, solver="grouped")
            for engine in ("verl-fsdp", "verl-megatron", "verl")
        )
        gains.append(fsdp.estimate.step_seconds / megatron.estimate.step_seconds)
        assert either.tasks == (megatron if gains[-1] >= 1.1 else fsdp).tasks
    assert max(gains) >= 1.1
    assert any(1 < gain < 1.1 for gain in gains)
