"""Solvers side by side."""

import math
from collections.abc import Callable, Iterator

from rich.console import Group
from rich.table import Column

from hetrl.report.text import TIMES, figure, grid, headings, line, paragraph, seconds
from hetrl.spec.comparison import Comparison, Difference, Result

_HEADINGS = "Solver", "Step", "Tokens/s", "Price", "Over uniform", "Proven gap", "Search"


def solvers_view(comparison: Comparison) -> Group:
    table = grid(Column(), *(Column(justify="right") for _ in _HEADINGS[1:]))
    table.add_row(*headings(*titles(comparison)))
    best = best_of(comparison)
    for result in comparison.results:
        table.add_row(*(line(cell, "bold" if result is best else "") for cell in cells(result, comparison)))
    sentences = [f"{result.solver}: {result.note}." for result in comparison.results if result.note]
    sentences.append(caveat(comparison))
    if comparison.difference:
        changes = (f"- {change}" for change in comparison.difference.changes)
        sentences += ["", *verdict(comparison.difference, comparison.objective), *changes]
    return Group(table, "", *map(paragraph, sentences))


def best_of(comparison: Comparison) -> Result | None:
    limit = comparison.max_step_seconds or math.inf
    allowed = (own for own in comparison.results if own.step_seconds and own.step_seconds <= limit)
    return min(allowed, key=lambda own: rank(own, comparison), default=None)


def rank(result: Result, comparison: Comparison) -> tuple[float, float]:
    """Lower is better."""
    if not result.step_seconds:
        return math.inf, math.inf
    return (result.price_per_step or 0.0) * (comparison.objective == "cost"), result.step_seconds


def caveat(comparison: Comparison) -> str:
    best = best_of(comparison)
    error = f"; the best is likely within {best.likely_error:.0%}" if best and best.likely_error else ""
    aim = " The aim is the lowest price, though grouped, uniform and split search for the shortest step."
    return f"Steps, tokens and prices are predictions{error}.{aim * (comparison.objective == 'cost')}"


def verdict(difference: Difference, objective: str) -> Iterator[str]:
    less, more = ("cheaper", "dearer") if objective == "cost" else ("shorter", "longer")
    name = "The optimal plan" if difference.optimal else "The ilp's plan"
    if difference.changes:
        change = f"{abs(difference.saving):.1%} {less if difference.saving >= 0 else more}"
        error = f"{'more' if difference.beyond_error else 'less'} than the model's error"
        yield f"{name} has a {change} step than hybrid's, which is {error}."
    else:
        yield f"{name} is the same as hybrid's."
    if difference.optimal:
        yield "Gaps, and the proof, are about the plans of the search space."
    else:
        yield f"It is not proven optimal: a step may be up to {difference.most_saving:.1%} under hybrid's."


def titles(comparison: Comparison) -> list[str]:
    return [
        "Of uniform's price" if own == "Over uniform" and comparison.objective == "cost" else own
        for own in _HEADINGS
    ]


def cells(result: Result, comparison: Comparison) -> list[str]:
    def shown(value: float | None, form: Callable[[float], str]) -> str:
        return "-" if value is None else form(value)

    gain = shown(result.gain_over_uniform, lambda gain: f"{gain:,.2f}{TIMES}")
    if comparison.objective == "cost":
        uniform = next((own.price_per_step for own in comparison.results if own.solver == "uniform"), None)
        gain = shown(result.price_per_step, lambda price: f"{price / uniform:.0%}" if uniform else "-")
    return [
        result.solver,
        shown(result.step_seconds, seconds),
        shown(result.tokens_per_second, figure),
        shown(result.price_per_step, figure),
        gain,
        shown(result.gap, "{:.1%}".format),
        f"{result.seconds:,.1f} s",
    ]
