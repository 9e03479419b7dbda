"""The service for tests: in this process, or as `hetrl serve` in one of its own."""

import json
import re
import subprocess
import sys
import time
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

import httpx2
import yaml
from fastapi.testclient import TestClient

from hetrl.api.app import create_app
from hetrl.api.config import Settings
from hetrl.api.examples import EXAMPLES
from hetrl.api.store.database import open_database
from hetrl.catalog.example import CLUSTER

SPECS = {key: EXAMPLES["PlanRequest"][key] for key in ("cluster", "workload")}
QUICK = SPECS | {"evaluations": 5}
PROFILES = Path(__file__).parents[2] / "profiles"
# Six tasks on eight unlike nodes, with no gap allowed.
ENDLESS = {
    "cluster": yaml.safe_load((PROFILES / "clusters/multi-continent.yaml").read_text()),
    "workload": yaml.safe_load((PROFILES / "workloads/qwen3-4b-ppo-async.yaml").read_text()),
    "evaluations": 299,
    "solver": "ilp",
    "gap": 0,
    "time_limit_seconds": 600,
}
TRAINABLE = {
    kind: yaml.safe_load(CLUSTER.with_name(f"example-run-{kind}.yaml").read_text())
    for kind in ("cluster", "workload")
} | {"evaluations": 5}
SCRIPT = """#!/bin/bash
source /etc/passwd
python3 -m verl.trainer.main_ppo algorithm.adv_estimator=grpo data.train_batch_size=16 \\
  data.max_prompt_length=128 data.max_response_length=512 actor_rollout_ref.model.path=/ckpt/ours \\
  actor_rollout_ref.actor.ppo_mini_batch_size=16 actor_rollout_ref.actor.use_dynamic_bsz=True \\
  actor_rollout_ref.rollout.name=vllm actor_rollout_ref.rollout.n=4 \\
  actor_rollout_ref.rollout.tensor_model_parallel_size=1 trainer.nnodes=1 trainer.n_gpus_per_node=1  # mine
"""
PRICED = {
    "nodes": [
        {"name": "a100", "gpu": "A100-SXM-40GB", "gpus": 4, "price_per_hour": 12},
        {"name": "l4", "gpu": "L4", "gpus": 1, "price_per_hour": 0.2},
    ]
}
ASYNC = {"Prefer": "respond-async"}
EAGER = "from hetrl.api.runs import manager; manager.POLL_SECONDS = 0.1"
TOKEN = "a-token-for-tests-0123456789"


def until(condition, seconds=120):
    """Its first true value. The limit is only so that a fault does not hang the tests."""
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.03)
    return value


def reaching(client, path, *states):
    """A job or a run, once it is in one of `states`."""

    def reached():
        document = client.get(path).json()
        assert document["state"] in states or not document["finished_at"], document
        return document["state"] in states and document

    return until(reached)


def problem(reply, status):
    assert (reply.status_code, reply.headers["content-type"]) == (status, "application/problem+json"), (
        reply.text
    )
    assert reply.json().keys() >= {"type", "title", "status", "detail"}
    assert reply.json()["status"] == status
    return reply.json()


@contextmanager
def in_process(folder, **settings):
    with open_database(folder) as database:
        app = create_app(Settings(folder, **settings), database)
        with TestClient(app, base_url="http://localhost:8000") as client:
            yield client


class Served(NamedTuple):
    process: subprocess.Popen
    url: str
    client: httpx2.Client
    log_path: object

    def log(self):
        return [json.loads(line) for line in self.log_path.read_text().splitlines()]


@contextmanager
def served(folder, *arguments, data_dir=None, prelude="", **options):
    """On a free loopback port, with its log and by default its data in `folder`. `prelude` is Python."""
    log_path = folder / "service.log"
    command = [sys.executable, "-c", f"{prelude}\nfrom hetrl.cli import main; main()", "serve", "--port", "0"]
    command += ["--data-dir", str(data_dir or folder / "data"), *map(str, arguments)]
    with log_path.open("w") as log, subprocess.Popen(command, stderr=log, **options) as process:

        def address():
            assert process.poll() is None, log_path.read_text()
            return re.search(r"Serving on (\S+)", log_path.read_text())

        try:
            url = until(address)[1]
            with httpx2.Client(base_url=url, timeout=120, trust_env=False) as client:
                yield Served(process, url, client, log_path)
        finally:
            process.kill()
