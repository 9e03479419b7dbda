"""`hetrl apply` and `profile` against the tests' Ray, on nodes x and y. The last test kills y."""

import json
import signal
import subprocess
import sys
import time
from contextlib import contextmanager
from pathlib import Path

import psutil
import pytest
from ray.experimental.internal_kv import _internal_kv_list
from ray.util.placement_group import placement_group, placement_group_table, remove_placement_group
from transformers import AutoModelForCausalLM, AutoTokenizer

from hetrl.errors import RunError
from hetrl.launcher.claims import Claim
from hetrl.launcher.reservation import reserved
from hetrl.nodes.listing import live_nodes
from hetrl.nodes.matching import LABEL, find_node
from hetrl.spec.load import load_cluster
from tests.cases import cluster, task
from tests.on_ray.plans import workload
from tests.on_ray.probes import is_free, until
from tests.tiny_runs import REWARD, replica, typed_plan

pytestmark = pytest.mark.xdist_group("ray")

NODES = cluster(("x", 1), ("y", 1))
# The reward function is the user's way into a run. It halts one where a test is to strike.
TRAPS = """
import pathlib, time
HERE = pathlib.Path(__file__).parent

def halting(response, bonus):
    steps = [line for path in HERE.glob("run/metrics.jsonl") for line in path.read_text().splitlines()]
    if len(steps) == 3 and (HERE / "in-checkpoint").exists():
        (HERE / "halt-at-fsync").touch()  # see tests/startup
    if len(steps) == 5 and (HERE / "in-step").exists():
        (HERE / "in-step").unlink()
        time.sleep(600)
    return reward(response, bonus)
"""


@contextmanager
def anothers_gpus(count):
    group = placement_group([{"GPU": count}], bundle_label_selector=[{LABEL: "x"}])
    assert group.wait(60)
    until(lambda: find_node("x", live_nodes()).free_gpus == 3 - count)
    yield
    remove_placement_group(group)
    until(lambda: is_free("x"))


def on(job, *gpus, nodes=NODES):
    shares = [16 - len(gpus), *[1] * (len(gpus) - 1)]
    return typed_plan(job, nodes, others=task(*map(replica, shares, gpus)))


def test_a_worker_lands_on_the_planned_gpu_and_the_others_stay_free(ray_cluster):
    with reserved([Claim("x", find_node("x", live_nodes()), [2])]) as gpus:
        assert {name: gpu.location.gpu_id for name, gpu in gpus.items()} == {"x:2": "2"}
        until(lambda: find_node("x", live_nodes()).free_gpus == 2)
    until(lambda: is_free("x"))


def test_a_planned_gpu_that_another_job_has_is_named(ray_cluster):
    with (
        anothers_gpus(2),
        pytest.raises(RunError, match=r"x: GPU 0 is taken .* include 2"),
        reserved([Claim("x", find_node("x", live_nodes()), [0])]),
    ):
        pass


def test_a_dry_run_prints_the_mapping_and_reserves_nothing(apply, tmp_path):
    before = len(placement_group_table())
    out, _ = apply(on(workload(tmp_path, "llama", "grpo"), "y:0", "x:0"), "--dry-run", "--json").communicate()
    found = {row["gpu"]: row["node_id"] for row in json.loads(out)["placement"]}
    assert found == {f"{name}:0": find_node(name, live_nodes()).id for name in "xy"}
    assert len(placement_group_table()) == before
    assert not (tmp_path / "run").exists()


def test_a_dry_run_names_each_node_that_lacks_the_model(apply, tmp_path):
    plan = on(job := workload(tmp_path, "llama", "grpo"), "y:0", "x:0")
    Path(job["reference"], "model.safetensors").unlink()
    _, errors = (child := apply(plan, "--dry-run")).communicate()
    assert child.returncode == 4
    assert all(f"{node}: it lacks the safetensors of {job['reference']}" in errors for node in "xy")


def test_a_shortage_is_exit_4_with_each_node_and_what_it_lacks(apply, tmp_path):
    plan = on(workload(tmp_path, "llama", "grpo"), "x:0", "x:1", "z:0", nodes=cluster(("x", 2), ("z", 1)))
    with anothers_gpus(2):
        _, errors = (child := apply(plan, "--wait", "0")).communicate()
    assert child.returncode == 4
    assert "x: the plan needs 2 of its GPUs, and 1 of 3 are free" in errors
    assert "z: no Ray node has that" in errors


def test_a_profile_measures_what_is_free_and_reports_the_rest(ray_cluster, reserved_gpus):
    command = [
        sys.executable,
        "-m",
        "hetrl",
        "profile",
        "--ray",
        ray_cluster.address,
        "--wait",
        "300",
        "--json",
    ]
    with anothers_gpus(1):
        done = subprocess.run(command, capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stderr
    assert "Link x to y" in done.stderr
    assert all(f"{name} is left out: all of its GPUs are busy" in done.stderr for name in "abc")
    found = load_cluster(json.loads(done.stdout))
    x, y = (node for node in found.nodes if node.gpus)
    assert [(node.name, node.gpus, "nic_gbps" in node.measured) for node in (x, y)] == [
        ("x", 3, True),
        ("y", 1, True),
    ]
    assert (bool(x.gpu_link_gbyte_s), y.gpu_link_gbyte_s) == (True, None)
    assert [reading.of for reading in found.profile.readings if "(CPU)" in reading.source] == [
        "x:1",
        "x:2",
        "y:0",
    ]
    assert all(kind.cpu for kind in found.gpu_types.values())
    assert not _internal_kv_list("", namespace="hetrl-profile")
    until(lambda: is_free("y"))


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_gives_everything_back(apply, tmp_path, number):
    child = apply(on(workload(tmp_path, "llama", "grpo"), "x:0"), "--steps", "9999")
    assert any(line.startswith("x:0") for line in child.stderr)
    until(lambda: not is_free("x"))
    time.sleep(2)  # so that it is inside one of Ray's waits, which handle signals in their own way
    child.send_signal(number)
    errors = child.communicate()[1]
    assert "Traceback" not in errors
    assert "SIGTERM received" not in errors  # from Ray's own handler
    assert child.returncode == 128 + number


def test_a_run_outlives_its_driver_and_a_node_with_no_step_lost_or_taken_twice(
    apply, start, ray_cluster, tmp_path
):
    training = {"optimizer": "adamw", "learning_rate": 0.003, "checkpoint_every": 2, "steps": 7}
    job, run = workload(tmp_path, "tied-qwen3", "grpo", mode="async", training=training), tmp_path / "run"
    with start(typed_plan(job, others=task(replica(15, "a:0")))) as running:
        first = running.weights("actor_train")
        rewards = [running.step(number)[1]["reward"] for number in range(1, 8)]
        undisturbed = running.weights("actor_train")
    (tmp_path / "rewards.py").write_text(REWARD + TRAPS)
    job["training"]["reward_function"] = "rewards.py:halting"
    layouts = {
        "rollout": task(replica(15, "x:0", micro_batch=15)),
        "actor_train": task(replica(15, "y:0=3 | x:0=1")),
    }
    plan = typed_plan(job, NODES, others=task(replica(15, "y:0")), **layouts)

    def halted(trap):
        (tmp_path / trap).touch()
        child = apply(plan, "--json")
        until(lambda: not (tmp_path / trap).exists() or child.poll() is not None)
        assert child.poll() is None, child.communicate()[1]
        return child

    halted("in-checkpoint").kill()
    until(lambda: is_free("x") and is_free("y"))
    assert list(run.glob("scratch/*/actor/weights/*.safetensors"))
    assert [path.name for path in run.glob("checkpoints/*")] == ["step-000002"]

    child, doomed = halted("in-step"), find_node("y", live_nodes()).id
    (raylet,) = (
        p
        for p in psutil.Process(ray_cluster.pid).children()
        if p.name() == "raylet" and doomed in str(p.cmdline())
    )
    raylet.kill()
    out, errors = child.communicate()
    assert child.returncode == 0, errors
    assert (
        errors.index("Resuming after step 2")
        < errors.index("again without y")
        < errors.index("Resuming after step 4")
    )
    assert [row["gpu"] for row in json.loads(out)["placement"]] == ["x:0"]

    lines = [json.loads(line) for line in (run / "metrics.jsonl").read_text().splitlines()]
    assert [(line["step"], line["reward"]) for line in lines] == list(enumerate(rewards, 1))
    for name, tensor in AutoModelForCausalLM.from_pretrained(run / "model").named_parameters():
        assert (tensor - undisturbed[name]).norm() <= 1e-3 * (tensor - first[name]).norm()
    assert AutoTokenizer.from_pretrained(run / "model").encode("12") == [3, 4]

    events = [
        event for event in json.loads((run / "trace.json").read_text())["traceEvents"] if event["ph"] == "X"
    ]
    assert [event["args"]["step"] for event in events if event["name"] == "rollout"] == [*range(1, 8)]
    rollout, reference = (next(e for e in events if e["name"] == name) for name in ("rollout", "reference"))
    assert max(rollout["ts"], reference["ts"]) < min(e["ts"] + e["dur"] for e in (rollout, reference))

    saved = {path: path.read_bytes() for path in run.glob("checkpoints/**/*.*")}
    _, errors = (child := apply(on(job, "y:0", nodes=cluster(("y", 1))), "--steps", "8")).communicate()
    assert child.returncode == 4
    assert "without y, no GPU is left" in errors
    assert saved == {path: path.read_bytes() for path in run.glob("checkpoints/**/*.*")}
