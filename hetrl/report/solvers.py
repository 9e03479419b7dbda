"""Solvers side by side."""

from collections.abc import Callable, Iterator

from rich.console import Group
from rich.table import Column

from hetrl.report.text import TIMES, figure, grid, headings, line, paragraph, seconds
from hetrl.spec.comparison import Comparison, Difference, Result

HEADINGS = "Solver", "Step", "Tokens/s", "Price", "Over uniform", "Proven gap", "Search"


def solvers_view(comparison: Comparison) -> Group:
    table = grid(Column(), *(Column(justify="right") for _ in HEADINGS[1:]))
    table.add_row(*headings(*HEADINGS))
    best = fastest(comparison)
    for result in comparison.results:
        table.add_row(*(line(cell, "bold" if result is best else "") for cell in cells(result)))
    sentences = [f"{result.solver}: {result.note}." for result in comparison.results if result.note]
    sentences.append(caveat(best))
    if comparison.difference:
        changes = (f"- {change}" for change in comparison.difference.changes)
        sentences += ["", *verdict(comparison.difference), *changes]
    return Group(table, "", *map(paragraph, sentences))


def fastest(comparison: Comparison) -> Result | None:
    planned = (result for result in comparison.results if result.step_seconds)
    return min(planned, key=lambda result: result.step_seconds or 0, default=None)


def caveat(best: Result | None) -> str:
    error = f"; the best is likely within {best.likely_error:.0%}" if best and best.likely_error else ""
    return f"Steps, tokens and prices are predictions{error}."


def verdict(difference: Difference) -> Iterator[str]:
    name = "The optimal plan" if difference.optimal else "The ilp's plan"
    if difference.changes:
        change = f"{abs(difference.saving):.1%} {'shorter' if difference.saving >= 0 else 'longer'}"
        error = f"{'more' if difference.beyond_error else 'less'} than the model's error"
        yield f"{name} has a {change} step than hybrid's, which is {error}."
    else:
        yield f"{name} is the same as hybrid's."
    if difference.optimal:
        yield "Gaps, and the proof, are about the plans of the search space."
    else:
        yield f"It is not proven optimal: a step may be up to {difference.most_saving:.1%} under hybrid's."


def cells(result: Result) -> list[str]:
    def shown(value: float | None, form: Callable[[float], str]) -> str:
        return "-" if value is None else form(value)

    return [
        result.solver,
        shown(result.step_seconds, seconds),
        shown(result.tokens_per_second, figure),
        shown(result.price_per_step, figure),
        shown(result.gain_over_uniform, lambda gain: f"{gain:,.2f}{TIMES}"),
        shown(result.gap, "{:.1%}".format),
        f"{result.seconds:,.1f} s",
    ]
