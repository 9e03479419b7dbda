"""Whether deltas and staleness make a link that is too slow for full weights as good as a fast one."""

import json
from collections.abc import Iterator
from pathlib import Path
from statistics import fmean
from typing import Any

from hetrl.spec.metrics import read_metrics
from rig.checks import Check
from rig.cluster import LiveCluster
from rig.commands import hetrl, profile, save_job, step_seconds
from rig.shapes import WORKLOAD, Node, Shape

SHAPE = Shape({"a": Node("east", 0.9), "b": Node("west", 0.8)}, link_mbps=12)
_JOB = WORKLOAD | {
    "mode": "async",
    "max_staleness": 4,
    "precision": "bf16",
    "prompt_tokens": 8,
    "response_tokens": 56,
}
_FILLING = 5  # steps, in which rollout gets ahead


def checks(cluster: LiveCluster, folder: Path) -> Iterator[Check]:
    spec = profile(cluster, folder / "cluster.yaml")
    plan = hetrl(cluster, "plan", folder / "cluster.yaml", save_job(_JOB, folder))
    rollout, trainer = (_nodes(plan["tasks"][task]) for task in ("rollout", "actor_train"))
    way = plan["tasks"]["rollout"]["weight_sync"]
    yield Check(
        way == "delta" and bool(rollout - trainer),
        f"the planner generates on {sorted(rollout)}, trains on {sorted(trainer)}, and syncs by {way}",
    )

    def saved(name: str, own: dict[str, Any]) -> Path:
        (path := folder / f"{name}.json").write_text(json.dumps(own | {"estimate": None, "search": None}))
        return path

    tasks = plan["tasks"] | {"rollout": plan["tasks"]["rollout"] | {"weight_sync": "full"}}
    plain = plan | {"workload": plan["workload"] | {"max_staleness": 1}, "tasks": tasks}
    slow = fmean(step_seconds(cluster, saved("slow", plain), 4))
    streamed = fmean(step_seconds(cluster, saved("streamed", plan), 20)[_FILLING:])
    cluster.shape_link(None)
    unshaped = fmean(step_seconds(cluster, saved("unshaped", plain), 10))
    yield Check(
        slow >= 3 * unshaped,
        f"full weights at staleness 1: {slow:.2f} s, {slow / unshaped:.2f} times unshaped",
    )
    sent = [list(read_metrics(folder / name))[-1].weight_bytes for name in ("streamed", "slow")]
    yield Check(
        streamed <= 1.3 * unshaped,
        f"deltas at staleness 4: {streamed:.2f} s, {streamed / unshaped:.2f} times, "
        f"sending {sent[0]:,} of {sent[1]:,} bytes",
    )

    # On another plan's run, so that the prediction has not seen what it predicts.
    corrected = hetrl(cluster, "calibrate", folder / "slow.json", "--from", folder / "slow")
    before, after = (
        hetrl(cluster, "evaluate", saved("again", plan | {"cluster": own}))["estimate"]["step_seconds"]
        / streamed
        - 1
        for own in (spec, corrected)
    )
    yield Check(
        abs(after) <= 0.15, f"its prediction is off by {before:+.1%}, and by {after:+.1%} once calibrated"
    )


def _nodes(task: dict[str, Any]) -> set[str]:
    return {
        gpu.partition(":")[0] for own in task["replicas"] for stage in own["stages"] for gpu in stage["gpus"]
    }
