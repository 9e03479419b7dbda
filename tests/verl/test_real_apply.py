"""`hetrl apply` of a verl plan, against a real Ray and verl, with a stand-in for its training."""

import json
import os
import signal
import subprocess
import sys
from contextlib import contextmanager

import psutil
import pytest

import hetrl
from hetrl.verl.export import export
from hetrl.verl.quoting import quoted
from tests.cases import cluster, workload
from tests.verl.real import PYTHON, needs_verl, ray_for_verl, variables

pytestmark = needs_verl

AWKWARD = 'it\'s $(a) "b" ${c}; `d` é'


@pytest.fixture(scope="module")
def address():
    with ray_for_verl([("a", 2, 6), ("few-cpus", 2, 2)]) as started:
        yield started


@pytest.fixture
def apply(address, tmp_path):
    """Plans for one node, and starts `apply` in a Python that can import neither Ray nor PyTorch."""
    program = "import sys; sys.modules.update(ray=None, torch=None); from hetrl.cli import main; main()"

    @contextmanager
    def started(*options, node="a", modules="use_stand_in"):
        job = workload(reference=None, old_logprobs="recompute")
        hetrl.plan(cluster((node, 2)), job, engine="verl-fsdp", evaluations=5).save(tmp_path / "plan.json")
        command = [sys.executable, "-c", program, "apply", "plan.json", "--ray", address, "--python", PYTHON]
        with subprocess.Popen(
            [*command, *options],
            cwd=tmp_path,
            env=variables(VERL_USE_EXTERNAL_MODULES=modules),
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
        out, errors = process.communicate(timeout=900)
        return process.returncode, out, errors


def test_it_launches_verl_pinned_with_the_users_overrides_and_compares_the_phases(apply, tmp_path):
    (tmp_path / "run").mkdir()
    (tmp_path / "run/verl.log").write_text("earlier")
    further = [
        f"trainer.experiment_name={quoted(AWKWARD)}",
        "trainer.logger=[file]",
        "data.train_batch_size=8",
    ]
    code, out, errors = finished(
        apply("--steps", "3", "-o", "run", "--json", "--wait", "300", "--", *further)
    )
    assert code == 0, errors

    received = json.loads((tmp_path / "received.json").read_text())
    assert (received["experiment_name"], received["logger"]) == (AWKWARD, ["console", "file"])
    assert "Warning: data.train_batch_size=8 changes the plan's data.train_batch_size=64" in errors
    for text in (errors, (tmp_path / "run/verl.log").read_text()):
        assert "HetRL pinned global_pool, in rank order, to a:0" in text
        assert "\n(TaskRunnerV1 pid=1) step:3 - timing_s/gen:30.0" in text
    assert (tmp_path / "run/verl-1.log").read_text() == "earlier"

    answer, plan = json.loads(out), hetrl.evaluate(tmp_path / "run/applied-plan.json")
    assert set(export(plan).overrides) <= set(answer["command"])
    assert answer["times"]["actor_train"]["measured_seconds"] == 12
    assert answer["times"]["step"] == {
        "predicted_seconds": pytest.approx(plan.estimate.step_seconds, rel=1e-3),
        "measured_seconds": 52,
    }


def test_sigterm_ends_verl_while_its_log_streams_and_frees_its_gpus(apply, tmp_path):
    with apply("--steps", "1", "--wait", "300", "--", "trainer.experiment_name=endless") as process:
        assert any("step:1 - " in line for line in process.stderr)
        (verl,) = psutil.Process(process.pid).children()
        os.kill(process.pid, signal.SIGTERM)
        assert process.wait(900) == 128 + signal.SIGTERM
        assert not verl.is_running()
    (tmp_path / "received.json").unlink()

    code, out, errors = finished(apply("--dry-run", "--wait", "300"))
    assert code == 0, errors
    assert "a:0  127.0.0.1  rollout" in out
    assert not (tmp_path / "received.json").exists()


def test_the_real_trainers_failure_is_exit_4_with_its_last_error(apply):
    code, out, errors = finished(apply("--wait", "300", "--", "trainer.no_such_key=1", modules=""))
    assert (code, out) == (4, "")
    assert "Could not override 'trainer.no_such_key'" in errors.partition("Error: verl failed: ")[2]


def test_a_shortage_is_exit_4_with_the_node_and_what_it_lacks(apply, tmp_path):
    code, _, errors = finished(apply("--wait", "1", node="few-cpus"))
    assert code == 4
    assert "of its CPUs, as verl takes 3 with each GPU" in errors.partition("few-cpus: the plan needs")[2]
    assert not (tmp_path / "runs").exists()
