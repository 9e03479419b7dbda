import csv
import json
import re
from contextlib import suppress
from pathlib import Path
from random import Random

import pytest

from hetrl.backends.verl.launch import Batching, Pool, Server
from hetrl.backends.verl.reading import read_launch
from hetrl.backends.verl.text.hints import Hints
from hetrl.errors import InputError
from tests.cases import TINY

SAMPLES = Path(__file__).parents[3] / "shared" / "samples"
BASE = "A.model.path=Qwen/Qwen3-8B algorithm.adv_estimator=grpo A.rollout.name=vllm"
DYNAMIC = f"{BASE} A.actor.use_dynamic_bsz=True"
FIXED = f"{BASE} A.actor.ppo_micro_batch_size_per_gpu=2 A.rollout.log_prob_micro_batch_size_per_gpu=4"
PPO = f"{FIXED} algorithm.adv_estimator=gae critic.model.path=Qwen3-4B "
PPO += "critic.ppo_micro_batch_size_per_gpu=8"
PIPELINE = f"{FIXED} model_engine=megatron A.actor.megatron.pipeline_model_parallel_size=4"
SEPARATE = f"{DYNAMIC} trainer.v1.trainer_mode=separate_async A.hybrid_engine=False"
SEPARATE += " +ray_kwargs.ray_init.runtime_env.env_vars.VERL_LOGGING_LEVEL=WARN"
POOL = "A.rollout.nnodes=1 A.rollout.checkpoint_engine.backend=nccl"
SPLIT = "+A.actor.megatron.override_transformer_config"
VERL = "python3 -m verl.trainer.main_ppo"
CLUSTER_SCRIPT = """#!/bin/bash
#SBATCH --job-name=rl --nodes=2
#SBATCH --gres=gpu:h100:4
set -xeuo pipefail
export VERL_USE_EXTERNAL_MODULES=mine
ROOT=${ROOT:-"${HOME}/rl"}
prompt=$((1024 * 2)); response=$((1024 * 6))
nodes=($(scontrol show hostnames "$SLURM_JOB_NODELIST"))
for ((i = 1; i < SLURM_NNODES; i++)); do
    srun -w "${nodes[$i]}" ray start --address "${nodes[0]}:6379" --block &
done
python3 prepare.py --out "$ROOT/data" data.size=3
SIZES=(
    trainer.nnodes="$SLURM_NNODES" trainer.n_gpus_per_node=$SLURM_GPUS_PER_NODE  # from the header
    data.max_prompt_length=$prompt data.max_response_length=$response
)
DEBUG=1 ray job submit --no-wait --working-dir "$(pwd)" \\
    -- python3 -m recipe.dapo.main_dapo "${SIZES[@]}" \\
    data.train_files="['$ROOT/a.parquet', '$ROOT/b.parquet']" \\
    algorithm.adv_estimator=grpo A.model.path="$ROOT/models/Qwen2.5-7B-Instruct" \\
    A.actor.use_dynamic_bsz=True A.actor.ppo_max_token_len_per_gpu=$(((prompt + response) * 3)) \\
    trainer.experiment_name="run $(date +%F)" "$@" 2>&1 | tee "$ROOT/log"
"""


@pytest.fixture
def read(tmp_path):
    def read(text, *hints, encoding="utf-8"):
        path = tmp_path / "launch"
        path.write_text(text.replace("A.", "actor_rollout_ref."), encoding=encoding)
        return read_launch(str(path), Hints(*hints))

    return read


def problems(reading):
    return reading.notes.refused + reading.notes.broken


def is_sentence(note):
    return re.fullmatch(r"[A-Z].*\.|(verl |\w+\.\w).*", note)


def sample_rows():
    if not SAMPLES.is_dir():
        return []  # which skips the test
    with (SAMPLES / "INDEX.csv").open(encoding="utf-8") as file:
        return [row for row in csv.DictReader(file) if row["kind"] == "verl_overrides"]


@pytest.mark.parametrize("row", sample_rows(), ids=lambda row: row["file"])
def test_real_launches(row):
    reading = read_launch(str(SAMPLES / row["file"]))
    launch, broken = reading.launch, reading.notes.broken
    actor, gpus = launch.roles["actor"], launch.pools["trainer"].gpus
    found = {
        "gpus": gpus,
        "train_gpus": gpus,
        "rollout_gpus": launch.pools.get("rollout", Pool(0, 0)).gpus,
        "engine": launch.workload.engine.removeprefix("verl-"),
        "tp": actor.tensor,
        "pp": actor.pipeline,
        "dp": gpus // actor.replica_gpus,
        "rollout_tp": launch.rollout.tensor,
        "sequences_per_step": launch.workload.sequences,
        "critic": "critic" in launch.roles,
        "reference": "reference" in launch.roles,
        "max_tokens_per_gpu": actor.training.tokens,
    }
    expected = json.loads(row["expected"])
    held = expected.keys() - {"gpu", "gpu_gib", "fits"}
    assert {key: found[key] for key in held} == {key: expected[key] for key in held}
    assert broken == []


def test_unset_keys_take_verls_defaults(read):
    reading = read(DYNAMIC, None, 100.5)
    launch, workload = reading.launch, reading.launch.workload
    assert (workload.prompts_per_step, workload.updates_per_step, workload.reference) == (1024, 4, "none")
    assert (workload.prompt.mean, workload.response.mean, workload.response.max) == (512, 100.5, 512)
    assert (launch.pools, launch.rollout) == ({"trainer": Pool(1, 8)}, Server(2, 0.5, 256, context=40960))
    assert launch.roles["actor"].scoring == Batching(tokens=16384)
    assert problems(reading) + reading.notes.warnings == []


def test_a_cluster_script(read):
    reading = read(CLUSTER_SCRIPT)
    assert reading.launch.pools == {"trainer": Pool(2, 4)}
    assert reading.launch.workload.actor == "Qwen/Qwen2.5-7B"
    assert reading.launch.roles["actor"].training == Batching(tokens=24576)
    assert reading.arguments.env == {"VERL_USE_EXTERNAL_MODULES": "mine", "DEBUG": "1"}
    assert all(map(is_sentence, reading.notes.warnings + reading.notes.assumptions))
    assert any("shape of Qwen/Qwen2.5-7B" in each for each in reading.notes.assumptions)
    assert problems(reading) == []


@pytest.mark.parametrize(
    "text",
    [
        "# mine\r\n" + " \\ \r\n".join(FIXED.split()) + "  # last\r\n",
        "\n".join(f"- {word}" for word in FIXED.split()),
        ",\n".join(f'"{word}"' for word in FIXED.split()),
        json.dumps(FIXED.split()),
        f"Error executing job with overrides: {FIXED.split()}\nTraceback (most recent call last):",
        f"```bash\n$ nohup {VERL} {FIXED} > log 2>&1 &\n```",
        f"cat <<END \nit's a note \nEND \n{VERL} \\\n{FIXED} ",
        f"srun -N 1 bash -c 'cd /verl && {VERL} {FIXED}'",
        f"if [ $RANK = 0 ]; then {VERL} {FIXED}; else ray start; fi",
        f'echo {VERL} A.rollout.n=3\nARGS="{FIXED}"\npython verl/trainer/main_ppo.py $ARGS',
        "N=2\n" + FIXED.replace("=2", "=$N").replace(" ", "\n"),
        FIXED.replace(
            "=2", "=${A.rollout.tensor_model_parallel_size} A.rollout.tensor_model_parallel_size=2"
        ),
        f"{FIXED} trainer.nnodes=3 ++trainer.nnodes=1 A.rollout.n=4 ~A.rollout.n trainer.logger=[a, 'b c']",
    ],
)
def test_every_form_gives_the_same_launch(read, text):
    assert read(text).launch == read(FIXED).launch


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_files_from_windows(read, encoding):
    assert read(FIXED, encoding=encoding).launch == read(FIXED).launch


@pytest.mark.parametrize(
    ("text", "phrase"),
    [
        (f"{FIXED} A.actor.ppo_micro_batch_size=16", "both actor_rollout_ref.actor.ppo_micro_batch_size and"),
        (f"{FIXED} A.actor.use_kl_loss=True", "ref.log_prob_micro_batch_size_per_gpu is not set"),
        (f"{FIXED} A.actor.ppo_micro_batch_size_per_gpu=null A.actor.ppo_micro_batch_size=4", "all 8 ranks"),
        (f"{FIXED} data.train_batch_size=128", "256 is more than data.train_batch_size=128; use 128"),
        (f"{PPO} critic.ppo_mini_batch_size=2048", "critic.ppo_mini_batch_size=2048 is more than"),
        (
            f"{FIXED} trainer.use_v1=False A.actor.ppo_mini_batch_size=96",
            "use 64 or 128, or a batch of 960 or 1056",
        ),
        (f"{FIXED} A.rollout.tensor_model_parallel_size=3", "use 1, 2, 4 or 8"),
        (f"{FIXED} A.rollout.pipeline_model_parallel_size=2", "no pipelines"),
        (f"{FIXED} A.rollout.expert_parallel_size=4", "2 x 1; use 1 or 2"),
        (f"{FIXED} A.rollout.data_parallel_size=3", "use 1, 2 or 4"),
        (
            f"{FIXED} A.actor.ulysses_sequence_parallel_size=2 A.model.use_remove_padding=False",
            "Ulysses needs",
        ),
        (f"{FIXED} reward.reward_model.enable=True", "model_path is not set"),
        (f"{FIXED} trainer.n_gpu_per_node=4", "did you mean trainer.n_gpus_per_node?"),
        (f"{PIPELINE} A.actor.megatron.pipeline_model_parallel_size=8", "36 layers; use 4, or add"),
        (f"{FIXED} A.rollout.max_model_len=50000", "use at most 40960"),
        (
            f"{FIXED} reward.reward_model={{enable:True,model_path:Qwen3-0.6B}} "
            "reward.reward_model.rollout.name=vllm reward.reward_model.rollout.max_model_len=50000",
            "context of Qwen3-0.6B",
        ),
        (f"{FIXED} A.actor.fsdp_config.grad_offload=True", "grad_offload; remove it"),
        (FIXED.replace("A.rollout.name=vllm", ""), "actor_rollout_ref.rollout.name"),
        (f"{FIXED} algorithm.adv_estimator=grop", "did you mean grpo?"),
        (f"{VERL} {FIXED} A.actor.megatron.param_offload=True", "without model_engine=megatron"),
        (f"{PIPELINE} A.actor.fsdp_config.param_offload=True", "remove FSDP's keys"),
        (f"{PIPELINE} {SPLIT}.num_layers_in_first_pipeline_stage=8", "leave 28 of 36 layers"),
        (f"{PIPELINE} {SPLIT}.pipeline_model_parallel_layout='Et*18|t*18L'", "has 2 stages"),
        (f"{PIPELINE} A.actor.megatron.virtual_pipeline_model_parallel_size=2", "use 1 or 3"),
        (f"{SEPARATE} A.rollout.nnodes=1", "use nccl"),
        (f"{SEPARATE} {POOL} A.rollout.nnodes=0", "rollout pool empty"),
        (f"{SEPARATE} {POOL} A.actor.ppo_mini_batch_size=128", "is not data.train_batch_size=1024; use 8"),
        (f"{DYNAMIC} rollout.nnodes=1", "hybrid_engine=False"),
        (f"{DYNAMIC} async_training.require_batches=1 A.hybrid_engine=False", "streams prompts; use 0"),
    ],
)
def test_what_stops_a_launch(read, text, phrase):
    [sentence] = problems(read(text))
    assert phrase in sentence


@pytest.mark.parametrize(
    ("text", "phrase"),
    [
        (f"{FIXED} A.actor.ppo_mini_batch_size=96", "verl pads each step"),
        (f"{FIXED} +trainer.nnode=2", "did you mean trainer.nnodes?"),
        (f"{FIXED} custom_reward_function.path=r.py", "as reward.custom_reward_function.path"),
        (f"{FIXED} A.rollout.over_sample_rate=0.2", "finishes every response"),
        (f"{FIXED} trainer.use_v1=False algorithm.filter_groups.enable=True", "in its legacy trainer"),
        (f"{SEPARATE} {POOL} A.rollout.checkpoint_engine.backend=delta_sharded", "needs vLLM 0.29 to 0.31"),
        (f"{SEPARATE} {POOL}".replace("=WARN", "=INFO"), "VERL_LOGGING_LEVEL=WARN"),
        (f"{FIXED} data.max_response_length=50000", "stops at the 40960"),
        (f"{FIXED} A.rollout.enforce_eager=True", "longer than predicted"),
        (f"{FIXED} A.rollout.max_model_len=600", "cuts sequences short"),
        (f"{SEPARATE} {POOL} A.rollout.n_gpus_per_node=3", "leave 1 of"),
        (f"{VERL} --config-name mine {FIXED}", "'mine' was not read"),
        (f"{VERL} {FIXED} \\\n# A.rollout.n=2 \\\n trainer.nnodes=2", "from line 3 never reach verl"),
        (f"for n in 1 2; do {VERL} {FIXED} A.rollout.n=$n; done", "started 2 times"),
    ],
)
def test_what_only_needs_a_warning(read, text, phrase):
    reading = read(text)
    [warning] = reading.notes.warnings
    assert phrase in warning
    assert all(map(is_sentence, [warning, *reading.notes.assumptions]))
    assert problems(reading) == []


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (
            f"\nN=$(nproc)\n{VERL} {FIXED} trainer.nnodes=$N",
            r"trainer.nnodes: depends on the variable N.*line 2",
        ),
        (f"{VERL} {FIXED} A.model.path=$MINE", r"model.path: depends on the variable MINE at line 1"),
        (f"if probe; then {VERL} {FIXED} A.rollout.n=2; else {VERL} {FIXED}; fi", "condition at line 1"),
        (f"{FIXED} trainer.nnodes=$NODES", r"\$NODES"),
        (f"{FIXED} trainer.nnodes=two", "trainer.nnodes: expected a number"),
        (f"{FIXED} A.model.path=/models/mine/final", "model.path: model '/models/mine/final' is not"),
        (f"{FIXED}\nnnodes 2", "line 2: 'nnodes' is not an override"),
        (FIXED.replace("model.path", "model.pth"), "did you mean actor_rollout_ref.model.path"),
        ("trainer.nnodes=1", "model.path: missing"),
        ("", "no command that starts verl"),
        ('{"overrides": 3}', "expected a list of overrides"),
        ("(" * 5000, "line 1|nested too deeply"),
        ("text, and then \0", "is not text"),
    ],
    ids=lambda value: value[-30:],
)
def test_bad_input_is_refused(read, text, message):
    with pytest.raises(InputError, match=message):
        read(text)


def test_a_mean_over_its_cap_is_refused(read):
    with pytest.raises(InputError, match="--mean-prompt: 600 is more than"):
        read(FIXED, 600, None)


def test_old_spellings_are_read(read):
    text = f"{PPO} critic.model.fsdp_config.param_offload=True reward_model.enable=True"
    text += " reward_model.model.path=Qwen3-0.6B A.actor.use_kl_loss=True A.ref.log_prob_micro_batch_size=128"
    reading = read(text)
    assert reading.launch.roles["critic"].offloads_weights
    assert reading.launch.roles["reference"].scoring == Batching(16)
    assert reading.launch.workload.reward == "Qwen3-0.6B"
    assert reading.settings.given["critic.fsdp.param_offload"] is True
    assert "write it as critic.fsdp.param_offload" in problems(reading)[0]


def test_an_entry_of_ones_own_may_register_an_estimator(read):
    reading = read(f"python -m mine.main_ppo {FIXED} algorithm.adv_estimator=mine")
    assert any("unless your code registers it" in warning for warning in reading.notes.warnings)
    assert problems(reading) == []


def test_the_critic_keeps_its_micro_batch_only_on_the_verl_of_its_time(read):
    assert read(PPO).launch.roles["critic"].training == Batching(tokens=32768)
    assert read(f"{PPO} critic.model.fsdp_config.fsdp_size=-1").launch.roles["critic"].training == Batching(8)


@pytest.mark.parametrize(
    ("split", "layers"),
    [
        (".num_layers_in_last_pipeline_stage=6", (10, 10, 10, 6)),
        ("={num_layers_in_first_pipeline_stage:5,num_layers_in_last_pipeline_stage:7}", (5, 12, 12, 7)),
        (".pipeline_model_parallel_layout='Et*3|(t*5|)*6,tttL'", (8, 10, 10, 8)),
    ],
)
def test_uneven_stages_hold_for_the_reference_too(read, split, layers):
    roles = read(f"{PIPELINE} algorithm.use_kl_in_reward=True {SPLIT}{split}").launch.roles
    assert roles["actor"].layers == roles["reference"].layers == layers


def test_a_config_name_chooses_megatron(read):
    assert read(
        f"{VERL} --config-path=config --config-name='ppo_megatron_trainer.yaml' {FIXED}"
    ).launch.megatron


def test_the_engine_is_guessed_only_for_a_bare_list(read):
    text = f"{FIXED} A.actor.megatron.param_offload=True"
    assert read(text).launch.megatron
    assert not read(f"{VERL} {text}").launch.megatron


@pytest.mark.parametrize(
    "more", ["+A.model.override_config.max_position_embeddings=65536", "A.model.path=/elsewhere/Qwen3-8B"]
)
def test_a_context_that_may_be_longer_is_not_checked(read, more):
    reading = read(f"{FIXED} data.max_response_length=49000 A.rollout.max_model_len=50000 {more}")
    assert problems(reading) + reading.notes.warnings == []


@pytest.mark.parametrize(
    ("more", "adapted"),
    [
        ("A.model.lora_rank=8", ["actor"]),
        ("critic.model.lora_rank=8", ["critic"]),
        ("A.model.lora_rank=0", []),
    ],
)
def test_lora_marks_the_role_that_it_trains(read, more, adapted):
    roles = read(f"{PPO} A.actor.use_kl_loss=True {more}").launch.roles
    assert [name for name, role in roles.items() if role.lora] == adapted


def test_a_fully_async_step_is_between_two_weight_syncs(read):
    entry = "python -m verl.experimental.fully_async_policy.fully_async_main"
    launch = read(f"{entry} {DYNAMIC} data.train_batch_size=0 async_training.require_batches=2").launch
    assert (launch.workload.prompts_per_step, launch.workload.updates_per_step) == (2048, 8)
    assert launch.pools["rollout"] == Pool(1, 8)


def test_a_model_folder_that_is_here_is_read(read, tmp_path):
    (tmp_path / "Qwen3-8B").mkdir()
    (tmp_path / "Qwen3-8B" / "config.json").write_text(json.dumps(TINY))
    assert read(f"{FIXED} A.model.path=./Qwen3-8B").launch.workload.models["rollout"].layers == 8


def test_damaged_files_give_no_traceback(read):
    random, read_whole = Random(0), 0
    scraps = [*"'\"`$(){}[]\\\n;&|<>=#~-0", "$((", "${", "null", "9" * 40, "if ", " fi", "<<", "é"]
    for _ in range(300):
        text = random.choice([CLUSTER_SCRIPT, PPO, PIPELINE]).replace("Qwen/", "")
        for _ in range(random.randint(1, 3)):
            at = random.randrange(len(text))
            text = text[:at] + random.choice(scraps) + text[at + random.randint(0, 3) :]
        with suppress(InputError):
            read_whole += bool(read(text))
    assert 30 < read_whole < 270


def test_veomnis_sequence_parallelism_multiplies_the_token_budget(read):
    launch = (
        f"{DYNAMIC} model_engine=veomni data.max_response_length=1536 A.actor.ppo_max_token_len_per_gpu=512"
    )
    assert any("longest sequence" in own for own in problems(read(launch)))
    assert not problems(read(f"{launch} A.actor.veomni.ulysses_parallel_size=4"))
