"""Run by test_real_ray.py, in a network namespace of its own."""

import fcntl
import json
import os
import socket
import struct
import subprocess
import sys
import tempfile
from pathlib import Path

import httpx2
import pytest

from hetrl.launcher.local import environment
from tests.api.serving import TRAINABLE, reaching, served, until

DASHBOARD = "http://127.0.0.1:8265"
REWARD = """
import itertools, os, pathlib, time
calls = itertools.count()

def reward(response, answer):
    assert "working_dir_files" not in os.getcwd()  # Ray's, which nodes would delete for each other
    if next(calls) == 2 * 8:  # the first of step 3
        while pathlib.Path(__file__).with_name("hold").exists():
            time.sleep(0.05)
    return float(answer in response)
"""
SPECS = TRAINABLE | {
    "cluster": TRAINABLE["cluster"] | {"nodes": TRAINABLE["cluster"]["nodes"][:1], "links": []},
    "workload": TRAINABLE["workload"]
    | {
        "prompts_per_step": 2,
        "responses_per_prompt": 4,
        "training": {"data": "digits", "reward_function": "echo"},
    },
}


@pytest.fixture(scope="module")
def dashboard():
    assert [name for _, name in socket.if_nameindex() if name.startswith(("en", "eth", "wl"))] == []
    with socket.socket() as probe:
        fcntl.ioctl(probe, 0x8914, struct.pack("16sH22x", b"lo", 1))  # SIOCSIFFLAGS, IFF_UP
    with tempfile.TemporaryDirectory(prefix="hr", dir="/tmp", ignore_cleanup_errors=True) as home:
        Path(home, "ray_bootstrap_config.yaml").write_text("{}")
        start = [sys.executable, "-m", "ray.scripts.scripts", "start", "--head", f"--temp-dir={home}"]
        start += ["--node-ip-address=127.0.0.1", "--dashboard-host=127.0.0.1", "--labels=hetrl/node=fast"]
        start += ["--num-gpus=1", "--num-cpus=2", f"--object-store-memory={200 * 2**20}"]
        subprocess.run(start, env=environment() | {"HOME": home}, check=True)
        headers = {"Authorization": f"Bearer {os.environ['RAY_AUTH_TOKEN']}"}
        with httpx2.Client(base_url=DASHBOARD, headers=headers, timeout=60, trust_env=False) as client:
            yield client


@pytest.fixture
def config(dashboard, tmp_path):
    (tmp_path / "reward.py").write_text(REWARD)
    (tmp_path / "hold").touch()
    rows = [json.dumps({"prompt": f"{digit}:", "answer": str(digit)}) for digit in range(10)]
    (tmp_path / "digits.jsonl").write_text("\n".join(rows))
    cluster = {"address": DASHBOARD, "runs_folder": str(tmp_path / "it's runs"), "python": sys.executable}
    document = {
        "ray_clusters": {"lab": cluster | {"token_variable": "RAY_AUTH_TOKEN"}},
        "datasets": {"digits": str(tmp_path / "digits.jsonl")},
        "reward_functions": {"echo": f"{tmp_path}/reward.py:reward"},
    }
    (tmp_path / "service.json").write_text(json.dumps(document))
    return tmp_path / "service.json"


def held_run(client):
    """The path of a run that has taken two steps of five, and waits in the third."""
    plan = client.post("/v1/plans", json=SPECS).json()
    reply = client.post("/v1/runs", json={"plan_id": plan["id"], "steps": 5})
    assert reply.status_code == 202, reply.text
    until(lambda: reaching(client, reply.headers["location"], "running")["steps_done"] == 2, seconds=300)
    return reply.headers["location"]


def reserved_gpus(dashboard):
    groups = dashboard.get("/api/v0/placement_groups?detail=1").json()["data"]["result"]["result"]
    bundles = [bundle for group in groups if group["state"] != "REMOVED" for bundle in group["bundles"]]
    return sum(bundle["unit_resources"].get("GPU", 0) for bundle in bundles)


def test_cancelling_frees_the_gpu(dashboard, config, tmp_path):
    with served(tmp_path, "--config", config) as server:
        path = held_run(server.client)
        assert reserved_gpus(dashboard) == 1
        assert dashboard.get(f"/api/jobs/{server.client.get(path).json()['ray_job_id']}").json()[
            "driver_info"
        ]
        assert server.client.delete(path).json()["state"] == "cancelling"
        assert reaching(server.client, path, "cancelled")["steps_done"] == 2
        until(lambda: reserved_gpus(dashboard) == 0)


def test_a_run_outlives_the_server_and_is_found_again(config, tmp_path):
    with served(tmp_path, "--config", config) as server:
        comparison = server.client.post("/v1/comparisons", json=SPECS).json()
        assert comparison["results"][0]["step_seconds"] > 0
        path = held_run(server.client)
        server.process.kill()
    with served(tmp_path, "--config", config) as server:
        assert (run := server.client.get(path).json())["state"] == "running"
        assert len(run["steps"]) == 2
        (tmp_path / "hold").unlink()
        run = reaching(server.client, path, "succeeded")
    measured = [json.loads(line) for line in Path(run["folder"], "metrics.jsonl").read_text().splitlines()]
    assert [step["step"] for step in run["steps"]] == [1, 2, 3, 4, 5]
    assert all(step.items() >= line.items() for step, line in zip(run["steps"], measured, strict=True))
    assert run["logs"].count("Step 2/5") == 1
    assert "The trained model is in" in run["logs"]
    assert Path(run["folder"], "model", "config.json").exists()
