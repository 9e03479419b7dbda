"""Improve `best_known.json` by long runs of both solvers, or from saved plans.

python solver/best_known.py [--jobs N] [--only TEXT] [--seed N] [--ilp-seconds S] [--plans DIR]
"""

import argparse
import math
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from hetrl.solver.bound import quick_bound
from hetrl.solver.job import read_job
from runs import hetrl
from search_cases import Case, Known, cases, read_known, write_known

EVALUATIONS = 3000  # six times the default


def plans_of(case: Case, folder: Path, options: argparse.Namespace) -> list[Path]:
    if options.plans:
        return list(options.plans.glob(f"{case.name}*.json"))
    files, searched, solved = case.files(folder), folder / f"{case.name}.1", folder / f"{case.name}.2"
    hetrl("plan", *files, "--seed", options.seed, "--evaluations", EVALUATIONS, "-o", searched)
    hetrl(
        "plan",
        *files,
        "--solver",
        "ilp",
        "--time-limit",
        options.ilp_seconds,
        "--from",
        searched,
        "-o",
        solved,
    )
    return [searched, solved]


def improved(case: Case, known: Known | None, plans: list[Path]) -> Known:
    """Each plan is evaluated afresh, which also drops a bound that no longer holds."""
    quick = quick_bound(read_job(case.cluster, case.workload))
    if not known or not math.isclose(known.quick_bound_seconds, quick, rel_tol=1e-6):
        known = Known(math.inf, quick, quick)
    runs = [hetrl("evaluate", plan) for plan in plans]
    step = min([known.step_seconds, *(run.step_seconds or math.inf for run in runs)])
    bound = max([known.bound_seconds, *(run.bound_seconds for run in runs)])
    return Known(*(float(f"{figure:.8g}") for figure in (step, bound, quick)))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--jobs", type=int, default=1, help="how many cases to run at once")
    parser.add_argument("--only", default="", help="run the cases whose group or name has this text")
    parser.add_argument("--seed", type=int, default=100)
    parser.add_argument("--ilp-seconds", type=float, default=120)
    parser.add_argument(
        "--plans", type=Path, help="run nothing, and read the plans CLUSTER.WORKLOAD*.json here"
    )
    options = parser.parse_args()
    known, chosen = read_known(), cases(options.only)
    with tempfile.TemporaryDirectory() as scratch, ThreadPoolExecutor(options.jobs) as pool:

        def run(case: Case) -> Known:
            return improved(case, known.get(case.name), plans_of(case, Path(scratch), options))

        for case, found in zip(chosen, pool.map(run, chosen), strict=True):
            if found.step_seconds < math.inf:
                known[case.name] = found
                write_known(known)
                print(f"{case.name:44}{found.step_seconds:8.1f}{found.bound_seconds:8.1f}", flush=True)


if __name__ == "__main__":
    main()
