"""Plan every case with `hybrid`, here and at an earlier commit, and compare the steps and the times.

The earlier plan is evaluated here, so both steps are of one cost model. One that no longer fits is left out.
"""

import compileall
import math
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from statistics import fmean, median
from typing import NamedTuple

from runs import BASELINES, PROFILES, Run, hetrl
from search_cases import FLEETS, IRREGULAR, MIXED, PAPER_GRID, VERL, Case, case_parser, cases

ROUNDING = 1e-9


class Figures(NamedTuple):
    """The first three are shares by which a predicted step is over the earlier commit's."""

    mean_excess: float = math.inf
    median_excess: float = math.inf
    worst_excess: float = math.inf
    median_times: float = math.inf  # as long as the earlier commit, for the whole command
    mib: float = math.inf
    worst_gap: float = math.inf


TARGETS = {
    MIXED: Figures(worst_excess=0.01, median_times=1),
    PAPER_GRID: Figures(mean_excess=0.01, worst_excess=0.05, median_times=0.7),
    VERL: Figures(worst_excess=0.02, median_times=0.7),
    IRREGULAR: Figures(median_excess=0.03, worst_excess=0.12, median_times=1),
    FLEETS[0]: Figures(worst_excess=0.05, median_times=1, mib=1024),
    FLEETS[1]: Figures(worst_excess=0.05, median_times=1, mib=1024, worst_gap=0.15),
}


class Row(NamedTuple):
    case: Case
    now: Run
    before: Run

    @property
    def excess(self) -> float:
        return (self.now.step_seconds or math.inf) / (self.before.step_seconds or math.nan) - 1


def run_case(case: Case, earlier: Path, plans: Path) -> Row:
    arguments = case.arguments(plans)
    before = hetrl("plan", *arguments, "-o", saved := plans / f"{case.name}.earlier.json", source=earlier)
    before = replace(before, step_seconds=hetrl("evaluate", saved).step_seconds if saved.exists() else None)
    row = Row(case, hetrl("plan", *arguments, "-o", plans / f"{case.name}.hybrid.json"), before)
    times = f"{row.now.seconds:6.1f}{before.seconds:6.1f}{row.now.mib:6.0f}"
    print(f"{case.name:60}{times}{row.now.step_seconds or 0:9.1f}{row.excess:+8.1%}", flush=True)
    return row


def summarise(group: str, rows: Sequence[Row]) -> Iterator[str]:
    """Prints its figures, and yields its faults and the targets that it misses."""
    excesses, runs = (
        [row.excess for row in rows if row.before.step_seconds] or [math.nan],
        [row.now for row in rows],
    )
    times = median(row.now.seconds / row.before.seconds for row in rows)
    mib, gap = max(run.mib for run in runs), max(run.gap for run in runs)
    found = Figures(fmean(excesses), median(excesses), max(excesses), times, mib, gap)
    print(f"{group}: step, mean {found[0]:+.2%}, median {found[1]:+.2%}, worst {found[2]:+.2%}")
    print(f"  {sum(not row.before.step_seconds for row in rows)} of {len(rows)} earlier plans do not fit")
    seconds = median(run.seconds for run in runs)
    print(f"  median {seconds:.1f} s, {times:.2f} times as long; {mib:.0f} MiB; gap {gap:.1%}")
    for solver in BASELINES:
        if gains := [
            run.baselines[solver] / (run.step_seconds or math.inf) for run in runs if solver in run.baselines
        ]:
            print(f"  predicted gain over {solver}: {min(gains):.2f} to {max(gains):.2f}")
            yield from [f"{group}: slower than {solver}"] * (min(gains) < 1 - ROUNDING)
    for name, figure, target in zip(Figures._fields, found, TARGETS[group], strict=True):
        if figure > target:
            yield f"{group}: {name} is {figure:.3g}, over {target:g}"


def main() -> int:
    parser = case_parser(__doc__)
    parser.add_argument(
        "--commit", default="149e0ea", help="the one to compare with; by default the first release"
    )
    parser.add_argument("--plans", type=Path, help="keep the plans in this folder")
    options = parser.parse_args()
    print(f"{'case':60}{'s':>6}{'then':>6}{'MiB':>6}{'step s':>9}{'over':>8}")
    with tempfile.TemporaryDirectory() as scratch:
        archive = subprocess.check_output(["git", "archive", options.commit, "hetrl"], cwd=PROFILES.parent)
        subprocess.run(["tar", "-x", "-C", scratch], input=archive, check=True)
        compileall.compile_dir(scratch, quiet=1)
        plans = (options.plans or Path(scratch)).resolve()
        plans.mkdir(parents=True, exist_ok=True)
        rows = [run_case(case, Path(scratch), plans) for case in cases(options)]
    faults: list[str] = []
    for group in dict.fromkeys(row.case.group for row in rows):
        faults += summarise(group, [row for row in rows if row.case.group == group])
    print("\n".join(faults) or "every check passed")
    return 1 if faults else 0


if __name__ == "__main__":
    sys.exit(main())
