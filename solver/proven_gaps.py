"""Run the `ilp` solver on the benchmark clusters, and hold its proven gaps against their targets.

python solver/proven_gaps.py [--jobs N] [--only TEXT] [--plans DIR]
"""

import argparse
import math
import statistics
import sys
import tempfile
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from itertools import product
from pathlib import Path
from typing import NamedTuple

from runs import CLUSTERS, JOBS, MODES, Run, hetrl, specs

MOST_MIB = 2048
ROUNDING = 1e-9


class Group(NamedTuple):
    name: str
    clusters: Sequence[str]
    jobs: Sequence[str]
    seconds: float
    median_gap: float
    worst_gap: float


GROUPS = (
    Group("mixed-8", ["mixed-8"], ["qwen3-4b-ppo", "qwen3-4b-grpo"], 20, 0.01, 0.01),
    Group("mixed-24", ["mixed-24"], ["qwen3-8b-ppo", "qwen3-8b-grpo"], 120, 0.01, 0.01),
    Group("the paper grid", CLUSTERS, JOBS, 120, 0.03, 0.15),
)


class Case(NamedTuple):
    cluster: str
    workload: str
    ilp: Run
    evaluated: Run
    hybrid: Run

    @property
    def step_seconds(self) -> float:
        return self.ilp.step_seconds or math.inf

    @property
    def gap(self) -> float:
        return 1 - self.ilp.bound_seconds / self.step_seconds

    @property
    def saving(self) -> float:
        """Over `hybrid`, as predicted."""
        return 1 - self.step_seconds / (self.hybrid.step_seconds or math.inf)


def run_case(seconds: float, plans: Path, cluster: str, workload: str) -> Case:
    files, plan = specs(cluster, workload), plans / f"{cluster}.{workload}.json"
    ilp = hetrl("plan", *files, "--solver", "ilp", "--time-limit", seconds, "-o", plan)
    case = Case(cluster, workload, ilp, hetrl("evaluate", plan), hetrl("plan", *files))
    steps = f"{case.step_seconds:8.1f}{ilp.bound_seconds:8.1f}{case.gap:8.2%}{case.saving:8.2%}"
    print(f"{f'{cluster} {workload}':44}{ilp.seconds:6.1f}{ilp.mib:6.0f}{steps}", flush=True)
    return case


def faults(group: Group, cases: Sequence[Case]) -> Iterator[str]:
    for case in cases:
        name, (ilp, evaluated, hybrid) = f"{case.cluster} {case.workload}", case[2:]
        if ilp.seconds > group.seconds or ilp.mib > MOST_MIB:
            yield f"{name}: over {group.seconds} s or {MOST_MIB} MiB"
        if not abs((evaluated.step_seconds or 0) / case.step_seconds - 1) < ROUNDING:
            yield f"{name}: evaluate gives another step time"
        steps = case.step_seconds, hybrid.step_seconds or math.inf, *hybrid.baselines.values()
        if min(steps) < max(ilp.bound_seconds, hybrid.bound_seconds):
            yield f"{name}: a plan is under a bound"
    gaps = [case.gap for case in cases]
    if statistics.median(gaps) > group.median_gap or max(gaps) > group.worst_gap:
        yield f"{group.name}: misses its gaps (median {group.median_gap:.0%}, worst {group.worst_gap:.0%})"


def summarise(name: str, cases: Sequence[Case]) -> None:
    def spread(figures: list[float]) -> str:
        return f"{min(figures):.1%}, {statistics.median(figures):.1%}, {max(figures):.1%}"

    gaps, savings = spread([case.gap for case in cases]), spread([case.saving for case in cases])
    most = f"{max(case.ilp.seconds for case in cases):.1f} s, {max(case.ilp.mib for case in cases):.0f} MiB"
    print(f"{name}: least, median and most gap {gaps}; saving {savings}; at most {most}")


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--jobs", type=int, default=1, help="how many cases to run at once")
    parser.add_argument("--only", default="", help="run the cases whose cluster or workload has this text")
    parser.add_argument("--plans", type=Path, help="keep the plans in this folder")
    options = parser.parse_args()
    print(
        f"{'case':44}{'s':>6}{'MiB':>6}", *(f"{title:>7}" for title in ("step s", "bound", "gap", "saving"))
    )
    done: list[tuple[Group, list[Case]]] = []
    with tempfile.TemporaryDirectory() as scratch, ThreadPoolExecutor(options.jobs) as pool:
        plans = options.plans or Path(scratch)
        plans.mkdir(parents=True, exist_ok=True)
        for group in GROUPS:
            named = ((c, f"{job}-{mode}") for c, job, mode in product(group.clusters, group.jobs, MODES))
            if chosen := [pair for pair in named if options.only in " ".join(pair)]:
                run = partial(run_case, group.seconds, plans)
                done.append((group, list(pool.map(run, *zip(*chosen, strict=True)))))
    if not done:
        parser.error(f"no case has {options.only!r} in its name")
    for group, cases in done:
        summarise(group.name, cases)
        for cluster in group.clusters if len(group.clusters) > 1 else ():
            if own := [case for case in cases if case.cluster == cluster]:
                summarise(f"  {cluster}", own)
    found = [fault for group, cases in done for fault in faults(group, cases)]
    print("\n".join(found) or "every check passed")
    return 1 if found else 0


if __name__ == "__main__":
    sys.exit(main())
