"""What `hetrl apply` hands to verl, and what it does with the run's folder. tests/verl has the real runs."""

import json
import re
import shutil
import signal
import sys
from pathlib import Path

import pytest

from hetrl import planner
from hetrl.verl.hook import MODULE

FIXTURES = Path(__file__).parents[1] / "fixtures"
# A Python whose Ray has every node, and whose verl notes its arguments, resumes, and saves its last step.
PYTHON = f"""#!{sys.executable}
import json, os, sys
from pathlib import Path
from hetrl.verl.placement import decode
if sys.argv[2].endswith("verl_main"):
    names = [group.node for pool in decode(os.environ["HETRL_PLACEMENT"]).values() for group in pool]
    nodes = dict.fromkeys(names, ["id", "10.0.0.1", "", {{}}, 2, 2, 6])
    print("hetrl-answer:" + json.dumps({{"nodes": nodes}}))
elif sys.argv[1] == "-m":
    Path("started.json").write_text(json.dumps([sys.argv[1:], dict(os.environ)]))
    given = dict(word.partition("=")[::2] for word in sys.argv[3:])
    folder, last = Path(given["trainer.default_local_dir"].strip("'")), given["trainer.total_training_steps"]
    tracker = folder / "latest_checkpointed_iteration.txt"
    for step in range(int(tracker.read_text()) if tracker.exists() else 0, int(last)):
        print(f"step:{{step + 1}} - timing_s/gen:31.0 - timing_s/update_actor:12.0 - timing_s/step:45.0")
    (model := folder / f"global_step_{{last}}/actor/huggingface").mkdir(parents=True)
    (model / "model.safetensors").write_text(last)
    tracker.write_text(last)
"""
SCRIPT = """export NCCL_DEBUG=INFO
python3 prepare.py
ray job submit -- python3 -m verl.trainer.main_ppo --config-name ppo_trainer algorithm.adv_estimator=grpo \\
  data.train_files="['train.parquet']" data.train_batch_size=${BATCH:-16} A.model.path=Qwen/Qwen3-0.6B \\
  A.actor.ppo_mini_batch_size=16 A.actor.use_dynamic_bsz=True A.actor.ppo_max_token_len_per_gpu=2048 \\
  A.rollout.name=vllm trainer.n_gpus_per_node=2 ray_kwargs.ray_init.num_cpus=8 """
APPLY = "apply plan.json --ray auto --python ./python -o run --steps"


@pytest.fixture(autouse=True)
def _python(_folder):
    Path("python").write_text(PYTHON)
    Path("python").chmod(0o700)
    Path("job").mkdir()
    Path("job/train.parquet").write_text("rows")
    handler = signal.getsignal(signal.SIGTERM)
    yield
    signal.signal(signal.SIGTERM, handler)


def plan_launch(more="", before=""):
    Path("job/train.sh").write_text(before + SCRIPT.replace(" A.", " actor_rollout_ref.") + more)
    planner.plan("cluster.json", verl="job/train.sh", evaluations=3).save("plan.json")


def plan_workload(**training):
    job = json.loads(Path("workload.json").read_text()) | {
        "training": {"data": "job/train.parquet"} | training
    }
    planner.plan("cluster.json", job, engine="verl-fsdp", evaluations=3).save("plan.json")


def started():
    return json.loads(Path("started.json").read_text())


def steps_in(log):
    return [int(step) for step in re.findall(r"step:(\d+) - ", log)]


def test_a_launch_is_started_as_its_script_would_start_it_here(hetrl, monkeypatch):
    plan_launch("trainer.experiment_name=$WHO")
    monkeypatch.setenv("WHO", "me")
    monkeypatch.setenv("BATCH", "32")
    code, _, errors = hetrl(f"{APPLY} 1")
    assert code == 0
    words, variables = started()
    assert words[:4] == ["-m", "verl.trainer.main_ppo", "--config-name", "ppo_trainer"]
    assert {f"data.train_files=[{Path('job/train.parquet').absolute()}]", "trainer.experiment_name=me"} < set(
        words
    )
    assert not any("num_cpus" in word for word in words)
    assert (variables["NCCL_DEBUG"], variables["VERL_USE_EXTERNAL_MODULES"]) == ("INFO", MODULE)
    for warning in (
        "data.train_batch_size=32 changes the plan's",
        "without `ray job submit --`",
        "at line 2",
    ):
        assert warning in errors


def test_a_launch_that_was_only_checked_is_pinned_too(hetrl):
    plan_launch()
    assert hetrl("check cluster.json --verl job/train.sh --time-limit 0 -o plan.json").code == 0
    assert hetrl(f"{APPLY} 1").code == 0
    assert "HETRL_PLACEMENT" in started()[1]


@pytest.mark.parametrize(
    ("more", "words", "mend"),
    [
        ("trainer.experiment_name=$(whoami)", "apply runs no script", "trainer.experiment_name=me"),
        ("custom_reward_function.path=r.py", "ignores it", "reward.custom_reward_function.path=r.py"),
    ],
)
def test_what_would_not_run_as_the_user_means_is_refused_until_it_is_given(hetrl, more, words, mend):
    plan_launch(more)
    code, _, errors = hetrl(f"{APPLY} 1")
    assert (code, words in errors, Path("run").exists()) == (2, True, False)
    assert hetrl(f"{APPLY} 1 -- {mend}").code == 0


def test_text_that_verl_would_fill_in_is_refused(hetrl):
    plan_workload(data="/data/${oc.env:TOKEN}")
    code, _, errors = hetrl(f"{APPLY} 1")
    assert (code, "data.train_files: has ${ in it" in errors) == (2, True)


@pytest.mark.parametrize("plan", [plan_launch, plan_workload])
def test_every_run_saves_its_model_and_resumes_only_itself(hetrl, plan):
    plan()
    assert steps_in(hetrl(f"{APPLY} 2").err) == [1, 2]
    assert "trainer.save_freq=10" in started()[0]
    assert "has taken 2 steps already" in hetrl(f"{APPLY} 2").err
    assert steps_in(hetrl(f"{APPLY} 3").err) == [3]
    assert steps_in(hetrl(f"{APPLY} 1 -o other").err) == [1]
    assert [Path(run, "model/model.safetensors").read_text() for run in ("run", "other")] == ["3", "1"]

    Path("job/train.parquet").write_text("other rows")
    code, _, errors = hetrl(f"{APPLY} 4")
    assert (code, "the data have changed" in errors) == (2, True)


def test_a_launchs_own_folder_is_used_and_not_resumed_by_another_run(hetrl):
    plan_launch("trainer.default_local_dir=mine trainer.save_freq=7")
    assert hetrl(f"{APPLY} 2").code == 0
    assert Path("mine/global_step_2").is_dir()
    assert [word for word in started()[0] if "save_freq" in word] == ["trainer.save_freq=7"]
    for mode in ("disable", "auto"):
        code, _, errors = hetrl(f"{APPLY} 3 -o other -- trainer.resume_mode={mode}")
        assert (code, "which this run did not write" in errors) == (2, True)


def test_the_users_own_checkpoints_are_resumed_only_when_asked_and_never_written_over(hetrl):
    for step in (1, 2):
        Path(f"mine/global_step_{step}").mkdir(parents=True)
    Path("mine/latest_checkpointed_iteration.txt").write_text("2")
    plan_launch("trainer.default_local_dir=mine")
    assert "resume_mode=auto to go on" in hetrl(f"{APPLY} 3").err
    earlier = "trainer.resume_mode=resume_path trainer.resume_from_path=mine/global_step_1"
    assert "could write over" in hetrl(f"{APPLY} 3 -- {earlier}").err
    errors = hetrl(f"{APPLY} 3 -- trainer.resume_mode=auto").err
    assert (steps_in(errors), "resumes from step 2, which this run did not take" in errors) == ([3], True)


@pytest.mark.parametrize("first", ["", "actor_rollout_ref.actor.clip_ratio=0.1"])
def test_another_experiment_does_not_take_over_a_run(hetrl, first):
    plan_launch(first)
    hetrl(f"{APPLY} 1")
    assert hetrl(f"{APPLY} 2 -- actor_rollout_ref.actor.optim.lr=1e-7").code == 0
    plan_launch("" if first else "actor_rollout_ref.actor.clip_ratio=0.3")
    code, _, errors = hetrl(f"{APPLY} 2")
    assert (code, "is a run whose actor_rollout_ref.actor.clip_ratio" in errors) == (2, True)


def test_the_scripts_folder_and_the_files_that_it_reads_count(hetrl):
    Path("train.parquet").write_text("others")
    Path("job/settings.sh").write_text("LR=5e-06")
    plan_launch(
        "actor_rollout_ref.actor.optim.lr=${LR:-1e-6} trainer.default_local_dir=out",
        "cd job\n. ./settings.sh\n",
    )
    assert hetrl(f"{APPLY} 1").code == 0
    words, _ = json.loads(Path("job/started.json").read_text())
    assert {
        f"data.train_files=[{Path('job/train.parquet').absolute()}]",
        "actor_rollout_ref.actor.optim.lr=5e-06",
    } < set(words)
    assert Path("job/out/global_step_1").is_dir()


@pytest.mark.parametrize(
    ("before", "words"),
    [
        (". ./absent.sh", "reads './absent.sh', which is not here"),
        ("cd absent", "which is not here"),
        ("[ $# -ge 1 ] || exit 1", "exits before verl"),
    ],
)
def test_a_script_that_would_not_reach_verl_here_is_refused(hetrl, before, words):
    plan_launch(before=f"{before}\n")
    code, _, errors = hetrl(f"{APPLY} 1")
    assert (code, words in errors) == (2, True)


def test_the_users_files_in_a_run_are_left_alone(hetrl):
    plan_workload()
    hetrl(f"{APPLY} 1")
    own = [
        Path("run", name) for name in ("model/README.md", "scratch/notes", "checkpoints/global_step_1/notes")
    ]
    for path in own:
        path.parent.mkdir(exist_ok=True)
        path.write_text("mine")
    assert [hetrl(f"{APPLY} {steps}").code for steps in (2, 3, 4)] == [0, 0, 0]
    assert [path.read_text() for path in own] == ["mine"] * 3
    assert not Path("run/checkpoints/global_step_2").exists()

    Path("run/model/model.safetensors").write_text("tuned further")
    assert hetrl(f"{APPLY} 5").code == 2
    assert Path("run/model/model.safetensors").read_text() == "tuned further"


def test_a_run_of_the_first_release_goes_on_from_its_checkpoint(hetrl):
    Path("run/checkpoints/global_step_2").mkdir(parents=True)
    Path("run/checkpoints/latest_checkpointed_iteration.txt").write_text("2")
    Path("run/verl.log").write_text("earlier")
    for name in ("plan.json", "run/applied-plan.json"):
        shutil.copy(FIXTURES / "plan-verl-v1.json", name)
    assert steps_in(hetrl(f"{APPLY} 3").err) == [3]
    assert Path("run/verl-1.log").read_text() == "earlier"


def test_a_stored_run_of_a_launch_goes_on_from_its_checkpoint(hetrl):
    shutil.copytree(FIXTURES / "run-verl-v1", "run")
    shutil.copy(FIXTURES / "plan-launch-v1.json", "plan.json")
    Path("run/checkpoints/global_step_2").mkdir(parents=True)
    Path("run/checkpoints/latest_checkpointed_iteration.txt").write_text("2")
    assert steps_in(hetrl(f"{APPLY} 3").err) == [3]


def test_a_run_shows_its_phases_once_it_has_a_step_after_warm_up(hetrl):
    plan_workload()
    code, out, errors = hetrl(f"{APPLY} 1")
    assert (code, out) == (0, "")
    assert "Warning: verl finished, but no phase was measured" in errors

    code, out, _ = hetrl(f"{APPLY} 4")
    assert code == 0
    assert re.search(r"Phase +Predicted +Measured.*\nactor_train +[\d.]+ s +12.0 s", out, re.DOTALL)
    assert hetrl("calibrate plan.json --from run/verl.log").code == 0


def test_an_agent_is_not_trained_without_its_tools(hetrl):
    plan_workload(environment="tools.py:step")
    result = hetrl(f"{APPLY} 1")
    assert (result.code, "verl cannot call training.environment" in result.err) == (2, True)
    result = hetrl(f"{APPLY} 1 -- actor_rollout_ref.rollout.multi_turn.function_tool_path=tools.py")
    assert (result.code, "training.environment" in result.err) == (0, False)
