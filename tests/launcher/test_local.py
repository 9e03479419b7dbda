"""`--local`: that its Ray keeps to itself, and that it trains."""

import json
import os
import subprocess
import sys
import time
from contextlib import suppress

import psutil
import pytest

import hetrl
from hetrl.catalog.example import WORKLOAD
from hetrl.launcher.local import QUIET, environment, local_ray
from hetrl.nodes.matching import LiveNode

# What Ray's head does as it starts, with every way out replaced by a record of the attempt.
START = """
import json, os, pathlib, sys
from unittest import mock
if sys.argv[2] == "private":
    from hetrl.launcher.local import make_home
    make_home(pathlib.Path(sys.argv[1]))
from ray._common.usage import usage_lib
from ray._private import services
with (
    mock.patch("requests.Session.request", return_value=mock.Mock(status_code=404)) as requests,
    mock.patch.object(services, "node_ip_address_from_perspective") as sockets,
):
    usage_lib.get_cluster_config_to_report(os.path.expanduser("~/ray_bootstrap_config.yaml"))
    services.get_node_ip_address()
reporting = [usage_lib.usage_stats_enabled(), "//" in usage_lib._usage_stats_report_url()]
print(json.dumps([requests.called, sockets.called, *reporting]))
"""


@pytest.mark.parametrize("mode", ["private", "default"])
def test_the_settings_stop_each_of_rays_ways_out(tmp_path, mode):
    default = {key: value for key, value in os.environ.items() if key not in QUIET}
    variables = (environment() if mode == "private" else default) | {"HOME": str(tmp_path)}
    done = subprocess.run(
        [sys.executable, "-c", START, tmp_path, mode], env=variables, capture_output=True, check=True
    )
    assert json.loads(done.stdout) == [mode == "default"] * 4


def test_it_has_no_dashboard_and_only_rays_core_listens_on_the_loopback():
    """With `ray[default]`, which the tests have, Ray would serve metrics and jobs from every node."""
    with local_ray([LiveNode("a", "", "", {}, 1, 1, 1)]) as started:
        processes = psutil.Process(started.pid).children(recursive=True)
        listening = {
            (process.name(), socket.laddr.ip.removeprefix("::ffff:"))
            for process in processes
            for socket in process.net_connections()
            if not socket.raddr
        }
        assert listening == {(name, "127.0.0.1") for name in ("gcs_server", "raylet", "ray::RuntimeEnvAgent")}
        idle = [process for process in processes if process.name() not in dict(listening)]
        assert [process.parent().name() for process in idle] == ["raylet", "raylet"]

        idle[0].parent().kill()
        deadline = time.monotonic() + 300
        with suppress(psutil.NoSuchProcess):
            while idle[0].status() != psutil.STATUS_ZOMBIE:
                assert time.monotonic() < deadline, "an agent has outlived its raylet"
                time.sleep(0.05)


def test_the_example_trains_calibrates_and_leaves_no_process(tmp_path):
    specs = (WORKLOAD.with_name(f"example-run-{name}.yaml") for name in ("cluster", "workload"))
    hetrl.plan(*specs, evaluations=20).save(tmp_path / "plan.json")
    variables = {key: value for key, value in os.environ.items() if not key.startswith("RAY_")}
    variables |= {"MARK": str(tmp_path), "CUDA_VISIBLE_DEVICES": ""}

    def run(command):
        arguments = [sys.executable, "-m", "hetrl", *command.split()]
        done = subprocess.run(arguments, cwd=tmp_path, env=variables, capture_output=True, text=True)
        assert done.returncode == 0, done.stderr
        return done

    done = run("apply plan.json --local --steps 25")
    assert "CPUs stand in" in done.stderr
    assert "Step 25/25" in done.stderr
    assert "Predicted  Measured on CPU" in done.stdout
    rewards = [
        json.loads(line)["reward"] for line in (tmp_path / "runs/plan/metrics.jsonl").read_text().splitlines()
    ]
    assert rewards[-1] > 3 * rewards[0]
    marks = [(process.info["environ"] or {}).get("MARK") for process in psutil.process_iter(["environ"])]
    assert str(tmp_path) not in marks
    assert "25 steps already" in run("apply plan.json --local --steps 25").stderr
    assert json.loads(run("calibrate plan.json --from runs/plan --json").stdout)["corrections"]["tasks"][
        "rollout"
    ]


def test_a_profile_of_this_machine_needs_no_ray_and_is_planned_as_it_is(tmp_path):
    (tmp_path / "ray.py").write_text("raise ImportError")
    command = [sys.executable, "-m", "hetrl", "profile", "--local", "--wait", "300", "-o", "cluster.yaml"]
    variables = os.environ | {"CUDA_VISIBLE_DEVICES": ""}
    done = subprocess.run(command, cwd=tmp_path, env=variables, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    plan = hetrl.plan(
        tmp_path / "cluster.yaml", WORKLOAD.with_name("example-run-workload.yaml"), evaluations=5
    )
    assert "CPUs stand in for GPUs: CPU." in plan.estimate.assumptions
    (reading,) = plan.cluster.profile.readings
    assert reading.figures.keys() == reading.spreads.keys() > {"fp32_tflops_256", "fp32_tflops_1024"}
