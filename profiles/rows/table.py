"""Tables of measurements, in which an empty cell means that the source does not say."""

import csv
import math
from pathlib import Path

from rows.frameworks import FRAMEWORKS, named

BUNDLED = Path(__file__).resolve().parent.parent / "measured"


class SkipError(Exception):
    """Why a row cannot be predicted."""


class Row:
    def __init__(self, cells: dict[str, str]) -> None:
        self.cells = cells

    def __getitem__(self, column: str) -> str:
        return (self.cells.get(column) or "").strip()

    def number(self, *columns: str) -> float | None:
        """From the first of `columns` that is filled."""
        column = next((column for column in columns if self[column]), None)
        if column is None:
            return None
        try:
            value = float(self[column])
        except ValueError:
            value = math.nan
        if not 0 <= value < math.inf:
            raise SkipError(f"{column} is {self[column]!r}, not a size")
        return value

    def needed(self, *columns: str) -> float:
        if not (value := self.number(*columns)):
            raise SkipError(f"it has no {' or '.join(columns)}")
        return value

    def count(self, column: str, default: int | None = None) -> int:
        return round(self.needed(column) if default is None else self.number(column) or default)

    def flag(self, column: str) -> bool | None:
        return {"true": True, "false": False}.get(self[column].lower())

    @property
    def source(self) -> str:
        """A repository at a commit, or a page. Its rows share a cluster and software."""
        if family := named(FRAMEWORKS, self["framework"]).family:
            return family
        cell = self["source"].split(";")[0]
        return cell if "://" in cell else cell.partition(":")[0]


def read_table(folder: Path, name: str) -> list[Row]:
    path = folder / f"{name}.csv"
    if not path.exists():
        return []
    with path.open(newline="", encoding="utf-8-sig") as file:
        return [Row(cells) for cells in csv.DictReader(file)]
