"""Check `ilp`, with no gap and no warm start, against a brute-force enumeration on tiny seeded cases.

python solver/exactness.py [--cases N] [--jobs N]
"""

import argparse
import statistics
import sys
import time
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from contextlib import suppress
from typing import Any, NamedTuple

import hetrl
from brute_force import optimum
from hetrl.spec.plan import Estimate
from runs import BASELINES
from tiny_cases import tiny_case

MOST_SECONDS = 900
TOLERANCE = 0.001
ROUNDING = 1e-9


class Checked(NamedTuple):
    seconds: float  # that `ilp` took
    difference: float  # of its step from the enumeration's
    faults: list[str]


def check(seed: int) -> Checked:
    specs = tiny_case(seed)
    best, began = optimum(*specs), time.perf_counter()
    try:
        plan = hetrl.plan(*specs, solver="ilp", gap=0, warm_start=False, time_limit_seconds=MOST_SECONDS)
    except hetrl.NoFitError as error:
        faults = [] if error.proven and not best else ["ilp has no plan, and no true proof that none fits"]
        return Checked(time.perf_counter() - began, 0.0, faults)
    seconds = time.perf_counter() - began
    if not best:
        return Checked(seconds, 0.0, ["ilp has a plan, and the enumeration has none"])
    difference = _estimate(plan).step_seconds / _estimate(best).step_seconds - 1
    return Checked(seconds, difference, list(_faults(specs, plan, best)))


def _faults(specs: tuple[Any, Any], plan: hetrl.Plan, best: hetrl.Plan) -> Iterator[str]:
    found, true, again = _estimate(plan), _estimate(best), _estimate(hetrl.evaluate(plan.to_dict()))
    if found.fits != true.fits or abs(found.step_seconds / true.step_seconds - 1) > TOLERANCE:
        yield f"ilp has {found.step_seconds} s ({found.fits}), not {true.step_seconds} s ({true.fits})"
    if abs(again.step_seconds / found.step_seconds - 1) > ROUNDING:
        yield "evaluate gives another step time"
    if not plan.search or plan.search.status != "optimal":
        yield "ilp has no proof"
    plans = [plan, best]
    for solver in ("hybrid", *BASELINES):
        with suppress(hetrl.NoFitError):
            plans.append(hetrl.plan(*specs, solver=solver))
    for search in filter(None, (bounded.search for bounded in plans)):
        safe_only = (search.bound_holds_for or "").endswith("is yes")
        steps = (e.step_seconds for e in map(_estimate, plans) if e.fits == "yes" or not safe_only)
        if min(steps) < (search.lower_bound_seconds or 0) * (1 - ROUNDING):
            yield f"a plan is under the bound of {search.solver}"


def _estimate(plan: hetrl.Plan) -> Estimate:
    assert plan.estimate
    return plan.estimate


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cases", type=int, default=120)
    parser.add_argument("--jobs", type=int, default=1, help="how many cases to run at once")
    options = parser.parse_args()
    done = []
    with ProcessPoolExecutor(options.jobs) as pool:
        for seed, checked in enumerate(pool.map(check, range(options.cases))):
            print(f"{seed:4}{checked.seconds:7.1f} s{checked.difference:+12.1e}", *checked.faults, flush=True)
            done.append(checked)
    seconds, failed = [checked.seconds for checked in done], sum(bool(checked.faults) for checked in done)
    print(f"ilp took a median of {statistics.median(seconds):.1f} s, and at most {max(seconds):.1f} s")
    print(f"largest difference {max(abs(checked.difference) for checked in done):.1e}; {failed} cases failed")
    return 1 if failed else 0


if __name__ == "__main__":
    sys.exit(main())
