"""One shape from end to end: profile, plan, apply, calibrate. It gives figures, and judges nothing."""

import json
from collections.abc import Mapping, Sequence
from pathlib import Path
from statistics import median
from typing import Any, NamedTuple

from hetrl.spec.load import load_plan
from hetrl.spec.metrics import placement_digest
from rig.cluster import LiveCluster
from rig.commands import hetrl, profile, save_job, step_seconds
from rig.plans import typed_plans
from rig.shapes import WORKLOAD, Shape

SOLVERS = ("hybrid", "uniform", "split", "grouped")
# What a user would have run: what they did before, and then what HetRL advised.
CALIBRATED_ON = ("uniform", "hybrid")


class Timing(NamedTuple):
    """Seconds of one plan's step."""

    predicted: float
    calibrated: float  # also a prediction
    steps: Sequence[float]

    @property
    def measured(self) -> float:
        return median(self.steps)


class Trial(NamedTuple):
    shape: Shape
    spec: Mapping[str, Any]  # as the profiler wrote it
    timings: Mapping[str, Timing]


def run_trial(cluster: LiveCluster, folder: Path, steps: int, only: Sequence[str] = ()) -> Trial:
    """Of every plan, or `only` those of some solvers."""
    folder.mkdir(parents=True)
    spec, workload = profile(cluster, folder / "cluster.yaml"), save_job(WORKLOAD, folder)
    plans = _plans(cluster, folder, spec, workload, only)
    measured = {}
    for name, path in plans.items():
        measured[name] = step_seconds(cluster, path, steps)
        print(f"  ran {name}: {', '.join(f'{seconds:.2f}' for seconds in measured[name])} s", flush=True)

    def on(cluster_spec: object, name: str) -> Path:
        """The same choices, for a cluster with other corrections."""
        plan = json.loads(plans[name].read_text())
        (path := folder / "again.json").write_text(json.dumps(plan | {"cluster": cluster_spec}))
        return path

    corrected = spec
    for name in filter(plans.__contains__, CALIBRATED_ON):
        corrected = hetrl(cluster, "calibrate", on(corrected, name), "--from", plans[name].with_suffix(""))
    timings = {}
    for name in plans:
        before, after = (hetrl(cluster, "evaluate", on(each, name))["estimate"] for each in (spec, corrected))
        timings[name] = Timing(before["step_seconds"], after["step_seconds"], measured[name])
    return Trial(cluster.shape, spec, timings)


def _plans(
    cluster: LiveCluster, folder: Path, spec: object, workload: Path, only: Sequence[str]
) -> dict[str, Path]:
    """Their files, with every choice made. One that repeats an earlier one is left out."""
    made = {
        solver: hetrl(cluster, "plan", folder / "cluster.yaml", workload, "--solver", solver)
        for solver in only or SOLVERS
    }
    for name, tasks in {} if only else typed_plans(cluster.shape).items():
        typed = {"cluster": spec, "workload": json.loads(workload.read_text()), "tasks": tasks}
        (folder / "typed.json").write_text(json.dumps(typed))
        made[name] = hetrl(cluster, "evaluate", folder / "typed.json")
    paths, seen = {}, set()
    for name, plan in made.items():
        if (digest := placement_digest(load_plan(plan).tasks)) not in seen:
            paths[name] = folder / f"{name.replace(',', '').replace(' ', '-')}.json"
            paths[name].write_text(json.dumps(plan))
        seen.add(digest)
    return paths
