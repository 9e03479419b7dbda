"""The benchmarks' cases, and one run of the `hetrl` command."""

import json
import os
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass
from itertools import product
from pathlib import Path

PROFILES = Path(__file__).resolve().parent.parent / "profiles"
CLUSTERS = ("single-region", "multi-region-hybrid", "multi-country", "multi-continent")
JOBS = [f"qwen3-{size}-{algorithm}" for size, algorithm in product(("4b", "8b", "14b"), ("ppo", "grpo"))]
BASELINES = ("uniform", "split", "grouped")


@dataclass(frozen=True)
class Run:
    """One whole process. `step_seconds` is a prediction, and None if the solver has no plan."""

    step_seconds: float | None
    bound_seconds: float
    seconds: float
    mib: float
    baselines: tuple[float, ...] = ()  # the steps of those that it ran


def specs(cluster: str, workload: str) -> tuple[Path, Path]:
    return PROFILES / "clusters" / f"{cluster}.yaml", PROFILES / "workloads" / f"{workload}.yaml"


def hetrl(*arguments: object) -> Run:
    began = time.perf_counter()
    command = [sys.executable, "-m", "hetrl", *map(str, arguments), "--json"]
    with tempfile.TemporaryFile() as output:
        process = subprocess.Popen(command, stdout=output, stderr=subprocess.DEVNULL)
        _, status, usage = os.wait4(process.pid, 0)
        seconds, process.returncode = time.perf_counter() - began, os.waitstatus_to_exitcode(status)
        if process.returncode not in (0, 3):
            raise subprocess.CalledProcessError(process.returncode, command)
        output.seek(0)
        plan = None if process.returncode else json.load(output)
    mib = usage.ru_maxrss / (2**20 if sys.platform == "darwin" else 2**10)
    if not plan:
        return Run(None, 0.0, seconds, mib)
    search = plan["search"]
    baselines = tuple(filter(None, search["baselines"].values()))
    return Run(plan["estimate"]["step_seconds"], search["lower_bound_seconds"], seconds, mib, baselines)
