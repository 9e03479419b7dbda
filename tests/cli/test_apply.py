"""What `hetrl apply` says before any Ray is there. Runs are in tests/on_ray, launcher and verl."""

import json
import signal
import socket
from pathlib import Path

import pytest

from hetrl import planner
from tests.cases import TINY, cluster, replica, task, workload

EXPERTS = TINY | {"model_type": "mixtral", "num_local_experts": 4, "num_experts_per_tok": 2}


@pytest.fixture(autouse=True)
def _plan(_folder):
    save()
    handler = signal.getsignal(signal.SIGTERM)
    yield
    signal.signal(signal.SIGTERM, handler)


def save(gpus=2, memory_gib=40, **changes):
    layout = task(*(replica(1, f"a:{index}") for index in range(gpus)))
    job = workload(**{"prompts_per_step": gpus, "responses_per_prompt": 1} | changes)
    plan = {"cluster": cluster(("a", gpus), memory_gib=memory_gib), "workload": job}
    Path("plan.json").write_text(json.dumps(plan | {"tasks": {"rollout": layout, "actor_train": layout}}))


def save_for_verl():
    job = json.loads(Path("workload.json").read_text())
    job["actor"] = TINY | {"_name_or_path": "lab/tiny"}
    planner.plan("cluster.json", job, engine="verl-fsdp", evaluations=5).save("plan.json")


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ("", "either --ray ADDRESS or --local"),
        ("--local --ray auto", "either --ray ADDRESS or --local"),
        ("--local --steps 0", "--steps: '0' is too small"),
        ("--local -- trainer.test_freq=1", "'trainer.test_freq=1' is only for a verl plan"),
        ("--local --python python3", "--python is only for a verl plan"),
        ("--ray head", "--ray: expected the head's HOST:PORT"),
        ("--ray http://127.0.0.1:8265", "--ray: expected the head's HOST:PORT"),
    ],
)
def test_a_wrong_option_is_named(hetrl, options, words):
    code, _, errors = hetrl(f"apply plan.json {options}")
    assert code == 2
    assert words in errors


@pytest.mark.parametrize(
    ("changes", "code", "words"),
    [
        ({"actor": EXPERTS}, 2, "is a mixtral, and the torch engine runs llama"),
        ({"training": {"steps": -1}}, 2, "plan.json: workload.training.steps: -1 is too small"),
        ({"memory_gib": 0.01}, 3, "does not fit"),
        ({"gpus": 4096}, 4, "GiB for Ray and 4,096 workers"),
    ],
)
def test_a_plan_that_cannot_run_is_refused(hetrl, changes, code, words):
    save(**changes)
    result = hetrl("apply plan.json --local")
    assert result.code == code
    assert words in result.err
    assert not Path("runs").exists()


def test_a_plan_says_what_the_engine_cannot_run_and_that_it_is_unmeasured(hetrl):
    save(actor=EXPERTS)
    assumptions = " ".join(json.loads(hetrl("evaluate plan.json --json").out)["estimate"]["assumptions"])
    assert "`hetrl apply` cannot run this" in assumptions
    assert "has not been measured on a GPU" in assumptions


def test_an_address_with_no_ray_is_exit_4(hetrl):
    with socket.socket() as ours:  # bound, so that nothing else is there, and not listening
        ours.bind(("127.0.0.1", 0))
        code, _, errors = hetrl(f"apply plan.json --ray 127.0.0.1:{ours.getsockname()[1]}")
    assert code == 4
    assert "no Ray answers" in errors


def test_without_the_extra_it_says_how_to_install_it(hetrl, monkeypatch):
    monkeypatch.setattr("hetrl.launcher.dependencies.find_spec", lambda name: name != "torch")
    code, _, errors = hetrl("apply plan.json --local")
    assert code == 2
    assert "takes torch; install hetrl[run]" in errors


def test_a_local_dry_run_starts_nothing(hetrl):
    code, out, _ = hetrl("apply plan.json --local --dry-run")
    assert code == 0
    assert "a:1  127.0.0.1  rollout, actor_train" in out


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ("--local", "--local: cannot run verl"),
        ("--ray auto --python absent", "--python: absent is not a program"),
        ("--ray auto", "cannot load pinned verl (ModuleNotFoundError: No module named 'verl')"),
        ("--ray auto -- ~ray_kwargs", "ray_kwargs: would undo the pinning"),
        ("--ray auto -- --multirun", "expected an override for verl"),
    ],
)
def test_what_would_stop_verl_is_named_before_any_ray_is_asked(hetrl, monkeypatch, options, words):
    monkeypatch.setattr("hetrl.launcher.dependencies.find_spec", lambda _: None)  # a verl plan needs no extra
    save_for_verl()
    code, _, errors = hetrl(f"apply plan.json {options}")
    assert code == 2
    assert words in errors
    assert not Path("runs").exists()


@pytest.mark.parametrize("plan", ["run.json", "plan.json"])
def test_a_folder_of_the_users_is_not_taken_for_a_run(hetrl, plan):
    Path("plan.json").rename(plan)
    for name in ("model", "scratch"):
        Path(name).mkdir()
        Path(name, "mine").write_text(name)
    before = {path: path.read_bytes() for path in Path().rglob("*") if path.is_file()}
    code, _, errors = hetrl(f"apply {plan} --local -o .")
    assert (code, "is not a run" in errors) == (2, True)
    assert {path: path.read_bytes() for path in Path().rglob("*") if path.is_file()} == before
