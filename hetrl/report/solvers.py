"""Solvers side by side."""

from collections.abc import Callable, Iterator

from rich.console import Group
from rich.table import Column

from hetrl.report.text import TIMES, figure, grid, headings, line, paragraph, seconds
from hetrl.spec.comparison import Comparison, Difference, Result


def solvers_view(comparison: Comparison) -> Group:
    table = grid(Column(), *(Column(justify="right") for _ in range(6)))
    table.add_row(*headings("Solver", "Step", "Tokens/s", "Price", "Over uniform", "Proven gap", "Search"))
    best = min(comparison.results, key=lambda result: result.step_seconds or float("inf"))
    for result in comparison.results:
        table.add_row(*(line(cell, "bold" if result is best else "") for cell in _cells(result)))
    notes = [f"{result.solver}: {result.note}." for result in comparison.results if result.note]
    notes.append(
        f"Steps, tokens and prices are predictions; the best is likely within {best.likely_error:.0%}."
    )
    if comparison.difference:
        notes += ["", *_verdict(comparison.difference)]
    return Group(table, "", *map(paragraph, notes))


def _verdict(difference: Difference) -> Iterator[str]:
    name = "The optimal plan" if difference.optimal else "The ilp's plan"
    if difference.changes:
        change = f"{abs(difference.saving):.1%} {'shorter' if difference.saving >= 0 else 'longer'}"
        error = f"{'more' if difference.beyond_error else 'less'} than the model's error"
        yield f"{name} has a {change} step than hybrid's, which is {error}."
    else:
        yield f"{name} is the same as hybrid's."
    if not difference.optimal:
        yield f"It is not proven optimal: a step may be up to {difference.most_saving:.1%} under hybrid's."
    yield from (f"- {change}" for change in difference.changes)


def _cells(result: Result) -> list[str]:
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
