"""Whether a run that learns to write longer responses changes its plan, and gains by it."""

import json
import time
from collections.abc import Iterator
from itertools import groupby
from pathlib import Path

from hetrl.spec.metrics import PLAN_FILE, read_metrics
from rig.checks import Check
from rig.cluster import LiveCluster
from rig.commands import hetrl, profile, save_job
from rig.shapes import WORKLOAD, Node, Shape

# The link is worth using for long responses, and not for short ones.
SHAPE = Shape({"a": Node("east", 0.9), "b": Node("west", 0.9)}, link_mbps=300)
_STEPS = 120
# With 16 tokens to choose from, one of which ends it, a random model's response has about 16.
_JOB = WORKLOAD | {
    "reference": "none",
    "actor": WORKLOAD["actor"] | {"vocab_size": 16},
    "prompt_tokens": 4,
    "response_tokens": {"mean": 16, "max": 64},
}


def checks(cluster: LiveCluster, folder: Path) -> Iterator[Check]:
    profile(cluster, folder / "cluster.yaml")
    path = save_job(_JOB, folder, learning_rate=1e-4, checkpoint_every=5)
    (folder / "reward.py").write_text("def reward(response):\n    return len(response) / 64\n")
    plan, seconds = hetrl(cluster, "plan", folder / "cluster.yaml", path), {}
    for name, replan in (("following", True), ("fixed", False)):
        plan["workload"]["training"]["replan"], run = replan, folder / name
        (folder / "plan.json").write_text(json.dumps(plan))
        options, began = (
            ("--ray", cluster.address, "--steps", _STEPS, "--wait", 60, "-o", run),
            time.monotonic(),
        )
        hetrl(cluster, "apply", folder / "plan.json", *options, loaded=lambda _: (run / PLAN_FILE).exists())  # noqa: B023
        seconds[name] = time.monotonic() - began

    records = list(read_metrics(folder / "following"))
    first, last = (record.response_tokens_mean for record in (records[0], records[-1]))
    starts = [next(own).step for _, own in groupby(records, lambda record: record.placement)]
    yield Check(last >= 3 * first, f"responses go from {first:.0f} to {last:.0f} tokens")
    yield Check(len(starts) == 2, f"its plans begin at steps {starts} of {_STEPS}")
    yield Check(
        seconds["following"] < seconds["fixed"],
        "it ends in {following:.0f} s, and with its first plan in {fixed:.0f} s".format(**seconds),
    )
