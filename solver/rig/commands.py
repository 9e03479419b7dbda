"""The product, run as a user would: by its commands, on files."""

import json
import random
import string
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from hetrl.spec.metrics import PLAN_FILE, read_metrics
from rig.cluster import LiveCluster

_REWARD = "def reward(response):\n    return sum(map(str.isdigit, response)) / 32\n"


def hetrl(cluster: LiveCluster, *arguments: object, loaded: Callable[[str], bool] | None = None) -> Any:
    """Gives its JSON. To import PyTorch under a quota takes minutes, and is no part of any figure. So the
    quotas begin once it has `loaded`, which is asked with what it has said so far."""
    command = [sys.executable, "-m", "hetrl", *map(str, arguments), "--json"]
    with tempfile.NamedTemporaryFile("w") as errors, tempfile.TemporaryFile() as output:
        with subprocess.Popen(command, stdout=output, stderr=errors, env=cluster.variables) as process:
            while loaded and process.poll() is None and not loaded(Path(errors.name).read_text()):
                time.sleep(0.01)
            cluster.throttle(True)
        cluster.throttle(False)
        if process.returncode:
            raise RuntimeError(f"hetrl {arguments[0]} failed:\n{Path(errors.name).read_text()}")
        output.seek(0)
        return json.load(output)


def profile(cluster: LiveCluster, path: Path) -> Any:
    return hetrl(
        cluster, "profile", "--ray", cluster.address, "-o", path, loaded=lambda said: "Timing" in said
    )


def step_seconds(cluster: LiveCluster, plan: Path, steps: int) -> list[float]:
    """As measured, without the first. The run's folder is the plan's name."""
    folder = plan.with_suffix("")
    options = "--ray", cluster.address, "--steps", steps + 1, "--wait", 60, "-o", folder
    hetrl(cluster, "apply", plan, *options, loaded=lambda _: (folder / PLAN_FILE).exists())
    return [record.step_seconds for record in read_metrics(folder) if not record.warm_up]


def save_job(workload: Mapping[str, Any], folder: Path, **settings: object) -> Path:
    """With prompts of random letters, each of which is a token."""
    rng, length = random.Random(0), workload["prompt_tokens"]
    prompts = ("".join(rng.choices(string.ascii_lowercase, k=length)) for _ in range(256))
    (folder / "prompts.jsonl").write_text("".join(json.dumps({"prompt": text}) + "\n" for text in prompts))
    (folder / "reward.py").write_text(_REWARD)
    training = {"data": "prompts.jsonl", "reward_function": "reward.py", "checkpoint_every": 1000}
    (path := folder / "workload.json").write_text(json.dumps({**workload, "training": training | settings}))
    return path
