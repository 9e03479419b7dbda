"""On the paper grid, how much sooner `hybrid` has its plan than `ilp`, with no warm start, has one as good.

python solver/cold_ilp.py [--jobs N] [--only TEXT] [--most-times N]
"""

import argparse
import math
import sys
import time
from concurrent.futures import ProcessPoolExecutor
from contextlib import suppress
from functools import partial
from statistics import median

import hetrl
from hetrl.solver.budget import Progress
from search_cases import PAPER_GRID, Case, cases

TARGET = 10
AS_GOOD = 1.001


def seconds_to_plans(most_times: float, case: Case) -> tuple[float, float]:
    """Of each solver with its default options. That of `ilp` is infinite if it is `most_times` as long."""
    steps: dict[float, float] = {}

    def note(progress: Progress) -> None:
        steps.setdefault(progress.step_seconds or math.inf, time.perf_counter() - began)

    began = time.perf_counter()
    hetrl.plan(case.cluster, case.workload, progress=note)
    wanted = AS_GOOD * min(steps)
    searched, steps = min(when for step, when in steps.items() if step <= wanted), {}

    def stop_if_decided(progress: Progress) -> None:
        note(progress)
        if min(steps) <= wanted or time.perf_counter() - began > most_times * searched:
            raise KeyboardInterrupt

    began = time.perf_counter()
    with suppress(KeyboardInterrupt, hetrl.NoFitError):
        hetrl.plan(case.cluster, case.workload, solver="ilp", warm_start=False, progress=stop_if_decided)
    solved = min((when for step, when in steps.items() if step <= wanted), default=math.inf)
    print(f"{case.name:44}{searched:8.1f}{solved:8.1f}", flush=True)
    return searched, solved


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--jobs", type=int, default=1, help="how many cases to run at once")
    parser.add_argument("--only", default="", help="run the cases whose name has this text")
    parser.add_argument(
        "--most-times", type=float, default=12, help="stop ilp at this many times hybrid's time"
    )
    options = parser.parse_args()
    if not (chosen := [case for case in cases(options.only) if case.group == PAPER_GRID]):
        parser.error(f"no case has {options.only!r} in its name")
    print(f"{'case':44}{'hybrid s':>8}{'ilp s':>8}")
    with ProcessPoolExecutor(options.jobs, max_tasks_per_child=1) as pool:
        times = list(pool.map(partial(seconds_to_plans, options.most_times), chosen))
    ratios = [solved / searched for searched, solved in times]
    reached = sum(ratio < math.inf for ratio in ratios)
    print(f"hybrid took a median of {median(searched for searched, _ in times):.1f} s")
    print(f"ilp matched it in {reached} of {len(ratios)} cases before it was stopped")
    print(f"ratio: least {min(ratios):.1f}, median {median(ratios):.1f}; the target is a median of {TARGET}")
    return int(median(ratios) < TARGET)


if __name__ == "__main__":
    sys.exit(main())
