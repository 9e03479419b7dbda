"""Solvers side by side: those that a plan's own search ran, or a whole comparison."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from hetrl.report.solvers import HEADINGS, caveat, cells, fastest, verdict
from hetrl.report.text import TIMES, seconds
from hetrl.spec.comparison import Comparison
from hetrl.spec.plan import Estimate, Search


class Row(NamedTuple):
    name: str
    step_seconds: float | None
    cells: Sequence[str]
    mark: str  # why it stands out, if it does
    note: str = ""


class Ranking(NamedTuple):
    about: str
    headings: Sequence[str]
    rows: list[Row]
    verdict: Sequence[str] = ()
    changes: Sequence[str] = ()

    @property
    def longest(self) -> float:
        return max((row.step_seconds or 0 for row in self.rows), default=0)


def solvers(comparison: Comparison) -> Ranking:
    best, difference = fastest(comparison), comparison.difference
    rows = [
        Row(each.solver, each.step_seconds, cells(each)[1:], "fastest" if each is best else "", each.note)
        for each in sorted(comparison.results, key=lambda each: each.step_seconds or math.inf)
    ]
    ranking = Ranking(caveat(best), HEADINGS[1:], rows)
    if not difference:
        return ranking
    return ranking._replace(verdict=list(verdict(difference)), changes=difference.changes)


def baselines(search: Search | None, estimate: Estimate) -> Ranking | None:
    others = (
        {name: step for name, step in search.baselines.items() if name != search.solver} if search else {}
    )
    if not search or not others:
        return None
    own = estimate.step_seconds
    rows = [Row(search.solver, own, (seconds(own), ""), "this plan")]
    for name, step in sorted(others.items(), key=lambda entry: entry[1] or math.inf):
        figures = ("-", "-") if step is None else (seconds(step), f"{step / own:,.2f}{TIMES}")
        rows.append(Row(name, step, figures, ""))
    return Ranking("The baselines that this plan's search began with.", ("Step", "Over this plan's"), rows)
