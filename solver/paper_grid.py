"""Plan every case of the paper grid with the `hetrl` command, and check time, memory and the baselines.

python solver/paper_grid.py [--plans DIR] [--only TEXT]
"""

import argparse
import statistics
import sys
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import product
from pathlib import Path

from runs import BASELINES, CLUSTERS, JOBS, Run, hetrl, specs

MOST_SECONDS = 10
MOST_MIB = 500
ROUNDING = 1e-9


@dataclass(frozen=True)
class Case:
    name: str
    hybrid: Run
    evaluated: Run
    baselines: dict[str, Run]

    @property
    def step_seconds(self) -> float:
        return self.hybrid.step_seconds or float("inf")


def run_case(cluster: str, workload: str, plans: Path) -> Case:
    files = specs(cluster, workload)
    plan = plans / f"{cluster}.{workload}.json"
    hybrid = hetrl("plan", *files, "-o", plan)
    baselines = {solver: hetrl("plan", *files, "--solver", solver) for solver in BASELINES}
    case = Case(f"{cluster} {workload}", hybrid, hetrl("evaluate", plan), baselines)
    gains = (f"{gain(case, solver) or float('nan'):8.2f}" for solver in BASELINES)
    print(f"{case.name:44}{hybrid.seconds:6.1f}{hybrid.mib:6.0f}{case.step_seconds:8.1f}", *gains, flush=True)
    return case


def gain(case: Case, solver: str) -> float | None:
    baseline = case.baselines[solver].step_seconds
    return baseline and baseline / case.step_seconds


def faults(sync: Case, asynchronous: Case) -> Iterator[str]:
    for case in (sync, asynchronous):
        if case.hybrid.seconds > MOST_SECONDS or case.hybrid.mib > MOST_MIB:
            yield f"{case.name}: over {MOST_SECONDS} s or {MOST_MIB} MiB"
        if not abs((case.evaluated.step_seconds or 0) / case.step_seconds - 1) < ROUNDING:
            yield f"{case.name}: evaluate gives another step time"
        if case.step_seconds < case.hybrid.bound_seconds:
            yield f"{case.name}: under its bound"
        for solver in BASELINES:
            if (gain(case, solver) or 1) < 1 - ROUNDING:
                yield f"{case.name}: slower than {solver}"
    if asynchronous.step_seconds > sync.step_seconds * (1 + ROUNDING):
        yield f"{asynchronous.name}: slower than sync"


def summarise(cases: list[Case]) -> None:
    for label, figures in (("s", [c.hybrid.seconds for c in cases]), ("MiB", [c.hybrid.mib for c in cases])):
        median, worst = statistics.median(figures), max(figures)
        print(f"whole process: median {median:.1f} {label}, worst {worst:.1f} {label}")
    gaps = [1 - case.hybrid.bound_seconds / case.step_seconds for case in cases]
    print(f"proven gap: least {min(gaps):.0%}, median {statistics.median(gaps):.0%}, worst {max(gaps):.0%}")
    for cluster, solver in product(CLUSTERS, BASELINES):
        gains = [found for case in cases if case.name.startswith(cluster) and (found := gain(case, solver))]
        if gains:
            print(f"predicted gain on {cluster} over {solver}: {min(gains):.2f} to {max(gains):.2f}")


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--plans", type=Path, help="keep the plans in this folder")
    parser.add_argument("--only", default="", help="run the cases whose cluster or workload has this text")
    options = parser.parse_args()
    print(f"{'case':44}{'s':>6}{'MiB':>6}{'step s':>8}", *(f"{solver:>8}" for solver in BASELINES))
    with tempfile.TemporaryDirectory() as scratch:
        plans = options.plans or Path(scratch)
        plans.mkdir(parents=True, exist_ok=True)
        pairs = [
            (run_case(cluster, f"{job}-sync", plans), run_case(cluster, f"{job}-async", plans))
            for cluster, job in product(CLUSTERS, JOBS)
            if options.only in f"{cluster} {job}"
        ]
    if not pairs:
        parser.error(f"no case has {options.only!r} in its name")
    summarise([case for pair in pairs for case in pair])
    found = [fault for pair in pairs for fault in faults(*pair)]
    print("\n".join(found) or "every check passed")
    return 1 if found else 0


if __name__ == "__main__":
    sys.exit(main())
