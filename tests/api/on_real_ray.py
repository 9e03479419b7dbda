"""Run by test_real_ray.py, in a network namespace of its own."""

import json
import os
import sqlite3
import subprocess
import sys
import tempfile
from contextlib import closing
from pathlib import Path

import httpx2
import pytest

from hetrl.api.store import run_queries
from hetrl.api.store.database import DATABASE_FILE
from hetrl.launcher.local import environment
from tests.api.serving import TRAINABLE, reaching, served, until
from tests.isolation import raise_loopback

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
    raise_loopback()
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


def test_a_run_queues_is_cancelled_resumes_and_outlives_the_server_and_rays_memory(
    dashboard, config, tmp_path
):
    with served(tmp_path, "--config", config) as server:
        client = server.client
        path = held_run(client)
        run = client.get(path).json()
        assert reserved_gpus(dashboard) == 1
        assert dashboard.get(f"/api/jobs/{run['ray_job_id']}").json()["driver_info"]
        (tmp_path / "other").mkdir()
        with served(tmp_path / "other", "--config", config) as rival:  # which knows nothing of the first run
            waiting = rival.client.post(
                "/v1/runs", json={"plan_id": rival.client.post("/v1/plans", json=SPECS).json()["id"]}
            )
            detail = until(lambda: reaching(rival.client, waiting.headers["location"], "pending")["detail"])
            assert detail == "it waits for fast: the plan needs 1 of its GPUs, and 0 of 1 are free"
            rival.client.delete(waiting.headers["location"])
            reaching(rival.client, waiting.headers["location"], "cancelled")
        assert client.delete(path).json()["state"] == "cancelling"
        assert reaching(client, path, "cancelled")["steps_done"] == 2
        until(lambda: reserved_gpus(dashboard) == 0)

        assert client.post(f"{path}/resume").status_code == 202
        until(lambda: reaching(client, path, "running")["logs"].count("Step 2/5") == 2, seconds=300)
        server.process.kill()
    (tmp_path / "hold").unlink()
    with closing(sqlite3.connect(tmp_path / "data" / DATABASE_FILE)) as database:
        job = f"/api/jobs/{run_queries.get_run(database, run['id']).run.ray_job_id}"
    until(lambda: dashboard.get(job).json()["status"] == "SUCCEEDED")
    assert dashboard.delete(job).is_success
    with served(tmp_path, "--config", config) as server:
        run = reaching(server.client, path, "succeeded")
    measured = [json.loads(line) for line in Path(run["folder"], "metrics.jsonl").read_text().splitlines()]
    assert [step["step"] for step in run["steps"]] == [1, 2, 3, 4, 5]
    assert all(step.items() >= line.items() for step, line in zip(run["steps"], measured, strict=True))
    assert Path(run["model"], "config.json").exists()
