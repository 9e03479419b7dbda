"""Exports under verl's own Hydra config, its `validate_config`, and the rules that it checks only later."""

import json
from unittest import mock

import pytest

import hetrl
from hetrl.backends.verl.export import export
from hetrl.spec.model_source import load_model
from hetrl.verl.placement import decode
from tests.cases import link
from tests.verl.jobs import with_divided_experts
from tests.verl.later_rules import broken_rules, gpus_of, tree
from tests.verl.real import answer, needs_verl

pytestmark = needs_verl

SMALL, MEDIUM, LARGE, MOE = (f"Qwen/Qwen{name}" for name in ("3-0.6B", "2.5-7B", "3-14B", "3-30B-A3B"))
MODELS = {name: load_model(name) for name in (SMALL, MEDIUM, LARGE, MOE)}
AWKWARD = '/data/it\'s a "b", [c]={d} ${e} $(f) é\\/train.parquet'

H100, A100, L40S = "H100-SXM-80GB", "A100-SXM-40GB", "L40S"
LONG = {"response_tokens": {"mean": 6000, "max": 32768}}
TEXT = {"data": AWKWARD, "prompt_key": "null", "reward_function": "/my rewards/a.py:score", "steps": 7}
# Each is planned for both engines: its nodes, and how its workload differs.
JOBS = {
    "uneven": ([(A100, 4), (A100, 2)], {"actor": SMALL, "training": TEXT}),
    "odd": ([(L40S, 3), (A100, 4)], {"actor": SMALL, "algorithm": "ppo", "prompts_per_step": 84}),
    "fixed": ([(A100, 4)], {"actor": SMALL, "algorithm": "ppo", "updates_per_step": 2}),
    "mixed": ([(H100, 4), (A100, 8)], {"actor": LARGE, "updates_per_step": 4}),
    "mixed-ppo": ([(H100, 4), (A100, 4)], {"algorithm": "ppo", "critic": SMALL, "updates_per_step": 2}),
    "experts": ([(H100, 8), (H100, 8)], {"actor": MOE, "old_logprobs": "rollout"}),
    "long": ([(A100, 8)], LONG),
    "judged": ([(H100, 4), (L40S, 2)], {"reward": SMALL, "reference": "none"}),
    "fp16": ([(A100, 2), ("L4", 4)], {"actor": SMALL, "precision": "fp16", "algorithm": "ppo"}),
    "async": ([(H100, 4), (L40S, 8)], {"mode": "async", "updates_per_step": 2}),
    "async-ppo": ([(H100, 8), (L40S, 4)], {"mode": "async", "algorithm": "ppo"}),
    "async-judged": ([(H100, 4), (A100, 4), (L40S, 2)], {"mode": "async", "reward": SMALL}),
    "async-long": ([(H100, 8), (A100, 4)], {"mode": "async", "actor": LARGE, **LONG}),
    "lora": ([(A100, 4)], {"lora": {"rank": 32}, "epochs_per_step": 4, "old_logprobs": "rollout"}),
    "stale-lora": ([(H100, 4), (L40S, 4)], {"mode": "async", "max_staleness": 4, "lora": {"rank": 8}}),
    "agent": ([(H100, 4)], {"turns": {"mean": 3, "max": 8}, "tool_tokens": 100, "rollout_precision": "fp8"}),
    "verdicts": ([(H100, 4), (L40S, 2)], {"reward": SMALL, "reward_tokens": 256, "oversampling": 1.5}),
    "far": ([(H100, 4), (H100, 4)], {"mode": "async"}),
    "divided": ([(H100, 8)], {"actor": MOE}),
}
CASES = [f"{job}/{engine}" for job in JOBS for engine in ("verl-fsdp", "verl-megatron")]
ROLLOUT = "actor_rollout_ref.rollout"
CONTROLS = {
    "unknown": "actor_rollout_ref.actor.megatron.grad_offload=True",
    "invalid": "actor_rollout_ref.actor.ppo_micro_batch_size=2",
    "unbuildable": f"{ROLLOUT}.pipeline_model_parallel_size=2",
    "late": f"{ROLLOUT}.tensor_model_parallel_size=5",
}


def planned(case):
    job, engine = case.split("/")
    nodes, changes = JOBS[job]
    cluster = {"nodes": [{"name": f"n{i}", "gpu": gpu, "gpus": gpus} for i, (gpu, gpus) in enumerate(nodes)]}
    if job == "far":
        cluster = {"nodes": [own | {"region": own["name"]} for own in cluster["nodes"]]}
        cluster["links"] = [link("n0", "n1", 2)]
    workload = {
        "algorithm": "grpo",
        "actor": MEDIUM,
        "prompts_per_step": 96,
        "responses_per_prompt": 4,
        "prompt_tokens": {"mean": 200, "max": 512},
        "response_tokens": {"mean": 800, "max": 2048},
    }
    with mock.patch("hetrl.searches.alternative", return_value={}):  # a second search, which no export shows
        plan = hetrl.plan(cluster, workload | changes, engine=engine, evaluations=30)
    edits = {"fixed": with_fixed_micro_batches, "divided": with_divided_experts}
    return edits[job](plan) if job in edits else plan


def with_fixed_micro_batches(plan):
    """The search always packs them by tokens, but a person may not."""
    typed = plan.to_dict()
    for task in typed["tasks"].values():
        if task.pop("max_tokens", None):
            task["replicas"] = [replica | {"micro_batch": 2} for replica in task["replicas"]]
    return hetrl.evaluate(typed)


@pytest.fixture(scope="module")
def exports():
    return {case: export(planned(case)) for case in CASES}


@pytest.fixture(scope="module")
def outcomes(exports, tmp_path_factory):
    folder = tmp_path_factory.mktemp("exports")
    lists = {case: exports[case].overrides for case in CASES}
    lists |= {name: [*lists["fixed/verl-megatron"], override] for name, override in CONTROLS.items()}
    (folder / "lists.json").write_text(json.dumps(lists))
    return answer("configs.py", folder, folder / "lists.json")


@pytest.mark.parametrize("case", CASES)
def test_verl_takes_the_export_and_asks_for_the_pools_of_its_placement(case, exports, outcomes):
    assert "error" not in outcomes[case], outcomes[case]["error"]
    assert broken_rules(**outcomes[case], models=MODELS) == []

    config = tree(outcomes[case]["config"])
    variables = vars(config.ray_kwargs.ray_init.runtime_env.env_vars)
    separate = config.trainer.v1.trainer_mode == "separate_async"
    assert variables == exports[case].env | ({"VERL_LOGGING_LEVEL": "WARN"} if separate else {})
    assert (config.trainer.logger, config.trainer.val_before_train) == (["console"], False)
    placement, reward = decode(variables["HETRL_PLACEMENT"]), config.reward.reward_model
    pools = {"trainer": config.trainer} | ({"reward": reward} if reward.enable_resource_pool else {})
    for name, pool in pools.items():
        assert [len(group.gpus) for group in placement.pop(name)] == [pool.n_gpus_per_node] * pool.nnodes
    rollout_gpus = sum(len(group.gpus) for groups in placement.values() for group in groups)
    assert rollout_gpus == gpus_of(config.actor_rollout_ref.rollout)


def test_the_plans_are_varied(outcomes):
    configs = [tree(outcomes[case]["config"]) for case in CASES]
    kinds = {
        (
            config.actor_rollout_ref.actor.strategy,
            config.algorithm.adv_estimator,
            config.trainer.v1.trainer_mode,
        )
        for config in configs
    }
    assert len({(engine, algorithm, mode == "sync") for engine, algorithm, mode in kinds}) == 8
    assert "separate_async" in {mode for *_, mode in kinds}
    assert {config.actor_rollout_ref.actor.use_dynamic_bsz for config in configs} == {True, False}


@pytest.mark.parametrize("engine", ["verl-fsdp", "verl-megatron"])
def test_each_kind_of_job_reaches_the_keys_that_verl_reads(outcomes, engine):
    lora, stale, agent, verdicts, far, divided = (
        tree(outcomes[f"{job}/{engine}"]["config"])
        for job in ("lora", "stale-lora", "agent", "verdicts", "far", "divided")
    )
    model, rollout = lora.actor_rollout_ref.model, agent.actor_rollout_ref.rollout
    assert (model.lora_rank, model.lora.rank) == ((32, 0) if engine == "verl-fsdp" else (0, 32))
    assert (lora.actor_rollout_ref.actor.ppo_epochs, lora.algorithm.rollout_correction.rollout_is) == (
        4,
        None,
    )
    assert (stale.trainer.v1.sampler.max_off_policy_threshold, stale.actor_rollout_ref.model.lora.merge) == (
        5,
        True,
    )
    assert stale.algorithm.rollout_correction.rollout_is == "token"
    assert (rollout.multi_turn.max_assistant_turns, rollout.agent.default_agent_loop) == (8, "tool_agent")
    assert (rollout.quantization, rollout.response_length) == ("fp8", 2048 + 7 * 100)
    judge = verdicts.reward.reward_model
    assert (verdicts.algorithm.filter_groups.enable, judge.enable_resource_pool) == (True, True)
    assert (judge.rollout.response_length, judge.rollout.enforce_eager) == (256, False)
    assert far.actor_rollout_ref.rollout.checkpoint_engine.backend == "delta_sharded"
    rollout = divided.actor_rollout_ref.rollout
    assert (rollout.data_parallel_size, rollout.expert_parallel_size) == (4, 8)


def test_the_users_text_arrives_as_it_was(outcomes):
    config = tree(outcomes["uneven/verl-fsdp"]["config"])
    assert (config.data.train_files, config.data.prompt_key) == (AWKWARD, "null")
    assert config.reward.custom_reward_function.name == "/my rewards/a.py:score"


def test_each_stage_of_the_check_can_fail(outcomes):
    assert "Could not override" in outcomes["unknown"]["error"]
    assert "You have set both" in outcomes["invalid"]["error"]
    assert "not implemented pipeline_model_parallel_size" in outcomes["unbuildable"]["error"]
    assert "rollout: replicas fill the pool" in broken_rules(**outcomes["late"], models=MODELS)
