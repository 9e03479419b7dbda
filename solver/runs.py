"""The benchmarks' cases, and one run of the `hetrl` command."""

import json
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Mapping
from dataclasses import dataclass, field
from itertools import product
from pathlib import Path

PROFILES = Path(__file__).resolve().parent.parent / "profiles"
CLUSTERS = ("single-region", "multi-region-hybrid", "multi-country", "multi-continent")
JOBS = [f"qwen3-{size}-{algorithm}" for size, algorithm in product(("4b", "8b", "14b"), ("ppo", "grpo"))]
BASELINES = ("uniform", "split", "grouped")
MODES = ("sync", "async")
GRID = [(cluster, f"{job}-{mode}") for cluster, job, mode in product(CLUSTERS, JOBS, MODES)]


@dataclass(frozen=True)
class Run:
    """One whole process. `step_seconds` is a prediction, and None if the solver has no plan."""

    step_seconds: float | None
    bound_seconds: float
    seconds: float
    mib: float
    baselines: Mapping[str, float] = field(default_factory=dict)  # the steps of those that have a plan
    search_seconds: float = 0.0

    @property
    def gap(self) -> float:
        return 1 - self.bound_seconds / self.step_seconds if self.step_seconds else 1.0


def specs(cluster: str, workload: str) -> tuple[Path, Path]:
    return PROFILES / "clusters" / f"{cluster}.yaml", PROFILES / "workloads" / f"{workload}.yaml"


def hetrl(*arguments: object, source: Path = PROFILES.parent) -> Run:
    """With the package that is in `source`."""
    began = time.perf_counter()
    command = [sys.executable, "-m", "hetrl", *map(str, arguments), "--json"]
    with tempfile.TemporaryFile() as output:
        process = subprocess.Popen(command, stdout=output, stderr=subprocess.DEVNULL, cwd=source)
        _, status, usage = os.wait4(process.pid, 0)
        seconds, process.returncode = time.perf_counter() - began, os.waitstatus_to_exitcode(status)
        if process.returncode not in (0, 3):
            raise subprocess.CalledProcessError(process.returncode, command)
        output.seek(0)
        plan = None if process.returncode else json.load(output)
    mib = usage.ru_maxrss / (2**20 if sys.platform == "darwin" else 2**10)
    if not plan:
        return Run(None, 0.0, seconds, mib)
    step, search = plan["estimate"]["step_seconds"], plan["search"]
    baselines = {name: seconds for name, seconds in search["baselines"].items() if seconds}
    return Run(step, search["lower_bound_seconds"], seconds, mib, baselines, search["seconds"])
