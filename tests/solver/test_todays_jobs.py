"""What holds for every plan of a job with today's features, and how its engine is chosen."""

import json
from functools import cache
from random import Random

import pytest
from pytest import approx

import hetrl
from hetrl import InputError, NoFitError
from hetrl.spec.load import load_plan
from tests.cases import TINY, cluster, link, random_case, workload

SEEDS = range(12)
SMALL = cluster(("a", 4))
FAR = cluster(("a", 2, {"region": "x"}), ("b", 2, {"region": "y"}), links=[link("x", "y", 0.05)], tflops=20)


@cache
def planned(seed):
    """As JSON. It is an agent with a judge, so that each of their figures can grow."""
    rng, (nodes, job) = Random(seed), random_case(seed)
    job |= {
        "engine": ["torch", "torch", "verl-fsdp"][seed % 3],
        "mode": "async",
        "reference": "none",
        "updates_per_step": 1,
        "reward": TINY,
        "reward_tokens": rng.choice([1, 64]),
        "turns": {"mean": rng.choice([1, 3]), "max": 4},
        "tool_seconds": {"mean": rng.choice([0, 0.5]), "max": 5},
        "tool_tokens": rng.choice([0, 100]),
        "oversampling": rng.choice([1, 1.5]),
        "max_staleness": rng.choice([1, 2]),
    }
    try:
        return hetrl.plan(nodes, job, evaluations=1, solver="uniform" if seed % 2 else "hybrid").to_json()
    except NoFitError:
        return hetrl.plan(SMALL, job | {"actor": TINY}, evaluations=1).to_json()


def changed(seed, **job):
    plan = json.loads(planned(seed))
    for own in plan["tasks"].values():  # verl's budgets of tokens are for the sequences that it had
        own.pop("max_tokens", None)
    plan["workload"] |= job
    return hetrl.evaluate(plan).estimate


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize(
    ("key", "values"),
    [
        ("turns", [1, {"mean": 1, "max": 4}, {"mean": 3, "max": 4}, 4]),
        ("tool_seconds", [None, {"mean": 0.1, "max": 1}, {"mean": 0.1, "max": 30}, 30]),
        ("oversampling", [None, 1.01, 1.5, 4]),
        ("reward_tokens", [None, 1, 16, 2048]),
        ("reward_seconds", [None, 0.01, 1]),
        ("max_staleness", [64, 8, 4, 3, 2, 1]),
    ],
)
def test_more_work_or_less_staleness_never_shortens_a_plans_step(seed, key, values):
    steps = [changed(seed, **{key: value}).step_seconds for value in values]
    assert steps == approx(sorted(steps), rel=1e-9)


@pytest.mark.parametrize("seed", SEEDS)
def test_lora_never_needs_more_memory(seed):
    full, adapted = changed(seed), changed(seed, lora={"rank": 64})
    assert all(size <= full.peak_memory_gib[gpu] for gpu, size in adapted.peak_memory_gib.items())
    # The torch engine's rollout keeps the frozen weights on its hosts, to add each new adapter to.
    job = load_plan(json.loads(planned(seed))).workload
    kept = 1.3 * 2 * job.models["rollout"].parameters / 2**30 * (job.engine == "torch")
    assert all(size <= full.host_memory_gib[node] + kept for node, size in adapted.host_memory_gib.items())


@pytest.mark.parametrize("seed", SEEDS)
def test_the_floor_holds_and_a_plan_reads_back_the_same(seed):
    plan = json.loads(planned(seed))
    assert 0 < plan["search"]["floor_seconds"] <= plan["estimate"]["step_seconds"]
    assert hetrl.evaluate(plan).estimate.step_seconds == approx(plan["estimate"]["step_seconds"])


@pytest.mark.parametrize("solver", ["hybrid", "ilp"])
def test_both_solvers_generate_across_a_slow_link_once_a_delta_makes_that_pay(solver):
    job = workload(mode="async", engine="verl-fsdp", prompts_per_step=256)
    full, delta = (hetrl.plan(FAR, job | {"precision": own}, solver=solver) for own in ("fp16", "bf16"))
    assert {gpu[0] for gpu in full.estimate.peak_memory_gib} in ({"a"}, {"b"})
    assert {gpu[0] for gpu in delta.estimate.peak_memory_gib} == {"a", "b"}
    assert delta.tasks["rollout"].weight_sync == "delta"
    assert delta.estimate.step_seconds < 0.9 * full.estimate.step_seconds


@pytest.mark.parametrize("job", [{"actor": "google/gemma-3-1b-it"}, {"rollout_precision": "fp8"}])
def test_a_job_that_the_default_cannot_run_is_planned_for_an_engine_that_can(job):
    plan = hetrl.plan(SMALL, workload(**job), evaluations=1)
    assert plan.workload.engine.startswith("verl-")
    assert "is for verl, since the workload names no engine" in plan.estimate.warnings[0]

    named = hetrl.plan(SMALL, workload(engine="torch", **job), evaluations=1)
    assert named.workload.engine == "torch"
    assert any("`hetrl apply` cannot run this" in line for line in named.estimate.assumptions)


def test_tools_that_take_no_time_are_no_tools():
    assert hetrl.plan(SMALL, workload(tool_seconds=0), evaluations=1).workload.engine == "torch"


def test_an_engine_that_cannot_run_the_job_is_not_offered_beside_the_plan():
    plans = [
        hetrl.plan(SMALL, workload(engine="verl", **job), evaluations=1) for job in ({}, {"oversampling": 2})
    ]
    assert [list(plan.search.alternatives) for plan in plans] == [["torch"], []]


def test_an_unknown_training_key_stops_planning_and_not_a_stored_plan():
    with pytest.raises(InputError, match=r"training\.lora_rank: unknown key; write `lora: \{rank: N\}`"):
        hetrl.plan(SMALL, workload(training={"lora_rank": 32}))
    with pytest.raises(InputError, match=r"training\.learning_rat: unknown key.*learning_rate"):
        hetrl.compare(SMALL, workload(training={"learning_rat": 1e-6}))
    stored = hetrl.plan(SMALL, workload(), evaluations=1).to_dict()
    stored["workload"]["training"] = {"lora_rank": 32, "learning_rate": "fast"}
    assert hetrl.evaluate(stored).workload.training == stored["workload"]["training"]


@pytest.mark.parametrize(
    ("job", "message"),
    [
        ({"max_staleness": 4}, "max_staleness: .*add `mode: async`"),
        ({"rollout_precision": "fp16"}, "use bf16 or fp8"),
        ({"reward_tokens": 16}, "reward_tokens: .*name it as `reward`"),
        ({"oversampling": 0.5}, "oversampling: .*at least 1"),
        ({"turns": {"mean": 6, "max": 2}}, "turns.mean: .*swapped"),
        ({"tool_seconds": [2, 30]}, r"tool_seconds: .*\{mean: 2, max: 30\}"),
        ({"turns": 10**6, "tool_tokens": 10**6}, "tool_tokens: makes responses of over"),
        ({"image_tokens": 100}, "image_tokens: .*has no vision encoder"),
        ({"lora": 32}, "lora: expected keys"),
    ],
)
def test_a_mistake_is_named(job, message):
    with pytest.raises(InputError, match=message):
        hetrl.plan(SMALL, workload(**job))
