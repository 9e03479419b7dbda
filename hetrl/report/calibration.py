"""Predicted times beside measured ones, and the corrections between them."""

from rich.console import Group
from rich.table import Column
from rich.text import Text

from hetrl.profiler.log_comparison import LogComparison, PhaseRow
from hetrl.profiler.verl_log import reasons
from hetrl.report.text import TIMES, figure, grid, headings, line, paragraph, seconds
from hetrl.spec.wording import counted

_NOTHING = "-"


def calibration_view(comparison: LogComparison) -> Group:
    table = grid(Column(), *(Column(justify="right") for _ in range(4)))
    table.add_row(*headings("Phase", "Predicted", "Measured", "Correction", "Now predicted"))
    for row in comparison.phases:
        table.add_row(*_cells(row, _factors(row)))
    other = comparison.other
    if other.measured is not None:
        table.add_row(*_cells(other, f"= {seconds(other.corrected)}"))
    elif other.predicted:
        table.add_row(*_cells(other, _NOTHING))
    table.add_row(*_cells(comparison.step, "", "bold"))
    return Group(table, "", paragraph(_steps(comparison)), *map(paragraph, comparison.notes))


def _cells(row: PhaseRow, correction: str, style: str = "") -> list[Text]:
    measured = _NOTHING if row.measured is None else seconds(row.measured)
    cells = row.name, seconds(row.predicted), measured, correction, seconds(row.corrected)
    return [line(cell, style) for cell in cells]


def _factors(row: PhaseRow) -> str:
    if not row.factors:
        return _NOTHING
    return TIMES + "-".join(dict.fromkeys([figure(min(row.factors)), figure(max(row.factors))]))


def _steps(comparison: LogComparison) -> str:
    left_out = f"; left out {reasons(comparison.left_out)}" if comparison.left_out else ""
    return f"Used {counted(comparison.used, 'step')}{left_out}."
