"""`check`, `plan --verl` and `export` on a launch of the user's own."""

import json
import re
import shlex
from pathlib import Path

import pytest

from hetrl import planner
from hetrl.backends.verl.export import export
from tests.verl.scripts import SCRIPTS, arguments_from_bash

LAUNCH = """algorithm.adv_estimator=grpo A.model.path=Qwen/Qwen2.5-1.5B-Instruct trainer.nnodes=1
trainer.n_gpus_per_node=8 data.train_batch_size=64 data.max_prompt_length=512 data.max_response_length=1024
A.actor.ppo_mini_batch_size=32 A.actor.ppo_micro_batch_size_per_gpu=2 A.rollout.name=vllm A.rollout.n=4
A.rollout.log_prob_micro_batch_size_per_gpu=2 A.rollout.tensor_model_parallel_size=1"""
CHECK, PLAN = "check nodes.json --verl launch.sh", "plan nodes.json --verl launch.sh"
VERDICT = f"{CHECK} --time-limit 0"


def write(more="", gpu="H100-SXM", gpus=8, count=1, entry="verl.trainer.main_ppo", launch=LAUNCH, **node):
    node |= {"name": "n", "gpu": gpu, "gpus": gpus, "count": count, "nic_gbps": 1600, "host_memory_gib": 2048}
    Path("nodes.json").write_text(json.dumps({"nodes": [node]}))
    words = f"{launch} {more}".replace("A.", "actor_rollout_ref.").split()
    Path("launch.sh").write_text(" \\\n  ".join([f"python3 -m {entry}", *words]) + "\n")


def said(result):
    return " ".join(f"{result.out} {result.err}".split())


def test_a_script_comes_back_with_its_comments_variables_and_slurm_sizes(hetrl):
    write(count=2)
    Path("launch.sh").write_text(script := SCRIPTS["remax"])
    assert hetrl(f"{PLAN} --evaluations 8 -o plan.json").code == 0
    code, edited, table = hetrl("export plan.json --to verl")
    assert code == 0
    assert edited.startswith("#!/bin/bash\n#SBATCH --nodes=2\n#SBATCH --gres=gpu:8\n# My experiment\n")
    assert re.search(r"trainer.n_gpus_per_node +4 +8", table)

    answer = json.loads(hetrl("export plan.json --to verl --json").out)
    assert {"key": "trainer.n_gpus_per_node", "from": 4, "to": 8} in answer["changes"]
    changed = {change["key"] for change in answer["changes"]}
    kept = [word for word in arguments_from_bash(script) if word.partition("=")[0] not in changed]
    assert [word for word in answer["overrides"] if word in kept] == kept
    assert arguments_from_bash(f"SLURM_NNODES=2\n{edited}", "x.y=1") == [*answer["overrides"], "x.y=1"]


def test_where_nothing_is_gained_nothing_changes(hetrl):
    write()
    hetrl(f"{PLAN} -o plan.json")
    Path("launch.sh").write_text(best := hetrl("export plan.json --to verl").out)
    assert "the launch is unchanged" in said(hetrl(f"{PLAN} -o plan.json"))
    assert hetrl("export plan.json --to verl").out == best
    assert json.loads(hetrl("export plan.json --to verl --json").out)["changes"] == []


@pytest.mark.parametrize(("more", "engine"), [("", "verl-megatron"), ("model_engine=megatron", "verl-fsdp")])
def test_the_engine_changes_only_when_asked(hetrl, more, engine):
    write(f"{more} A.actor.entropy_coeff=0.01")
    assert json.loads(hetrl(f"{PLAN} --evaluations 5 --json").out)["workload"]["engine"] != engine
    assert (
        json.loads(hetrl(f"{PLAN} --evaluations 5 --json --engine {engine}").out)["workload"]["engine"]
        == engine
    )


@pytest.mark.parametrize(
    ("more", "kept"),
    [
        ("A.actor.loss_agg_mode=seq-mean-token-sum-norm A.actor.loss_scale_factor=1024", set()),
        ("A.actor.loss_agg_mode=seq-mean-token-sum-norm", {"batch"}),
        ("A.actor.policy_loss.loss_mode=kl_cov", {"batch"}),
        ("A.actor.policy_loss.loss_mode=geo_mean", {"batch", "nodes"}),
    ],
)
def test_a_loss_that_depends_on_its_micro_batches_keeps_them(hetrl, more, kept):
    write(f"data.train_batch_size=1024 A.actor.ppo_mini_batch_size=1024 {more}", count=2)
    changed = {change["key"] for change in json.loads(hetrl(f"{PLAN} --json").out)["launch"]["changes"]}
    kinds = {"batch": r"actor\.(use_dynamic_bsz|ppo_m)", "nodes": "nnodes"}
    assert {kind for kind, key in kinds.items() if not re.search(key, " ".join(changed))} == kept


def test_figures_from_a_run_reach_check_and_plan(hetrl):
    write("A.rollout.multi_turn.enable=True")
    figures = "--mean-turns 3 --tool-seconds 2 --max-tool-seconds 7 --tool-tokens 50 --oversampling 2"
    figures += " --reward-seconds 0.5 --mean-response 200"
    checked, planned = (
        json.loads(hetrl(f"{command} {figures} --json").out)["workload"]
        for command in (VERDICT, f"{PLAN} --evaluations 2")
    )
    assert checked == planned
    assert (checked["turns"], checked["tool_seconds"]) == ({"mean": 3, "max": 5}, {"mean": 2, "max": 7})
    assert (checked["tool_tokens"], checked["oversampling"], checked["reward_seconds"]) == (50, 2, 0.5)


def test_adapters_are_not_lost_to_the_other_engine(hetrl):
    write("A.model.lora_rank=32")
    result = hetrl(f"{PLAN} --engine verl")
    assert (result.code, "LoRA" in result.err) == (2, True)


def test_an_export_names_what_no_listed_key_can_mend(hetrl):
    write("trainer.n_gpus_per_node=4 'trainer.experiment_name=on${trainer.n_gpus_per_node}'")
    Path("launch.sh").write_text("export CUDA_VISIBLE_DEVICES=4,5,6,7\n" + Path("launch.sh").read_text())
    hetrl(f"{PLAN} -o plan.json")
    told = said(hetrl("export plan.json --to verl"))
    for words in ("chose its GPUs at line 1", "experiment_name is made from", "will save no model"):
        assert words in told


def test_the_cheapest_plan_of_a_launch_leaves_nodes_out(hetrl):
    write("trainer.nnodes=2", count=2, price_per_hour=30)
    hetrl(f"{PLAN} --objective cost -o plan.json")
    assert "trainer.nnodes=1" in hetrl("export plan.json --to verl").out


def test_a_plan_whose_tasks_were_edited_is_not_exported(hetrl):
    write()
    plan = json.loads(hetrl(f"{PLAN} --evaluations 5 --json").out)
    plan["tasks"]["rollout"]["memory_share"] = 0.123
    Path("plan.json").write_text(json.dumps(plan))
    result = hetrl("export plan.json --to verl")
    assert (result.code, "its launch would not follow" in result.err) == (2, True)


def test_a_stored_plan_still_gives_its_script():
    path = Path(__file__).parents[1] / "fixtures/plan-launch-v1.json"
    script = export(planner.evaluate(path)).script
    assert "# My experiment" in script
    assert "trainer.n_gpus_per_node=8" in arguments_from_bash(script)


@pytest.mark.parametrize("given", ["", "A.rollout.max_model_len=262144"])
def test_the_engine_must_hold_one_sequence_of_the_whole_context(hetrl, given):
    write(more := f"A.model.path=Qwen/Qwen3-4B-Instruct-2507 {given}")
    result = hetrl(CHECK)
    assert (result.code, "use actor_rollout_ref.rollout.max_model_len=1536" in result.err) == (3, True)
    hetrl(f"{PLAN} --evaluations 5 -o plan.json")
    Path("launch.sh").write_text(hetrl("export plan.json --to verl").out)
    assert hetrl(VERDICT).code == 0
    write(f"{more} A.rollout.max_model_len=1536")
    assert hetrl(VERDICT).code == 0


def test_flash_attention_is_kept_off_a_v100(hetrl):
    write("A.rollout.dtype=float16 A.actor.fsdp_config.dtype=float16", gpu="V100-SXM2-32GB")
    result = hetrl(CHECK)
    assert (result.code, "needs Ampere" in result.err) == (3, True)
    Path("workload.json").write_text(
        json.dumps(json.loads(Path("workload.json").read_text()) | {"precision": "fp16"})
    )
    for command in (PLAN, "plan nodes.json workload.json --engine verl-fsdp"):
        assert hetrl(f"{command} --evaluations 5 -o plan.json").code == 0
        Path("mended.sh").write_text(script := hetrl("export plan.json --to verl").out)
        assert "attn_implementation=sdpa" in script
        assert hetrl("check nodes.json --verl mended.sh --time-limit 0").code == 0


@pytest.mark.parametrize(
    ("more", "words"),
    [
        ("trainer.use_legacy_worker_impl=auto", "has no key trainer.use_legacy_worker_impl"),
        ("A.actor.megatron.param_offload=True", "without model_engine=megatron"),
        ("+A.actor.clip_ratio_hihg=0.28", "did you mean actor_rollout_ref.actor.clip_ratio_high?"),
        ("+A.rollout.mine=1", "that section takes no other"),
        ("trainer.experiment_name=lr=3", "Hydra takes no bare = in trainer.experiment_name"),
        ("A.rollout.quantization=awq", "use fp8 or torchao"),
        ("+trainer.nnodes=1", "Hydra refuses to add it"),
    ],
)
def test_what_hydra_would_refuse_is_exit_3_and_is_not_planned(hetrl, more, words):
    write(more)
    for command in (CHECK, PLAN):
        result = hetrl(f"{command} -o plan.json")
        assert (result.code, words in said(result), "breaks none" in result.out) == (3, True, False)
    assert hetrl("export plan.json --to verl").code == 2


@pytest.mark.parametrize("path", ["/ckpt/step_400/hf", "$HOME/models/mine"])
def test_a_private_model_is_named_by_its_shape_and_keeps_its_path(hetrl, path):
    judge = "reward.reward_model"
    write(f"A.model.path={path} {judge}.enable=True {judge}.model_path=/rm {judge}.rollout.name=vllm")
    result = hetrl(CHECK)
    assert (result.code, "give --model" in result.err, "variable" in result.err) == (2, True, False)
    assert "give --reward-model" in hetrl(f"{CHECK} --model Qwen3-1.7B").err
    assert (
        hetrl(f"{PLAN} --model Qwen3-1.7B --reward-model Qwen3-0.6B --evaluations 5 -o plan.json").code == 0
    )
    assert f"actor_rollout_ref.model.path={path} " in hetrl("export plan.json --to verl").out


def test_what_fits_only_under_its_caps_is_told_up_to_which_means(hetrl):
    write("trainer.n_gpus_per_node=1 A.actor.ppo_micro_batch_size_per_gpu=128", gpus=1)
    result = hetrl(VERDICT)
    assert result.code == 0
    prompt, response = map(
        int, re.search(r"mean prompt of (\d+) .*? response of (\d+)", said(result)).groups()
    )
    assert hetrl(f"{VERDICT} --mean-prompt {prompt} --mean-response {response}").code == 0
    assert hetrl(f"{VERDICT} --mean-prompt {prompt + 8} --mean-response {response + 16}").code == 3
    write("trainer.n_gpus_per_node=1 A.model.path=Qwen/Qwen3-8B", gpus=1)
    assert hetrl(VERDICT).code == 3


def test_quantised_weights_take_less_room(hetrl):
    experts = "A.model.path=Qwen/Qwen3-30B-A3B trainer.nnodes=4 A.rollout.max_model_len=1536 A.rollout.n=8"
    write(experts, count=4)
    assert hetrl(VERDICT).code == 3
    write(f"{experts} A.rollout.quantization=fp8", count=4)
    assert hetrl(VERDICT).code == 0


def test_verls_own_recipe_for_72b_on_32_gpus_fits(hetrl):
    """From docs/perf/device_tuning.rst."""
    more = """A.model.path=Qwen/Qwen2-72B-Instruct trainer.nnodes=4 data.train_batch_size=1024 A.rollout.n=5
    data.max_response_length=512 A.actor.ppo_mini_batch_size=256 A.actor.use_dynamic_bsz=True
    A.actor.ppo_max_token_len_per_gpu=24000 A.actor.use_kl_loss=True A.actor.fsdp_config.param_offload=True
    A.actor.fsdp_config.optimizer_offload=True A.rollout.tensor_model_parallel_size=16
    A.rollout.gpu_memory_utilization=0.6"""
    write(more, gpu="H800", count=4)
    assert hetrl(f"{VERDICT} --mean-prompt 110 --mean-response 330").code == 0


def test_an_entry_of_ones_own_is_not_held_to_verls_defaults(hetrl):
    write(
        "+mine.depth=3 algorithm.theirs=1",
        entry="recipe.mine.main",
        launch=LAUNCH.replace("A.rollout.name=vllm", ""),
    )
    result = hetrl(VERDICT)
    assert (result.code, "config of 'recipe.mine.main' was not read" in said(result)) == (0, True)


def test_a_comment_that_cuts_the_command_is_named_and_stops_it(hetrl):
    write()
    Path("launch.sh").write_text(
        Path("launch.sh").read_text().replace("rollout.n=4 \\", "rollout.n=4 \\  # why")
    )
    result = hetrl(CHECK)
    assert (result.code, "line 12: its comment ends the command" in result.err) == (3, True)


def test_the_verdict_is_out_before_the_search_and_the_command_saves_the_better_plan(
    hetrl, capsys, monkeypatch
):
    write()
    search, printed = planner.plan, []

    def watched(*arguments, **keywords):
        printed.append(capsys.readouterr().out)
        return search(*arguments, **keywords)

    monkeypatch.setattr("hetrl.planner.plan", watched)
    command = re.search(r"To save this plan: hetrl (.*)", said(hetrl(f"{CHECK} --mean-response 300")))[1]
    assert "predicted to fit in every phase" in " ".join(printed[0].split())
    assert shlex.split(command)[-4:] == ["--mean-response", "300", "-o", "plan.json"]
    assert hetrl(command).code == 0
    assert hetrl("export plan.json --to verl").code == 0
