"""A spot node that is missing at the start, comes, is lost with prompts in hand, and comes back."""

import json
import subprocess
import tempfile
from contextlib import contextmanager
from functools import partial
from pathlib import Path

import pytest

from hetrl.launcher.local import environment, make_home, start_node
from hetrl.nodes.listing import live_nodes
from hetrl.nodes.matching import LABEL
from hetrl.process import Worker
from tests.cases import cluster, task
from tests.on_ray.plans import workload
from tests.on_ray.probes import until
from tests.tiny_runs import replica, typed_plan

pytestmark = pytest.mark.xdist_group("ray")

STEPS = 9
# Each row's reward is a bit of its own. From the third step on the lasting replica holds back, until
# the test has seen enough of the spot node; which in its first life never finishes a response.
REWARD = """
import os, pathlib, time
HERE = pathlib.Path(__file__).parent

def reward(bit):
    if life := os.environ.get("LIFE"):
        (HERE / life).touch()
        time.sleep(600 * (life == "first"))
    elif sum(len(path.read_text().splitlines()) for path in HERE.glob("run/metrics.jsonl")) >= 2:
        while not (HERE / "second").exists():
            time.sleep(0.05)
    return 2.0**bit
"""


@contextmanager
def spot_node(head, life):
    """It is killed at the end, with all that runs on it."""
    worker = Worker("spot-node", environment() | {"LIFE": life}, output=subprocess.DEVNULL)
    with tempfile.TemporaryDirectory(dir="/tmp") as folder:
        try:
            worker.submit(make_home, Path(folder)).result()
            node = partial(start_node, labels={LABEL: "spot"}, num_gpus=1, num_cpus=1)
            worker.submit(node, folder, "127.0.0.1", head).result()
            yield
        finally:
            worker.close()
    until(lambda: not any(node.alive and node.labels.get(LABEL) == "spot" for node in live_nodes()))


def test_training_goes_on_and_learns_from_each_prompt_once(apply, ray_cluster, tmp_path):
    job = workload(
        tmp_path, "llama", "grpo", mode="async", max_staleness=2, precision="bf16", reference="none"
    )
    job["training"] |= {"steps": STEPS, "learning_rate": 1e-4, "shuffle": False}
    (tmp_path / "data.jsonl").write_text(
        "".join(json.dumps({"prompt": "1", "bit": n}) + "\n" for n in range(5 * STEPS))
    )
    (tmp_path / "rewards.py").write_text(REWARD)
    rollout = task(replica(7, "x:0", micro_batch=1), replica(8, "spot:0", micro_batch=1), weight_sync="delta")
    nodes = cluster(("x", 1), ("spot", 1, {"spot": True}))
    child = apply(typed_plan(job, nodes, rollout=rollout, others=task(replica(15, "x:0"))))
    metrics = tmp_path / "run/metrics.jsonl"

    until(lambda: child.poll() is not None or (metrics.exists() and metrics.read_text().count("\n") >= 2))
    with spot_node(ray_cluster.address, "first"):
        until(lambda: child.poll() is not None or (tmp_path / "first").exists())
    with spot_node(ray_cluster.address, "second"):
        _, errors = child.communicate()

    assert child.returncode == 0, errors
    assert errors.count("The spot node spot is here") == 2
    lines = [json.loads(line) for line in metrics.read_text().splitlines()]
    assert [(line["step"], line["warm_up"]) for line in lines] == [(n, n == 1) for n in range(1, STEPS + 1)]
    assert sum(round(5 * line["reward"]) for line in lines) == 2 ** (5 * STEPS) - 1
    assert max(line["staleness_max"] for line in lines) <= 2
    assert 0 < lines[-1]["weight_bytes"] < 10_000
