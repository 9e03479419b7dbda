"""The changes that would help a plan most, and their steps against their prices."""

from collections.abc import Iterator
from string import ascii_uppercase
from typing import NamedTuple

from rich.console import Group, RenderableType
from rich.table import Column
from rich.text import Text

from hetrl.report.text import TIMES, figure, grid, headings, line, paragraph, seconds
from hetrl.spec.explanation import Explanation, WhatIf

HEADINGS = "Step", "Speed", "Price", "Of now"
PRESENT = "now"
CAVEAT = (
    "Steps and prices are predictions, each of a fresh search. "
    "What a faster link would cost is not in its price."
)

_ROWS, _COLUMNS = 12, 60


class Point(NamedTuple):
    """Its place is from 0 to 1, rightwards and upwards."""

    label: str
    x: float
    y: float


class Chart(NamedTuple):
    points: list[Point]  # the present plan's last
    prices: tuple[float, float]  # at its left and its right
    steps: tuple[float, float]  # at its bottom and its top


def labelled(explanation: Explanation) -> Iterator[tuple[str, WhatIf]]:
    return zip(ascii_uppercase, explanation.changes, strict=False)


def cells(own: WhatIf | Explanation, present: Explanation) -> list[str]:
    price, now = own.price_per_step, present.price_per_step
    return [
        seconds(own.step_seconds),
        f"{present.step_seconds / own.step_seconds:,.2f}{TIMES}",
        "-" if price is None else figure(price),
        f"{price / now - 1:+.0%}" if price is not None and now else "-",
    ]


def chart(explanation: Explanation) -> Chart | None:
    """None without prices."""
    plans: list[tuple[str, WhatIf | Explanation]] = [*labelled(explanation), (PRESENT, explanation)]
    priced = [(label, own.price_per_step, own.step_seconds) for label, own in plans if own.price_per_step]
    if not explanation.price_per_step or len(priced) < 2:
        return None
    prices, steps = _span([own[1] for own in priced]), _span([own[2] for own in priced])
    points = [Point(label, _share(price, prices), _share(step, steps)) for label, price, step in priced]
    return Chart(points, prices, steps)


def _span(values: list[float]) -> tuple[float, float]:
    return 0.98 * min(values), 1.02 * max(values)


def _share(value: float, span: tuple[float, float]) -> float:
    return (value - span[0]) / (span[1] - span[0])


def explanation_view(explanation: Explanation) -> Group:
    table = grid(Column(), Column(ratio=1), *(Column(justify="right") for _ in HEADINGS))
    table.add_row(*headings("", "Change", *HEADINGS))
    table.add_row(
        *(line(cell, "bold") for cell in ("@", "The present plan", *cells(explanation, explanation)))
    )
    for label, own in labelled(explanation):
        words = paragraph(own.change).append(" *" * own.changes_learning, "yellow")
        table.add_row(line(label, "cyan"), words, *map(line, cells(own, explanation)))
    parts: list[RenderableType] = [table]
    if any(own.changes_learning for own in explanation.changes):
        parts.append(paragraph("* It changes what is learnt.", "yellow"))
    parts += [paragraph(f"Left out: {sentence}", "dim") for sentence in explanation.left_out]
    drawn = chart(explanation)
    parts += [
        "",
        *(
            _scatter(drawn)
            if drawn
            else [paragraph("With price_per_hour on each node, steps are drawn against prices.")]
        ),
    ]
    return Group(*parts, "", paragraph(CAVEAT, "dim"))


def _scatter(drawn: Chart) -> Iterator[Text]:
    """A point whose cell is taken goes to the nearest free one in its row. The present plan has its own."""
    rows = [[" "] * _COLUMNS for _ in range(_ROWS)]
    for label, x, y in drawn.points[::-1]:
        row, wanted = rows[round((1 - y) * (_ROWS - 1))], round(x * (_COLUMNS - 1))
        column = min(range(_COLUMNS), key=lambda own: (row[own] != " ", abs(own - wanted)))
        row[column] = "@" if label == PRESENT else label
    ends = {0: seconds(drawn.steps[1]), _ROWS - 1: seconds(drawn.steps[0])}
    margin, (low, high) = max(map(len, ends.values())), map(figure, drawn.prices)
    yield line("Step against price; lower left is better", "bold")
    for place, row in enumerate(rows):
        yield line(f"{ends.get(place, ''):>{margin}} |", "dim").append("".join(row), "not dim cyan")
    yield line(f"{'':{margin}} +{'─' * _COLUMNS}", "dim")
    yield line(f"{'':{margin}}  {low}{'price a step':^{_COLUMNS - len(low) - len(high)}}{high}", "dim")
