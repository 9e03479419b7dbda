"""Staleness, LoRA, filtering, tools, judges, FP8, deltas and divided experts: read, planned and exported."""

import json

import pytest
from pytest import approx

import hetrl
from hetrl.backends.verl import checking
from hetrl.backends.verl.export import export
from hetrl.backends.verl.reading import read_launch
from hetrl.backends.verl.saving import _digest
from hetrl.backends.verl.search.servers import engine_sizes
from hetrl.backends.verl.software import verl_evaluator
from hetrl.backends.verl.text.hints import Hints
from hetrl.cost.floor import cannot_fit
from hetrl.errors import InputError, NoFitError
from hetrl.spec.load import load_cluster, load_plan, load_workload
from tests.cases import link
from tests.verl.jobs import CLUSTERS, job, with_divided_experts

pytestmark = pytest.mark.usefixtures("no_comparison")

MOE = "Qwen/Qwen3-30B-A3B"
BASE = """A.model.path=Qwen/Qwen3-8B algorithm.adv_estimator=grpo A.rollout.name=vllm A.rollout.n=8
A.actor.use_dynamic_bsz=True A.actor.use_kl_loss=True data.train_batch_size=64 A.actor.ppo_mini_batch_size=64
data.max_prompt_length=1024 data.max_response_length=8192 A.rollout.max_model_len=9216"""
APART = """trainer.v1.trainer_mode=separate_async trainer.v1.separate_async.parameter_sync_step=1
A.hybrid_engine=False A.rollout.nnodes=1 A.rollout.checkpoint_engine.backend=nccl"""
DELTA = f"{APART} A.rollout.checkpoint_engine.backend=delta_sharded"
STREAMING = "async_training.trigger_parameter_sync_step=1 data.train_batch_size=0 A.hybrid_engine=False"
TOOLS = "A.rollout.multi_turn.enable=True A.rollout.multi_turn.max_assistant_turns=16"
FILTER = "algorithm.filter_groups.enable=True"
SCORER = """reward.reward_model.enable=True reward.reward_model.model_path=Qwen/Qwen3-4B
reward.reward_model.rollout.name=vllm"""
JUDGE = (
    f"{SCORER} reward.custom_reward_function.path=judge.py reward.reward_model.rollout.enforce_eager=False"
)
MEANS = {"mean_prompt": 500, "mean_response": 1500}
_NODE = {"gpu": "H100-SXM", "gpus": 8, "nic_gbps": 400, "host_memory_gib": 2048}
NEAR = {"nodes": [{"name": "n", "count": 2} | _NODE]}
FAR = {"nodes": [{"name": name, "region": name} | _NODE for name in "ab"], "links": [link("a", "b", 1)]}


@pytest.fixture
def launch(tmp_path):
    def written(more, base=BASE):
        (path := tmp_path / "launch").write_text(f"{base} {more}".replace("A.", "actor_rollout_ref."))
        return str(path)

    return written


@pytest.fixture
def check(launch):
    def checked(more="", cluster=NEAR, base=BASE, **figures):
        hints = Hints(**MEANS | figures)
        return checking.check(load_cluster(cluster), read_launch(launch(more, base), hints), hints).plan

    return checked


def versions(threshold):
    return f"{APART} trainer.v1.sampler.max_off_policy_threshold={threshold}"


def likely_error(estimate):
    """With what widens it."""
    return next(each for each in estimate.assumptions if each.startswith("Likely error"))


def changes(plan):
    return {change.key.removeprefix("actor_rollout_ref."): change.after for change in plan.launch.changes}


@pytest.mark.parametrize(
    ("more", "key", "value", "is_slower"),
    [
        (TOOLS, "turns", {"mean": 8.5, "max": 16}, True),
        (FILTER, "oversampling", 1.5, True),
        (f"{FILTER} data.gen_batch_size=192", "oversampling", 3, True),
        ("A.actor.ppo_epochs=4", "epochs_per_step", 4, True),
        (
            "+reward.sandbox_fusion.url=box ++reward.sandbox_fusion.max_concurrent=1",
            "reward_seconds",
            1,
            True,
        ),
        ("A.rollout.quantization=fp8", "rollout_precision", "fp8", False),
        ("A.model.lora_rank=32", "lora", {"rank": 32}, None),
    ],
)
def test_each_kind_of_launch_has_its_own_step(check, more, key, value, is_slower):
    plain, plan = check().estimate, check(more)
    assert plan.to_dict()["workload"][key] == value
    assert plan.estimate.step_seconds != approx(plain.step_seconds, rel=0.005)
    assert is_slower in (None, plan.estimate.step_seconds > plain.step_seconds)
    assert likely_error(plan.estimate) != likely_error(plain)


@pytest.mark.parametrize(
    ("more", "staleness", "unmodelled"),
    [
        (versions(2), 1, ["samples that are dropped as too old"]),
        (f"{versions(5)} trainer.v1.sampler.max_off_policy_strategy=wait", 4, []),
        (APART, 5, []),  # with one batch in flight, the longest response takes 8192 / 1500 steps
        (f"{versions('null')} trainer.v1.separate_async.num_warmup_batches=2", 10, []),
        (f"{APART} trainer.v1.separate_async.num_warmup_batches=0", 1, ["a lead of less than a batch"]),
        (f"{STREAMING} async_training.staleness_threshold=2 A.rollout.max_num_seqs=128", 2, []),
        (STREAMING, 1, ["a lead of less than a batch", "the cap on prompts in flight"]),
    ],
)
def test_staleness_is_what_the_trainer_allows_and_reaches(check, more, staleness, unmodelled):
    workload = check(more).workload
    assert (workload.staleness, list(workload.unmodelled or ())) == (staleness, unmodelled)


def test_more_staleness_is_quicker(check):
    one, two, four = (check(versions(threshold)).estimate.step_seconds for threshold in (2, 3, 5))
    assert one > two > four


@pytest.mark.parametrize(
    ("more", "figures"),
    [
        (TOOLS, {"mean_turns": 4, "tool_seconds": 2, "tool_tokens": 100}),
        (FILTER, {"oversampling": 2}),
        (JUDGE, {"reward_tokens": 64}),
        ("A.model.path=Qwen/Qwen2.5-VL-7B-Instruct data.image_key=images", {"image_tokens": 300}),
    ],
)
def test_a_figure_that_is_not_given_is_assumed_and_widens_the_error(check, more, figures):
    guessed, given = check(more), check(more, **figures)
    assert (len(guessed.workload.unmodelled), given.workload.unmodelled) == (len(figures), None)
    assert guessed.estimate.likely_error > given.estimate.likely_error
    for name in figures:
        assert f"give --{name.replace('_', '-')} if not" in " ".join(guessed.estimate.assumptions)


def test_a_judge_takes_longer_for_a_longer_verdict(check):
    assert check(SCORER).workload.reward_tokens is None
    short, long = (check(f"{JUDGE} reward.reward_model.rollout.response_length={n}") for n in (16, 2048))
    assert long.estimate.tasks["reward"].seconds > 1.5 * short.estimate.tasks["reward"].seconds


@pytest.mark.parametrize(("tokens", "most"), [(100, 16), (1000, 7)])
def test_the_cap_on_a_response_counts_what_tools_return(check, tokens, most):
    workload = check(TOOLS, mean_turns=4, tool_tokens=tokens).workload
    assert (workload.completion.max, workload.turns.max, workload.response.mean) == (8192, most, 1500)


def test_with_no_mean_length_a_response_fills_its_cap_whatever_tools_return(check):
    plain, tools = (check(TOOLS, mean_response=None, mean_turns=2, tool_tokens=n) for n in (0, 200))
    assert (tools.workload.completion.mean, tools.workload.response.mean) == (8192, 7992)
    assert tools.estimate.step_seconds == approx(plain.estimate.step_seconds, rel=0.03)


@pytest.mark.parametrize(
    ("more", "feature"),
    [
        ("A.rollout.enable_prefix_caching=False", "rollout without a prefix cache"),
        ("+A.rollout.engine_kwargs.vllm.kv_cache_dtype=fp8", "a quantised KV cache"),
    ],
)
def test_a_cache_that_is_not_modelled_is_named(check, more, feature):
    assert check(more).workload.unmodelled == (feature,)


@pytest.mark.parametrize(
    ("more", "figures", "message"),
    [
        (TOOLS, {"mean_turns": 20}, "--mean-turns: 20 is more than the launch's most turns, 16"),
        (TOOLS, {"tool_tokens": 2000}, "--tool-tokens: 8 calls of 2000 tokens leave no room"),
        (TOOLS, {"tool_seconds": 9, "max_tool_seconds": 3}, "--tool-seconds: 9 is more than --max-tool"),
        ("", {"oversampling": 0.5}, "--oversampling: "),
        ("", {"reward_tokens": 5}, "--reward-tokens: is for a judge"),
        ("", {"image_tokens": 5}, "--image-tokens: .* has no vision encoder"),
    ],
)
def test_a_figure_that_cannot_be_is_refused(check, more, figures, message):
    with pytest.raises(InputError, match=message):
        check(more, **figures)


@pytest.mark.parametrize(
    ("more", "phrase"),
    [
        (f"{DELTA} A.rollout.quantization=fp8", "cannot go with quantised rollout"),
        (f"{DELTA} A.model.lora_rank=8", "cannot go with LoRA"),
        (f"{DELTA} A.rollout.data_parallel_size=2", "needs actor_rollout_ref.rollout.data_parallel_size=1"),
        (f"{FILTER} {SCORER}", "a reward model needs its own GPUs"),
        ("data.gen_batch_size=192", "does not divide data.train_batch_size=64"),
        ("A.model.lora_rank=1024", "at most 512"),
    ],
)
def test_what_verl_would_refuse(launch, more, phrase):
    notes = read_launch(launch(more)).notes
    [problem] = [*notes.broken, *notes.refused]
    assert phrase in problem


def test_adapters_that_would_never_reach_rollout_are_warned_of(check):
    assert "lora.merge=True" in " ".join(check(f"{APART} A.model.lora_rank=8").estimate.warnings)
    merged, whole = check(f"{APART} A.model.lora_rank=8 A.model.lora.merge=True", FAR), check(APART, FAR)
    assert merged.estimate.transfers[0].seconds == approx(whole.estimate.transfers[0].seconds, rel=0.05)


def test_check_costs_the_launchs_own_backend_and_a_plan_may_switch_it(check, launch):
    full, delta = check(APART, FAR), check(DELTA, FAR)
    assert [plan.tasks["rollout"].weight_sync for plan in (full, delta)] == ["full", "delta"]
    assert delta.estimate.step_seconds < full.estimate.step_seconds / 2

    def planned(more):
        return hetrl.plan(FAR, verl=launch(f"{APART} {more}"), evaluations=20, **MEANS)

    only = "A.model.path=Qwen/Qwen3-32B A.rollout.tensor_model_parallel_size=4"  # too large for half a node
    plan = planned(only)
    assert changes(plan)["rollout.checkpoint_engine.backend"] == "delta_sharded"
    assert " ".join(export(plan).warnings).count("needs vLLM 0.29 to 0.31") == 1
    for more in ("A.rollout.checkpoint_engine.backend=nixl", "A.rollout.quantization=fp8"):
        plan = planned(f"{only} {more}")
        assert plan.tasks["rollout"].weight_sync == "full"
        assert "rollout.checkpoint_engine.backend" not in changes(plan)


def test_a_workloads_weight_sync_survives_export_and_replanning():
    plan = hetrl.plan(FAR, job(mode="async", engine="verl-fsdp"), solver="split")
    backend = "actor_rollout_ref.rollout.checkpoint_engine.backend"
    assert f"{backend}=delta_sharded" in export(plan).overrides
    typed = plan.to_dict()
    assert hetrl.evaluate(typed).tasks == plan.tasks
    again = hetrl.plan(FAR, plan.workload, from_plan=plan, evaluations=1)
    assert again.estimate.step_seconds <= plan.estimate.step_seconds

    del typed["tasks"]["rollout"]["weight_sync"]  # as an earlier release stored it
    assert f"{backend}=nccl" in export(load_plan(typed)).overrides
    typed["tasks"]["rollout"]["weight_sync"], typed["workload"]["rollout_precision"] = "delta", "fp8"
    with pytest.raises(InputError, match="weight_sync: is 'delta'"):
        export(load_plan(typed))


def test_a_plan_keeps_what_is_learnt_and_drops_a_caveat_that_it_removes(check, launch):
    more = f"""{TOOLS} {FILTER} A.model.lora_rank=8 A.actor.ppo_epochs=2 A.rollout.enforce_eager=True"""
    plan = hetrl.plan(NEAR, verl=launch(more), evaluations=8, **MEANS)
    assert changes(plan)
    assert plan.workload == check(more).workload
    assert check("", base=export(plan).script).tasks == plan.tasks

    more = """model_engine=megatron A.actor.megatron.pipeline_model_parallel_size=2 trainer.nnodes=1
    A.actor.megatron.virtual_pipeline_model_parallel_size=2 A.actor.megatron.context_parallel_size=4"""
    assert check(more).workload.unmodelled == ("an interleaved pipeline",)
    plan = hetrl.plan(NEAR, verl=launch(more), evaluations=8, **MEANS)
    assert plan.workload.unmodelled is None
    assert "interleaved" not in " ".join([*plan.estimate.assumptions, *export(plan).warnings])


def test_figures_may_be_edited_in_a_launchs_plan_and_its_settings_may_not(check):
    typed = check(f"{TOOLS} {FILTER}").to_dict()
    typed["workload"] |= {"oversampling": 2, "tool_seconds": 5, "reward_seconds": 1, "unmodelled": None}
    typed["workload"]["turns"]["mean"] = 2
    assert export(load_plan(typed)).overrides
    typed["workload"]["epochs_per_step"] = 2
    with pytest.raises(InputError, match="were edited"):
        export(load_plan(typed))


def test_a_plan_from_before_workloads_had_lora_still_exports(check):
    typed = check("A.model.lora_rank=8").to_dict()
    del typed["workload"]["lora"], typed["tasks"]["actor_train"]["weight_bits"]
    old = load_plan(typed)
    typed["launch"]["digest"] = _digest(old.workload, old.tasks)
    assert old.tasks["actor_train"].lora
    assert "actor_rollout_ref.model.lora_rank=8" in export(hetrl.evaluate(typed)).overrides


def test_under_lora_the_reference_is_the_actor_and_fsdp_holds_fp32_by_default(check):
    default, half = (
        check("A.model.lora_rank=8"),
        check("A.model.lora_rank=8 A.actor.fsdp_config.model_dtype=bf16"),
    )
    assert [plan.tasks["actor_train"].weight_bits for plan in (default, half)] == [32, 16]
    assert half.tasks["reference"].model_copy(update={"order": 0}) == half.tasks["actor_logprob"].model_copy(
        update={"order": 0}
    )
    assert half.workload.unmodelled is None


def test_lora_on_70b_finds_the_fit_that_check_finds(check):
    nodes = [{"name": "a", "gpu": "A100-SXM-80GB", "gpus": 4}, {"name": "r", "gpu": "RTX-4090", "gpus": 8}]
    actor, cluster = "meta-llama/Llama-3.1-70B", {"nodes": nodes}
    more = f"""A.model.path={actor} trainer.n_gpus_per_node=4 A.model.lora_rank=32
    A.actor.fsdp_config.model_dtype=bf16 A.actor.fsdp_config.param_offload=True
    A.rollout.tensor_model_parallel_size=4 A.rollout.gpu_memory_utilization=0.8
    A.actor.ppo_max_token_len_per_gpu=9216"""
    checked = check(more, cluster)
    workload = checked.to_dict()["workload"]
    del workload["engine"]
    plan = hetrl.plan(cluster, workload, evaluations=20)
    assert (checked.estimate.fits != "no", plan.estimate.fits) == (True, "yes")
    assert plan.estimate.step_seconds <= checked.estimate.step_seconds
    with pytest.raises(NoFitError):
        hetrl.plan(cluster, workload | {"lora": None, "engine": "verl-fsdp"}, evaluations=5)


def test_shared_weights_count_once_in_the_proof_that_nothing_fits():
    cluster = load_cluster(
        {"nodes": [{"name": "a", "gpu": "A100-SXM-80GB", "gpus": 4, "host_memory_gib": 160}]}
    )
    workload = job(actor="meta-llama/Llama-3.1-70B", engine="verl-fsdp")
    assert cannot_fit(verl_evaluator(cluster, load_workload(workload)))
    assert not cannot_fit(verl_evaluator(cluster, load_workload(workload | {"lora": {"rank": 32}})))


def test_an_expert_parallel_engine_is_costed_as_it_runs(check):
    engine = "A.rollout.tensor_model_parallel_size=2 A.rollout.data_parallel_size=8"
    plan = check(f"A.model.path={MOE} trainer.nnodes=2 {engine} A.rollout.expert_parallel_size=16")
    rollout = plan.tasks["rollout"]
    assert (rollout.expert_parallel, [len(replica.gpus) for replica in rollout.replicas]) == (8, [2] * 8)
    assert check(f"trainer.nnodes=2 {engine}").tasks["rollout"].expert_parallel is None


@pytest.mark.parametrize(
    ("changed", "sizes"),
    [
        ({}, {(1, 1), (2, 1), (4, 1), (8, 1)}),
        ({"actor": "Qwen/Qwen2.5-7B", "rollout_precision": "fp8"}, {(1, 1), (2, 1), (4, 1)}),
        # An expert has 768 rows, which are six of FP8's blocks.
        (
            {"actor": MOE, "rollout_precision": "fp8"},
            {(1, 1), (1, 2), (1, 4), (1, 8), (2, 1), (2, 2), (2, 4), (4, 2)},
        ),
    ],
)
def test_the_engines_that_the_search_tries(changed, sizes):
    cost = verl_evaluator(load_cluster(NEAR), load_workload(job(**changed))).costs["rollout"]
    assert set(engine_sizes(cost, 8, 8)) == sizes


@pytest.mark.parametrize("engine", ["verl", None])
def test_235b_on_256_gpus_gets_megatron_with_whole_experts(engine):
    cluster = {"nodes": [{"name": "n", "count": 32} | _NODE | {"nic_gbps": 3200}]}
    sizes = {
        "prompts_per_step": 512,
        "responses_per_prompt": 16,
        "response_tokens": {"mean": 4000, "max": 8192},
    }
    plan = hetrl.plan(cluster, job(actor="Qwen/Qwen3-235B-A22B", engine=engine, **sizes), evaluations=6)
    task = plan.tasks["actor_train"]
    assert (plan.workload.engine, task.expert_parallel > 1) == ("verl-megatron", True)
    gpus = task.expert_parallel * len(task.replicas[0].stages[0].gpus)
    assert f"actor_rollout_ref.actor.megatron.expert_model_parallel_size={gpus}" in export(plan).overrides


TODAY = {
    "stale": {"mode": "async", "max_staleness": 4},
    "lora": {"lora": {"rank": 16}, "epochs_per_step": 3, "old_logprobs": "rollout"},
    "merged": {"lora": {"rank": 16}, "mode": "async", "engine": "verl-megatron"},
    "fp16 lora": {"lora": {"rank": 16}, "precision": "fp16", "algorithm": "ppo", "engine": "verl-fsdp"},
    "fp8": {"rollout_precision": "fp8", "oversampling": 2.5, "reward_seconds": 0.1},
    "agent": {"turns": {"mean": 3, "max": 8}, "tool_seconds": {"mean": 2, "max": 9}, "tool_tokens": 150},
    "judge": {"reward": "Qwen/Qwen3-0.6B", "reward_tokens": {"mean": 90, "max": 256}, "oversampling": 2},
    "images": {"actor": "Qwen/Qwen2.5-VL-7B-Instruct", "image_tokens": 100},
    "experts": {"actor": MOE, "engine": "verl-megatron"},
}


@pytest.mark.parametrize("name", TODAY)
def test_an_export_reads_back_as_its_workload_and_its_step(check, name):
    plan = hetrl.plan(CLUSTERS["alike"], job(**TODAY[name]), evaluations=8)
    plan = with_divided_experts(plan) if name == "experts" else plan
    assert hetrl.evaluate(plan.to_dict()).tasks == plan.tasks
    own = plan.workload
    figures = own.model_dump(include={"tool_tokens", "oversampling", "reward_seconds", "image_tokens"})
    figures |= {"mean_prompt": own.prompt.mean, "mean_response": own.response.mean}
    if own.turns:
        figures |= {"mean_turns": 3, "tool_seconds": 2, "max_tool_seconds": 9}
    figures["reward_tokens"] = own.reward_tokens and own.reward_tokens.mean
    checked = check("", plan.cluster, json.dumps(export(plan).overrides), **figures)
    assert (checked.workload, checked.tasks) == (own, plan.tasks)
    assert checked.estimate.step_seconds == approx(plan.estimate.step_seconds)


@pytest.mark.parametrize(
    ("changed", "phrase"),
    [
        ({"turns": 3}, "multi_turn.function_tool_path"),
        ({"training": {"environment": "tools.py:step"}}, "verl cannot call training.environment"),
        (TODAY["judge"], "training.reward_function that takes reward_router_address"),
        (TODAY["fp8"], "the plan is for an oversampling of 2.5"),
    ],
)
def test_an_export_names_what_verl_still_needs(changed, phrase):
    plan = hetrl.plan(CLUSTERS["alike"], job(engine="verl-fsdp", **changed), evaluations=1)
    assert phrase in " ".join(export(plan).warnings)
