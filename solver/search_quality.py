"""Plan every case with the `hetrl` command and several seeds, and hold the figures against their targets.

python solver/search_quality.py [--seeds N] [--only TEXT] [--plans DIR]
"""

import argparse
import math
import sys
import tempfile
from collections.abc import Iterator, Sequence
from itertools import product
from pathlib import Path
from statistics import fmean, median
from typing import NamedTuple

from runs import BASELINES, CLUSTERS, Run, hetrl
from search_cases import FLEETS, IRREGULAR, PAPER_GRID, Case, Known, cases, read_known

ROUNDING = 1e-9
LARGE_FLEET_TIMES = 5


class Targets(NamedTuple):
    median_seconds: float
    worst_seconds: float
    mib: float
    mean_excess: float = math.inf
    worst_excess: float = math.inf
    proven_gap: float = math.inf


TARGETS = {
    PAPER_GRID: Targets(3, 6, 300, 0.01, 0.03),
    IRREGULAR: Targets(10, 10, 300, 0.02, 0.05),
    FLEETS[0]: Targets(6, 6, 500, proven_gap=0.15),
    FLEETS[1]: Targets(math.inf, math.inf, 1024),
}


class Row(NamedTuple):
    case: Case
    seed: int
    run: Run
    known: Known

    @property
    def step_seconds(self) -> float:
        return self.run.step_seconds or math.inf

    @property
    def excess(self) -> float:
        """Over the best known step."""
        return self.step_seconds / self.known.step_seconds - 1

    @property
    def proven_gap(self) -> float:
        """As the plan reports it."""
        return 1 - self.run.bound_seconds / self.step_seconds


def run_case(case: Case, known: Known, seeds: int, scratch: Path, plans: Path) -> tuple[list[Row], list[str]]:
    files, saved = case.files(scratch), [plans / f"{case.name}.{seed}.json" for seed in range(seeds)]
    runs = [hetrl("plan", *files, "--seed", seed, "-o", plan) for seed, plan in enumerate(saved)]
    best = min([known.step_seconds, *(run.step_seconds or math.inf for run in runs)])
    rows = [Row(case, seed, run, known._replace(step_seconds=best)) for seed, run in enumerate(runs)]
    seconds, excesses = max(run.seconds for run in runs), (f"{row.excess:6.1%}" for row in rows)
    print(
        f"{case.name:44}{seconds:6.1f}{max(run.mib for run in runs):6.0f}{best:8.1f}", *excesses, flush=True
    )
    broken = {
        "its best known is stale": not math.isclose(
            known.quick_bound_seconds, runs[0].bound_seconds, rel_tol=1e-6
        ),
        "evaluate gives another step": not math.isclose(
            hetrl("evaluate", saved[0]).step_seconds or 0, rows[0].step_seconds, rel_tol=ROUNDING
        ),
        "a plan is under a bound": best < known.bound_seconds,
        "slower than a baseline": any(
            row.step_seconds > (1 + ROUNDING) * step for row in rows for step in row.run.baselines.values()
        ),
    }
    return rows, [f"{case.name}: {fault}" for fault, applies in broken.items() if applies]


def summarise(group: str, rows: Sequence[Row]) -> Iterator[str]:
    """Prints its figures, and yields the targets that they miss."""
    seconds, gaps = [row.run.seconds for row in rows], [row.proven_gap for row in rows]
    means = [fmean(row.excess for row in rows if row.seed == seed) for seed in {row.seed for row in rows}]
    found = Targets(
        median(seconds),
        max(seconds),
        max(row.run.mib for row in rows),
        max(means),
        max(row.excess for row in rows),
        max(gaps),
    )
    rate = median(row.run.evaluations / row.run.search_seconds for row in rows)
    known_gap = median(1 - row.known.bound_seconds / row.step_seconds for row in rows)
    print(f"{group}: median {found[0]:.1f} s, worst {found[1]:.1f} s, {found.mib:.0f} MiB")
    print(f"  evaluations a second, beside the drafts: median {rate:.0f}")
    print(f"  over the best known: mean {min(means):.2%} to {max(means):.2%} by seed, worst {found[4]:.2%}")
    print(f"  proven gap: median {median(gaps):.0%}, worst {max(gaps):.0%}; to ilp's bound {known_gap:.0%}")
    for name, figure, target in zip(Targets._fields, found, TARGETS[group], strict=True):
        if figure > target:
            yield f"{group}: {name} is {figure:.3g}, over {target:g}"


def across_cases(rows: Sequence[Row]) -> Iterator[str]:
    by_name = {(row.case.name, row.seed): row for row in rows}
    for (name, seed), row in by_name.items():
        sync = by_name.get((name.replace("-async", "-sync"), seed), row)
        if row.step_seconds > (1 + ROUNDING) * sync.step_seconds:
            yield f"{name}: slower than sync with seed {seed}"
    small, large = ([row for row in rows if row.case.group == fleet] for fleet in FLEETS)
    if small and large:
        times = median(row.run.seconds for row in large) / median(row.run.seconds for row in small)
        print(f"{FLEETS[1]} takes {times:.1f} times as long as {FLEETS[0]}")
        if times > LARGE_FLEET_TIMES or max(r.step_seconds for r in large) > min(
            r.step_seconds for r in small
        ):
            yield f"{FLEETS[1]}: over {LARGE_FLEET_TIMES} times the time of {FLEETS[0]}, or a slower step"


def print_gains(rows: Sequence[Row]) -> None:
    for cluster, solver in product(CLUSTERS, BASELINES):
        own = [row for row in rows if row.case.cluster["name"] == cluster and not row.seed]
        if gains := [
            row.run.baselines[solver] / row.step_seconds for row in own if solver in row.run.baselines
        ]:
            print(f"predicted gain on {cluster} over {solver}: {min(gains):.2f} to {max(gains):.2f}")


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, default=5)
    parser.add_argument("--only", default="", help="run the cases whose group or name has this text")
    parser.add_argument("--plans", type=Path, help="keep the plans in this folder")
    options = parser.parse_args()
    if not (chosen := cases(options.only)):
        parser.error(f"no case has {options.only!r} in its name")
    print(f"{'case':44}{'s':>6}{'MiB':>6}{'best s':>8} over it, by seed")
    known, rows, faults = read_known(), [], []
    with tempfile.TemporaryDirectory() as scratch:
        plans = options.plans or Path(scratch)
        plans.mkdir(parents=True, exist_ok=True)
        for case in chosen:
            own, broken = run_case(case, known[case.name], options.seeds, Path(scratch), plans)
            rows += own
            faults += broken
    for group in dict.fromkeys(case.group for case in chosen):
        faults += summarise(group, [row for row in rows if row.case.group == group])
    faults += across_cases(rows)
    print_gains(rows)
    print("\n".join(faults) or "every check passed")
    return 1 if faults else 0


if __name__ == "__main__":
    sys.exit(main())
