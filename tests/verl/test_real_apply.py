"""`hetrl apply` with verl's own trainer and vLLM, on CPUs that a Ray of uneven nodes declares as GPUs."""

import json
import os
import re
import signal
import subprocess
import sys
from contextlib import contextmanager
from statistics import mean

import psutil
import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import hetrl
from hetrl.backends.verl.export import export
from hetrl.backends.verl.quoting import quoted
from tests.cases import cluster
from tests.verl.real import PYTHON, needs_vllm, ray_for_verl, variables
from tests.verl.task import write_launch, write_task

pytestmark = needs_vllm

SLOW = {"tflops": 0.001, "memory_gbyte_s": 0.01}  # so that even a tiny model gains from every GPU
CLUSTER = cluster(("big", 2), ("small", 1), **SLOW)
EVERY_GPU = "HetRL pinned global_pool, in rank order, to big:0 big:1 small:0"
AWKWARD = 'it\'s $(a) "b"; `d` é'
WITHOUT_RAY = "import sys; sys.modules.update(ray=None, torch=None); from hetrl.cli import main; main()"


@pytest.fixture(scope="module")
def address():
    with ray_for_verl([("big", 2, 16), ("small", 1, 6), ("few-cpus", 2, 2)]) as started:
        yield started


@pytest.fixture
def apply(address, tmp_path):
    """Starts `apply` of plan.json, in a Python that can import neither Ray nor PyTorch."""

    @contextmanager
    def started(*options):
        command = [sys.executable, "-c", WITHOUT_RAY, "apply", "plan.json", "--ray", address]
        with subprocess.Popen(
            [*command, "--python", PYTHON, "--wait", "300", *options],
            cwd=tmp_path,
            env=variables(),
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            text=True,
        ) as process:
            try:
                yield process
            finally:
                process.kill()

    return started


def finished(started):
    with started as process:
        out, errors = process.communicate(timeout=1800)
        return process.returncode, out, errors


def trained(started):
    code, out, errors = finished(started)
    assert code == 0, errors
    return json.loads(out), errors


def plan_workload(folder, nodes=CLUSTER, solver="hybrid", training=(), **changes):
    job = write_task(folder) | changes
    job["training"] |= dict(training)
    plan = hetrl.plan(nodes, job, engine="verl-fsdp", solver=solver)
    plan.save(folder / "plan.json")
    return plan


def rewards(log):
    """The mean of each step, by its number."""
    found = re.findall(r"\bstep:(\d+) - .*?critic/score/mean:(?:np\.\w+\()?([\d.]+)", log)
    return {int(step): float(reward) for step, reward in found}


def assert_learnt(log, steps):
    by_step = rewards(log)
    assert list(by_step) == list(range(1, steps + 1))
    values = list(by_step.values())
    assert mean(values[:2]) < 0.35 < 0.6 < mean(values[-3:]), values


def digit_share(folder):
    """Of the first token of an answer. The untrained model gives about 4 in 18."""
    model, tokenizer = AutoModelForCausalLM.from_pretrained(folder), AutoTokenizer.from_pretrained(folder)
    with torch.no_grad():
        logits = model(torch.tensor([tokenizer.encode("aa?:")])).logits[0, -1]
    return float(logits.softmax(0)[tokenizer.convert_tokens_to_ids(list("1234"))].sum())


def test_a_script_is_planned_and_trains_on_its_nodes_to_a_model_and_a_log_that_calibrates(apply, tmp_path):
    (tmp_path / "job").mkdir()
    one_of_each = cluster(
        ("big", 1), ("small", 1), **SLOW
    )  # since each GPU's processes take a minute to start
    plan = hetrl.plan(one_of_each, verl=write_launch(tmp_path / "job"))
    plan.save(tmp_path / "plan.json")
    further = f"trainer.experiment_name={quoted(AWKWARD)}"
    answer, errors = trained(apply("-o", "run", "--json", "--", further))

    log = (tmp_path / answer["log"]).read_text()
    assert "HetRL pinned global_pool, in rank order, to big:0 small:0" in log
    assert repr(AWKWARD) in log  # in the config that verl prints
    assert_learnt(log, steps=10)
    assert rewards(errors) == rewards(log)
    assert digit_share(tmp_path / "job/tiny") < 0.35 < 0.6 < digit_share(tmp_path / answer["model"])

    times = answer["times"]
    assert (
        0 < times["step"]["predicted_seconds"] < plan.estimate.step_seconds
    )  # at the log's lengths, not the caps
    assert all(times[phase]["measured_seconds"] > 0 for phase in ("rollout", "actor_train", "step"))
    command = ["calibrate", "plan.json", "--from", answer["log"], "-o", "cluster.json"]
    subprocess.run([sys.executable, "-m", "hetrl", *command], cwd=tmp_path, check=True)
    assert json.loads((tmp_path / "cluster.json").read_text())["corrections"]["tasks"]["rollout"]


@pytest.mark.long
def test_an_interrupted_run_resumes_and_another_starts_from_step_0(apply, tmp_path):
    plan_workload(tmp_path, training={"steps": 24, "checkpoint_every": 12})
    with apply("-o", "first") as process:
        assert any(re.search(r"\bstep:13 - ", line) for line in process.stderr)
        (verl,) = psutil.Process(process.pid).children()
        os.kill(process.pid, signal.SIGTERM)
        process.communicate(timeout=300)
        assert (process.returncode, verl.is_running()) == (128 + signal.SIGTERM, False)

    answer, log = trained(apply("-o", "first", "--json"))
    assert EVERY_GPU in log
    assert list(rewards(log)) == list(range(13, 25))
    assert rewards(log)[13] > 0.45
    assert rewards((tmp_path / "first/verl-1.log").read_text())[1] < 0.35
    assert digit_share(tmp_path / answer["model"]) > 0.6

    _, log = trained(apply("-o", "second", "--json", "--steps", "2"))
    assert list(rewards(log)) == [1, 2]
    assert rewards(log)[1] < 0.35


@pytest.mark.long
def test_ppo_learns_with_its_critic(apply, tmp_path):
    plan_workload(tmp_path, algorithm="ppo", training={"steps": 30, "critic_learning_rate": 0.003})
    answer, log = trained(apply("--json"))
    assert EVERY_GPU in log
    assert_learnt(log, steps=30)
    assert answer["times"]["critic_train"]["measured_seconds"] > 0
    assert digit_share(tmp_path / answer["model"]) > 0.6


@pytest.mark.long
def test_async_learns_with_a_rollout_pool_of_its_own(apply, tmp_path):
    plan_workload(tmp_path, solver="split", mode="async", training={"steps": 24})
    answer, log = trained(apply("--json"))
    assert "HetRL pinned global_pool, in rank order, to big:0,1" in log
    assert re.search(r"HetRL pinned rollout_pool_\d+, in rank order, to small:0", log)
    assert_learnt(log, steps=24)
    assert digit_share(tmp_path / answer["model"]) > 0.6


@pytest.mark.long
@pytest.mark.parametrize(
    ("nodes", "solver", "changes"),
    [
        (cluster(("small", 1), **SLOW), "hybrid", {"epochs_per_step": 2, "oversampling": 1.2}),
        (cluster(("big", 1), ("small", 1), **SLOW), "split", {"mode": "async", "max_staleness": 3}),
    ],
    ids=["sync", "stale"],
)
def test_adapters_learn_and_are_saved(apply, tmp_path, nodes, solver, changes):
    training = {"steps": 40, "learning_rate": 0.003}
    plan_workload(tmp_path, nodes, solver, training, lora={"rank": 8}, **changes)
    model = AutoModelForCausalLM.from_pretrained(tmp_path / "tiny")
    model.model.norm.weight.data *= 6  # or the frozen head could give no token a high probability
    model.save_pretrained(tmp_path / "tiny")
    answer, log = trained(apply("--json"))
    values = list(rewards(log).values())
    assert mean(values[-5:]) > mean(values[:5]) + 0.2, values
    assert (tmp_path / answer["model"] / "lora_adapter/adapter_model.safetensors").exists()


@pytest.mark.long
def test_an_export_saves_its_model_and_each_start_is_from_step_0(address, tmp_path):
    plan = plan_workload(tmp_path, cluster(("small", 1)), training={"steps": 2})
    settings = variables(RAY_ADDRESS=address, PATH=f"{PYTHON.parent}{os.pathsep}{os.environ['PATH']}")
    for _ in range(2):
        command = ["sh", "-c", export(plan).script]
        done = subprocess.run(
            command, cwd=tmp_path, env=settings, capture_output=True, text=True, timeout=1800
        )
        assert done.returncode == 0, done.stderr
        assert list(rewards(done.stdout)) == [1, 2]
    models = list(tmp_path.glob("checkpoints/*/*/global_step_2/actor/huggingface"))
    assert [digit_share(model) > 0 for model in models] == [True, True]


def test_the_trainers_failure_is_exit_4_with_its_last_error(apply, tmp_path):
    plan_workload(tmp_path)
    code, out, errors = finished(apply("--", "trainer.no_such_key=1"))
    assert (code, out) == (4, "")
    assert "Could not override 'trainer.no_such_key'" in errors.partition("Error: verl failed: ")[2]


def test_a_shortage_is_exit_4_with_the_node_and_what_it_lacks(apply, tmp_path):
    plan_workload(tmp_path, cluster(("few-cpus", 2)))
    code, _, errors = finished(apply("--wait", "1"))
    assert code == 4
    assert "of its CPUs, as verl takes 3 with each GPU" in errors.partition("few-cpus: the plan needs")[2]
    assert not (tmp_path / "runs").exists()
