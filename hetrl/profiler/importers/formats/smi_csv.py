"""`nvidia-smi --query-gpu=... --format=csv`, with any columns, and with or without header and units."""

import csv
import re
from collections.abc import Callable, Iterator, Sequence

from hetrl.errors import InputError
from hetrl.profiler.importers.formats.gpu_list import (
    BUS_ID,
    GPU_NAME,
    MIB_CELL,
    GpuList,
    gpu_lists,
    is_absent,
    read_mib,
)
from hetrl.profiler.importers.tool_output import ToolOutput

_LONGEST_ROW = 2**16
_UNIT = re.compile(r"[\[(].*")
_SPELLINGS = {
    "gpu.name": "name",
    "gpu.uuid": "uuid",
    "gpu.bus.id": "pci.bus_id",
    "pci.bus.id": "pci.bus_id",
    "compute.cap": "compute_cap",
}
_LEAST_MIB = 3000  # without its unit, a smaller number may as well be a clock


def parse(output: ToolOutput) -> Iterator[GpuList]:
    tables = list(_tables(output.lines))
    for header, cells in [table for table in tables if table[0]] or tables:  # a title may look like a row
        columns = header or guess_columns(cells)
        yield from gpu_lists(output, [dict(zip(columns, row, strict=True)) for row in cells], bool(header))


def _tables(lines: list[str]) -> Iterator[tuple[list[str], list[list[str]]]]:
    """Each header, empty if there is none, with its rows."""
    header: list[str] = []
    rows: list[list[str]] = []
    for number, line in enumerate(lines, 1):
        cells = _cells(line)
        if fields := read_header(cells):
            if rows:
                yield header, rows
            header, rows = fields, []
        elif _is_row(cells, header):
            if len(cells) != (width := len(header or (rows[0] if rows else cells))):
                problem = f"has {len(cells)} columns where the table has {width}; save the output again"
                raise InputError(problem, f"line {number}")
            rows.append(cells)
    if rows:
        yield header, rows


def _cells(line: str) -> list[str]:
    """Split a row. A spreadsheet may have saved the table with another separator."""
    if len(line) > _LONGEST_ROW:
        return []
    reader = csv.reader([line], delimiter=max(";\t,", key=line.count), skipinitialspace=True)
    return [cell.strip() for cell in next(reader)]


def _is_row(cells: list[str], header: list[str]) -> bool:
    if not header and any("=" in cell or "gpu:" in cell for cell in cells):  # a Slurm node's features
        return False
    row = dict(zip(header, cells, strict=False))
    memory = row.get("memory.total", "")
    return (
        any(map(GPU_NAME.fullmatch, cells))
        or row.get("name", "").startswith("NVIDIA ")
        or (len(cells) == len(header) and bool(read_mib(memory) or is_absent(memory)))
    )


def read_header(cells: list[str]) -> list[str]:
    """The fields of a header row. Empty for any other row, such as the command line."""
    fields = [re.sub("[ _]", ".", _UNIT.sub("", cell).strip().lower()) for cell in cells]
    fields = [_SPELLINGS.get(field, field) for field in fields]
    if {"name", "memory.total"}.isdisjoint(fields) or any("--" in field for field in fields):
        return []
    return fields


def guess_columns(rows: list[list[str]]) -> list[str]:
    columns = list(zip(*rows, strict=True))

    def first(test: Callable[[str], object]) -> int | None:
        return next((place for place, column in enumerate(columns) if all(map(test, column))), None)

    memory = _memory(columns)
    fields = {
        first(is_absent) if memory is None else memory: "memory.total",
        _index(columns): "index",
        first(BUS_ID.fullmatch): "pci.bus_id",
        first(lambda cell: cell.startswith("GPU-")): "uuid",
        first(lambda cell: re.fullmatch(r"\d{1,2}\.\d", cell)): "compute_cap",
        max(
            range(len(columns)), key=lambda at: sum(bool(GPU_NAME.fullmatch(c)) for c in columns[at])
        ): "name",
    }
    return [fields.get(place, f"column {place}") for place in range(len(columns))]


def _memory(columns: Sequence[Sequence[str]]) -> int | None:
    """Find the memory.total column: the largest of the total, free and used memory."""
    sizes = {
        place: (column[0].endswith("MiB"), largest)
        for place, column in enumerate(columns)
        if all(MIB_CELL.fullmatch(cell) or is_absent(cell) for cell in column)
        and (largest := max(read_mib(cell) or 0 for cell in column))
        and (largest >= _LEAST_MIB or column[0].endswith("MiB"))
    }
    return max(sizes, key=sizes.__getitem__, default=None)


def _index(columns: Sequence[Sequence[str]]) -> int | None:
    """Find the index column, which counts from 0, once or repeatedly."""
    for arrange in (list, lambda column: sorted(column, key=lambda cell: (len(cell), cell))):
        for place, column in enumerate(columns):
            gpus = len(set(column))
            if gpus > 1 and arrange(column) == list(map(str, range(gpus))) * (len(column) // gpus):
                return place
    return None
