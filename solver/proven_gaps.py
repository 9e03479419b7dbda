"""Run `ilp` for a minute on each case, and hold its proven gaps against their targets."""

import math
import sys
import tempfile
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from statistics import fmean, median
from typing import NamedTuple

from runs import Run, hetrl
from search_cases import FLEETS, IRREGULAR, MIXED, PAPER_GRID, VERL, Case, case_parser, cases

ROUNDING = 1e-9
HYBRID_EXCESS = 0.02
# The median gap and the worst.
TARGETS = {
    MIXED: (1, 0.01),
    PAPER_GRID: (0.01, 0.05),
    VERL: (1, 0.01),
    IRREGULAR: (0.03, 1),
    FLEETS[0]: (1, 0.05),
}
# Where each node is a cell or more, the space holds every solver's plan.
FINE = (MIXED, PAPER_GRID, VERL)


class Row(NamedTuple):
    case: Case
    ilp: Run
    hybrid: Run

    @property
    def excess(self) -> float:
        """Of `hybrid`'s predicted step."""
        return (self.hybrid.step_seconds or math.inf) / (self.ilp.step_seconds or sys.float_info.max) - 1


def run_case(plans: Path, case: Case) -> Row:
    arguments, saved = case.arguments(plans), plans / f"{case.name}.hybrid.json"
    hybrid = hetrl("evaluate", saved) if saved.exists() else hetrl("plan", *arguments)
    row = Row(case, ilp := hetrl("plan", *arguments, "--solver", "ilp"), hybrid)
    steps = f"{ilp.step_seconds or 0:9.1f}{ilp.gap:8.2%}{row.excess:+8.2%}"
    print(f"{case.name:60}{ilp.seconds:6.1f}{ilp.mib:6.0f}{steps}", flush=True)
    return row


def summarise(group: str, rows: Sequence[Row]) -> Iterator[str]:
    """Prints its figures, and yields its faults and the targets that it misses."""
    gaps, excess = [row.ilp.gap for row in rows], fmean(row.excess for row in rows)
    closed, seconds = sum(gap <= 0.01 for gap in gaps), median(row.ilp.seconds for row in rows)
    print(f"{group}: {closed} of {len(rows)} closed; gap, median {median(gaps):.2%}, worst {max(gaps):.2%}")
    mib = max(row.ilp.mib for row in rows)
    print(f"  median {seconds:.0f} s, {mib:.0f} MiB; hybrid is {excess:+.2%} in the mean")
    if median(gaps) > TARGETS[group][0] or max(gaps) > TARGETS[group][1]:
        yield f"{group}: misses its gaps"
    if group in FINE and excess > HYBRID_EXCESS:
        yield f"{group}: hybrid is {excess:.1%} over ilp in the mean"
    for case, ilp, hybrid in rows:
        least = min([hybrid.step_seconds or math.inf, *hybrid.baselines.values()])
        if group in FINE and least < ilp.bound_seconds * (1 - ROUNDING):
            yield f"{case.name}: a plan is under the bound"


def main() -> int:
    parser = case_parser(__doc__)
    parser.add_argument("--jobs", type=int, default=1, help="how many cases to run at once")
    parser.add_argument("--plans", type=Path, help="where search_quality.py has kept hybrid's plans")
    options = parser.parse_args()
    print(f"{'case':60}{'s':>6}{'MiB':>6}{'step s':>9}{'gap':>8}{'hybrid':>8}")
    with tempfile.TemporaryDirectory() as scratch, ThreadPoolExecutor(options.jobs) as pool:
        chosen = [case for case in cases(options) if case.group in TARGETS]
        rows = list(pool.map(partial(run_case, (options.plans or Path(scratch)).resolve()), chosen))
    faults: list[str] = []
    for group in dict.fromkeys(row.case.group for row in rows):
        faults += summarise(group, [row for row in rows if row.case.group == group])
    print("\n".join(faults) or "every check passed")
    return 1 if faults else 0


if __name__ == "__main__":
    sys.exit(main())
