"""Solvers side by side: those that a plan's own search ran, or a whole comparison."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from hetrl.report.solvers import best_of, caveat, cells, rank, titles, verdict
from hetrl.report.text import TIMES, seconds
from hetrl.spec.comparison import Comparison
from hetrl.spec.plan import Estimate, Search


class Row(NamedTuple):
    name: str
    step_seconds: float | None
    cells: Sequence[str]
    mark: str  # why it stands out, if it does
    note: str = ""
    plan_id: str | None = None  # which the page can open


class Ranking(NamedTuple):
    about: str
    headings: Sequence[str]
    rows: list[Row]
    verdict: Sequence[str] = ()
    changes: Sequence[str] = ()

    @property
    def longest(self) -> float:
        return max((row.step_seconds or 0 for row in self.rows), default=0)


def solvers(comparison: Comparison, shown: str | None = None) -> Ranking:
    """`shown` is the id of the plan on the page. Only there do the other rows lead to theirs."""
    best, difference, rows = best_of(comparison), comparison.difference, []
    for each in sorted(comparison.results, key=lambda each: rank(each, comparison)):
        is_shown = bool(shown) and each.plan_id == shown
        marks = ["this plan"] * is_shown + ["cheapest" if comparison.objective == "cost" else "fastest"] * (
            each is best
        )
        opens = each.plan_id if shown and not is_shown else None
        rows.append(
            Row(
                each.solver,
                each.step_seconds,
                cells(each, comparison)[1:],
                ", ".join(marks),
                each.note,
                opens,
            )
        )
    ranking = Ranking(caveat(comparison), titles(comparison)[1:], rows)
    if not difference:
        return ranking
    return ranking._replace(
        verdict=list(verdict(difference, comparison.objective)), changes=difference.changes
    )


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
    aim = " This plan is for the lowest price, and may well be slower." * (search.objective == "cost")
    return Ranking(
        f"The baselines that this plan's search also ran.{aim}", ("Step", "Over this plan's"), rows
    )
