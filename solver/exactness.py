"""Check `ilp`, with no gap and no warm start, against a brute force over the space on tiny seeded cases."""

import argparse
import math
import sys
import time
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from contextlib import suppress
from statistics import fmean, median
from typing import Any, NamedTuple

import hetrl
from brute_force import optimum
from hetrl.cost.evaluator import EvaluatedPlan
from hetrl.searches import WorkloadSearch
from hetrl.solver.budget import Budget
from hetrl.solver.problem import Options
from hetrl.spec.plan import ONE_TYPE, Estimate
from runs import BASELINES
from tiny_cases import tiny_case

MOST_SECONDS = 900
TOLERANCE = 1e-5
ENGINES = ("torch", "torch", "torch", "torch", "torch", "verl-fsdp", "verl-megatron")


class Checked(NamedTuple):
    seconds: float  # that `ilp` took
    difference: float  # of its step from the enumeration's
    hybrid_excess: float | None  # infinite if it has no plan that fits as well; None if there is none
    faults: list[str]


def check(seed: int) -> Checked:
    specs = tiny_case(seed, ENGINES[seed % len(ENGINES)])
    best, began = optimum(*specs), time.perf_counter()
    try:
        plan = _in_its_space(specs, Options("ilp", gap=0, warm_start=False, seconds=MOST_SECONDS))
    except hetrl.NoFitError as error:
        faults = [] if error.proven and not best else ["ilp has no plan, and no true proof that none fits"]
        return Checked(time.perf_counter() - began, 0.0, None, faults)
    seconds = time.perf_counter() - began
    if not best:
        return Checked(seconds, 0.0, None, ["ilp has a plan, and the enumeration has none"])
    others = dict(_other_solvers(specs, best))
    excess = others.get("hybrid", math.inf) / best.seconds - 1
    faults = [
        f"{name} is under the optimum" for name in others if others[name] < best.seconds * (1 - TOLERANCE)
    ]
    return Checked(
        seconds, _estimate(plan).step_seconds / best.seconds - 1, excess, [*faults, *_faults(plan, best)]
    )


def _in_its_space(specs: tuple[Any, Any], options: Options) -> hetrl.Plan:
    """Without `one-type`, which searches the space of a part of the cluster, with columns of its own."""
    options = options._replace(baselines=False)
    return WorkloadSearch(*specs, None, options).best(options, Budget(options.time_limit))


def _other_solvers(specs: tuple[Any, Any], best: EvaluatedPlan) -> Iterator[tuple[str, float]]:
    """The steps of their plans that fit as well."""
    for solver in ("hybrid", *BASELINES):
        with suppress(hetrl.NoFitError):
            plan = hetrl.plan(*specs, solver=solver)
            found = _estimate(plan)
            step = found.step_seconds
            is_one_types = plan.search and plan.search.one_type and plan.search.baselines[ONE_TYPE] == step
            if found.fits in ("yes", best.fits):  # one-type's plan alone may be under the optimum
                yield solver, max(step, best.seconds) if is_one_types else step


def _faults(plan: hetrl.Plan, best: EvaluatedPlan) -> Iterator[str]:
    found, again = _estimate(plan), _estimate(hetrl.evaluate(plan.to_dict()))
    if found.fits != best.fits or abs(found.step_seconds / best.seconds - 1) > TOLERANCE:
        yield f"ilp has {found.step_seconds} s ({found.fits}), not {best.seconds} s ({best.fits})"
    if abs(again.step_seconds / found.step_seconds - 1) > 1e-9:
        yield "evaluate gives another step time"
    if not plan.search or plan.search.status != "optimal":
        yield "ilp has no proof"


def _estimate(plan: hetrl.Plan) -> Estimate:
    assert plan.estimate
    return plan.estimate


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cases", type=int, default=120)
    parser.add_argument("--jobs", type=int, default=1, help="how many cases to run at once")
    options, done = parser.parse_args(), []
    with ProcessPoolExecutor(options.jobs) as pool:
        for seed, checked in enumerate(pool.map(check, range(options.cases))):
            figures = f"{checked.seconds:7.1f} s{checked.difference:+12.1e}{checked.hybrid_excess or 0:+8.1%}"
            print(f"{seed:4}{figures}", *checked.faults, flush=True)
            done.append(checked)
    seconds, failed = [checked.seconds for checked in done], sum(bool(checked.faults) for checked in done)
    solvable = [checked.hybrid_excess for checked in done if checked.hybrid_excess is not None]
    excesses = list(filter(math.isfinite, solvable))
    print(f"ilp took a median of {median(seconds):.1f} s, and at most {max(seconds):.1f} s")
    print(f"{len(solvable)} cases have a plan, and hybrid finds one that fits as well in {len(excesses)}")
    print(f"hybrid is over the optimum by {fmean(excesses):.2%} in the mean, and at most {max(excesses):.1%}")
    print(f"largest difference {max(abs(checked.difference) for checked in done):.1e}; {failed} cases failed")
    return 1 if failed else 0


if __name__ == "__main__":
    sys.exit(main())
