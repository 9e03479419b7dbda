"""Spot nodes that are killed at random moments and come back, none of which sees the run's folder."""

import json
import random
import subprocess
import sys
import time
from collections.abc import Iterator
from pathlib import Path

from hetrl.spec.metrics import METRICS_FILE, read_metrics
from rig.checks import Check
from rig.cluster import LiveCluster
from rig.shapes import Node, Shape

SHAPE = Shape({"a": Node("east", 1), "s": Node("west", 1), "t": Node("west", 1)}, is_watchful=True)
_KILLS, _PROMPTS, _GROUP, _STEPS = 20, 4, 4, 900
_LIVES_SECONDS = 0, 20  # of which a replica takes about half to start
# A row's reward is a random whole number, so the rewards add up only if each is trained on once.
# It is slow for as long as nodes are being killed.
_REWARD = """import time

def reward(mark):
    time.sleep(0.03 * (time.time() < {until}))
    return mark
"""


def checks(cluster: LiveCluster, folder: Path) -> Iterator[Check]:
    rng, run = random.Random(0), folder / "run"
    marks = [rng.randrange(2**40) for _ in range(_STEPS * _PROMPTS)]
    rows = (json.dumps({"prompt": str(place % 997), "mark": mark}) + "\n" for place, mark in enumerate(marks))
    (folder / "prompts.jsonl").write_text("".join(rows))
    (folder / "reward.py").write_text(_REWARD.format(until=time.time() + 15 * _KILLS))
    (folder / "plan.json").write_text(json.dumps(_plan()))
    for name in "st":
        cluster.lose(name)
    cluster.bring("s", hiding=folder)  # and t is missing at the start

    options = "--ray", cluster.address, "-o", str(run)
    command = [sys.executable, "-m", "hetrl", "apply", str(folder / "plan.json"), *options]
    with (
        (folder / "log").open("w") as log,
        subprocess.Popen(command, stdout=log, stderr=log, env=cluster.variables) as apply,
    ):
        while apply.poll() is None and not ((run / METRICS_FILE).exists() and any(read_metrics(run))):
            time.sleep(0.5)
        cluster.bring("t", hiding=folder)
        kills = 0
        while kills < _KILLS and apply.poll() is None:
            time.sleep(rng.uniform(*_LIVES_SECONDS))
            cluster.lose(name := rng.choice("st"))
            time.sleep(rng.uniform(0, 3))
            cluster.bring(name, hiding=folder)
            kills += apply.poll() is None

    records = list(read_metrics(run))
    yield Check(
        not apply.returncode and kills == _KILLS,
        f"it ends with {apply.returncode}, after {kills} kills and returns",
    )
    starts = sum(record.warm_up for record in records)
    yield Check(
        starts == 1 and [record.step for record in records] == [*range(1, _STEPS + 1)],
        f"the trainers start {starts} time(s), and take {len(records)} steps",
    )
    total = sum(round(record.reward * _PROMPTS) for record in records)
    yield Check(
        total == sum(marks), f"the marks of the prompts that were trained on are off by {total - sum(marks)}"
    )
    oldest = max(record.staleness_max or 0 for record in records)
    yield Check(oldest <= 4, f"the oldest weights were {oldest} steps old")


def _plan() -> dict[str, object]:
    def task(*nodes: str) -> dict[str, object]:
        each = {"sequences": _PROMPTS * _GROUP // len(nodes)}
        return {"replicas": [each | {"stages": [{"gpus": [f"{node}:0"], "layers": 2}]} for node in nodes]}

    nodes = [
        {"name": name, "gpu": "core", "gpus": 1, "region": node.region, "spot": name != "a"}
        for name, node in SHAPE.nodes.items()
    ]
    core = {"tflops": 0.05, "memory_gib": 2, "memory_gbyte_s": 4, "cpu": True}
    links = [{"between": ["east", "west"], "gbps": SHAPE.link_mbps / 1000}]
    actor = {
        "num_hidden_layers": 2,
        "hidden_size": 64,
        "num_attention_heads": 4,
        "intermediate_size": 128,
        "vocab_size": 32,
    }
    workload = {"algorithm": "grpo", "mode": "async", "max_staleness": 4, "actor": actor, "reference": "none"}
    workload |= {"prompts_per_step": _PROMPTS, "responses_per_prompt": _GROUP, "old_logprobs": "rollout"}
    workload |= {"prompt_tokens": 3, "response_tokens": {"mean": 12, "max": 16}}
    workload["training"] = {
        "data": "prompts.jsonl",
        "reward_function": "reward.py",
        "checkpoint_every": 100,
        "replan": False,
    }
    return {
        "cluster": {"nodes": nodes, "links": links, "gpu_types": {"core": core}},
        "workload": workload,
        "tasks": {"rollout": task("s", "t") | {"weight_sync": "delta"}, "actor_train": task("a")},
    }
