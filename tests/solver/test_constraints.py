"""A workload's `constraints`, and the preference for plans that people would run."""

import pytest

import hetrl
from tests.cases import TINY, cluster, gpus_of, link, workload
from tests.verl.jobs import job

NODES = [
    {"name": "big", "gpu": "H100-SXM", "gpus": 2, "count": 2, "region": "east"},
    {"name": "small", "gpu": "L40S", "gpus": 2, "region": "west"},
]
CLUSTER = {"nodes": NODES, "links": [link("east", "west", 25)]}
LOOSE = {
    "nodes": [{"name": "box", "gpu": "L4", "gpus": 1, "count": 16, "nic_gbps": 5, "host_memory_gib": 512}]
}
QUICK = {"evaluations": 15}

pytestmark = pytest.mark.usefixtures("no_comparison")


def nodes_of(plan, task):
    return {gpu.split(":")[0] for gpu in gpus_of(plan.tasks[task])}


def stages_of(plan):
    return max(len(replica.stages) for task in plan.tasks.values() for replica in task.replicas)


def constrained(**rules):
    return job(engine="torch", mode="async", constraints=rules)


@pytest.mark.parametrize("engine", ["torch", "verl"])
@pytest.mark.parametrize("solver", ["hybrid", "ilp", "grouped", "uniform", "split"])
def test_every_solver_and_engine_keeps_each_task_to_its_gpus(solver, engine):
    rules = constrained(tasks={"actor_train": {"only": ["h100"]}, "rollout": {"never": ["h100"]}})
    plan = hetrl.plan(CLUSTER, rules, solver=solver, engine=engine, gap=0.2, **QUICK)
    assert nodes_of(plan, "rollout") == {"small"}
    assert nodes_of(plan, "actor_train") <= {"big-0", "big-1"}
    assert [own for own in hetrl.evaluate(plan.to_dict()).estimate.warnings if "Delta sync" not in own] == []


@pytest.mark.parametrize(
    ("name", "nodes"),
    [("big-1", {"big-1"}), ("big", {"big-0", "big-1"}), ("east", {"big-0", "big-1"}), ("l40s", {"small"})],
)
def test_a_name_is_a_node_an_entry_a_region_or_a_type(name, nodes):
    plan = hetrl.plan(CLUSTER, constrained(tasks={"actor_train": {"only": [name]}}), solver="uniform")
    assert nodes_of(plan, "actor_train") == nodes


@pytest.mark.parametrize(
    ("rules", "field", "words"),
    [
        ({"rollout": {"only": ["eats"]}}, "constraints.tasks.rollout.only", "the nearest is .east"),
        ({"rollout": {"only": ["big"], "never": ["east"]}}, "constraints.tasks.rollout", r"only: \[big\]"),
        ({"critic_train": {"only": ["big"]}}, "constraints.tasks.critic_train", "no such task"),
    ],
)
def test_an_impossible_one_is_an_error_that_names_it(rules, field, words):
    with pytest.raises(hetrl.InputError, match=words) as caught:
        hetrl.plan(CLUSTER, constrained(tasks=rules))
    assert caught.value.field == field


def test_verl_cannot_part_the_tasks_of_one_pool():
    rules = constrained(tasks={"actor_train": {"only": ["big"]}, "rollout": {"only": ["small"]}})
    with pytest.raises(hetrl.InputError, match=r"actor_train has `only: \[big\]` and rollout has"):
        hetrl.plan(CLUSTER, rules | {"mode": "sync"}, engine="verl")


def test_one_that_leaves_too_little_memory_is_named_as_the_smallest_change():
    heads = {"num_attention_heads": 7, "num_key_value_heads": 7}  # which five GPUs cannot split
    actor = TINY | heads | {"num_hidden_layers": 20, "hidden_size": 7168, "intermediate_size": 21504}
    rules = workload(actor=actor, constraints={"max_pipeline_stages": 1})
    with pytest.raises(hetrl.NoFitError, match=r"would fit: no `constraints\.max_pipeline_stages`"):
        hetrl.plan({"nodes": [LOOSE["nodes"][0] | {"count": 5}]}, rules, **QUICK)


def test_pipelines_have_at_most_eight_stages_unless_more_are_allowed():
    specs = workload(actor="Qwen/Qwen3-8B", prompts_per_step=256, updates_per_step=16)
    plans = {
        most: hetrl.plan(LOOSE, specs | {"constraints": {"max_pipeline_stages": most}}, **QUICK)
        for most in (4, None, 16)
    }
    assert (stages_of(plans[4]), stages_of(plans[None])) == (4, 8)
    assert 8 < stages_of(plans[16]) <= 16


def test_or_unless_nothing_else_fits():
    nodes = {"nodes": [LOOSE["nodes"][0] | {"count": 18, "host_memory_gib": 1024, "gpu": "T4"}]}
    specs = workload(actor="Qwen/Qwen2.5-72B", precision="fp16", prompts_per_step=2, responses_per_prompt=2)
    assert len(hetrl.plan(nodes, specs, **QUICK).tasks["rollout"].replicas[0].stages) > 8


@pytest.mark.parametrize("engine", ["torch", "verl-megatron"])
def test_replicas_can_be_kept_in_one_region(engine):
    nodes = [{"name": name, "gpu": "L40S", "gpus": 4, "region": name} for name in "xy"]
    specs = (
        {"nodes": nodes, "links": [link("x", "y", 2)]},
        job(engine=engine, prompts_per_step=512, updates_per_step=32),
    )

    def crosses(rules):
        plan = hetrl.plan(specs[0], specs[1] | {"constraints": rules}, solver="uniform")
        return any(len({gpu[0] for gpu in r.gpus}) > 1 for task in plan.tasks.values() for r in task.replicas)

    assert crosses({})
    assert not crosses({"replicas_cross_regions": False})


@pytest.mark.parametrize("engine", ["torch", "verl-fsdp"])
def test_a_memory_margin_stays_free(engine):
    def fullest(rules):
        specs = job(engine=engine, response_tokens=8192, prompts_per_step=256, constraints=rules)
        return (
            max(
                hetrl.plan(cluster(("a", 4), memory_gib=40), specs, **QUICK).estimate.peak_memory_gib.values()
            )
            / 40
        )

    assert fullest({"memory_margin": 0.3}) <= 0.7 < fullest({})


def test_evaluate_warns_of_a_plan_that_breaks_one():
    plan = hetrl.plan(CLUSTER, workload(), solver="uniform").to_dict()
    plan["workload"]["constraints"] = {"tasks": {"rollout": {"never": ["west"]}}}
    assert "rollout has GPUs that `never: [west]` forbids" in " ".join(hetrl.evaluate(plan).estimate.warnings)


def test_an_earlier_plan_that_breaks_one_is_not_kept():
    earlier = hetrl.plan(CLUSTER, constrained(), **QUICK)
    plan = hetrl.plan(
        CLUSTER, constrained(tasks={"actor_train": {"only": ["small"]}}), from_plan=earlier, **QUICK
    )
    assert nodes_of(plan, "actor_train") == {"small"}


def test_a_node_that_gains_under_one_percent_is_left_out():
    nodes = cluster(("a", 8), ("b", 1, {"gpu": "weak"}), ("far", 1, {"nic_gbps": 0.001}))
    nodes["gpu_types"]["weak"] = {key: value / 20 for key, value in nodes["gpu_types"]["round"].items()} | {
        "memory_gib": 40
    }
    specs = nodes, workload(prompts_per_step=16384)
    simple, fastest = hetrl.plan(*specs), hetrl.plan(*specs, gap=0)
    assert (set(simple.estimate.host_memory_gib), set(fastest.estimate.host_memory_gib)) == (
        {"a"},
        {"a", "b"},
    )
    assert 1 < simple.estimate.step_seconds / fastest.estimate.step_seconds <= 1.01


SPOT = {
    "nodes": [
        {"name": "own", "gpu": "L40S", "gpus": 4, "nic_gbps": 100},
        {"name": "cheap", "gpu": "H100-SXM", "gpus": 2, "nic_gbps": 100, "spot": True},
    ]
}


@pytest.mark.parametrize("engine", ["torch", "verl"])
@pytest.mark.parametrize("solver", ["hybrid", "ilp", "grouped", "uniform", "split"])
def test_a_spot_node_only_generates_however_fast_it_is(solver, engine):
    plan = hetrl.plan(SPOT, constrained(), solver=solver, engine=engine, gap=0.2, **QUICK)
    on_spot = [task for task in plan.tasks if "cheap" in nodes_of(plan, task)]
    assert on_spot == ["rollout"] * ((solver, engine) != ("uniform", "verl"))  # which has one pool


def test_training_on_spot_nodes_is_refused_or_in_a_typed_plan_warned_of():
    with pytest.raises(hetrl.InputError, match="every node is `spot`"):
        hetrl.plan({"nodes": SPOT["nodes"][1:]}, constrained())
    with pytest.raises(hetrl.InputError, match="which spot ones are not"):
        hetrl.plan(SPOT, constrained(tasks={"actor_train": {"only": ["cheap"]}}))
    typed = hetrl.plan(SPOT, constrained(), **QUICK).to_dict()
    typed["cluster"]["nodes"][0]["spot"] = True
    assert "actor_train has spot GPUs" in " ".join(hetrl.evaluate(typed).estimate.warnings)
