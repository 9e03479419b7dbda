"""Names and figures as a person reads them. Rich takes a `str` for markup, so cells are always `Text`."""

import math

from rich.table import Column, Table
from rich.text import Text

TIMES = "\N{MULTIPLICATION SIGN}"
ASCII_GLYPHS = str.maketrans(
    f"{TIMES}·…■─•\N{EN DASH}", "x-~#.*-"
)  # one for one, so that columns stay in line
LABEL_WIDTH = len("actor_logprob")
GAP = 2
_JOINERS = "\N{ZERO WIDTH JOINER}\N{ZERO WIDTH NON-JOINER}"  # Persian and emoji are spelled with them


def printable(text: str) -> str:
    """Without the characters that a terminal would obey, such as escapes."""
    return "".join(c if c.isprintable() or c in _JOINERS else " " if c.isspace() else "?" for c in text)


def line(text: str, style: str = "") -> Text:
    """One row, cut short if need be."""
    return Text(printable(text), style, no_wrap=True, overflow="ellipsis")


def paragraph(text: str, style: str = "") -> Text:
    return Text(printable(text), style, overflow="fold")


def clipped(name: str, cells: int) -> str:
    text = line(name)
    text.truncate(cells)
    return text.plain


def grid(*columns: Column) -> Table:
    """A table with no rules. It takes the whole width if a column has a share of it."""
    return Table.grid(*columns, padding=(0, GAP), expand=any(column.ratio for column in columns))


def headings(*titles: str) -> list[Text]:
    """The first row of a section: its title, then those of its other columns."""
    return [line(title, "dim" if index else "bold") for index, title in enumerate(titles)]


def figure(value: float) -> str:
    """Three significant digits, or more where they come before the point."""
    if not 1e-3 <= value < 1e12:
        return f"{value:.3g}"
    return f"{value:,.{max(0, 2 - math.floor(math.log10(value)))}f}"


def seconds(value: float) -> str:
    return f"{figure(value * 1000)} ms" if 0 < value < 0.01 else f"{figure(value)} s"
