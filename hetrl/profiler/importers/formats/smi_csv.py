"""`nvidia-smi --query-gpu=... --format=csv`, with any columns, and with or without header and units."""

import csv
import re
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

from hetrl.errors import InputError
from hetrl.profiler.importers.tool_output import QUERY, GpuInfo, ToolOutput, ToolResult, tally
from hetrl.spec.fields import read_name
from hetrl.spec.wording import show

_LONGEST_ROW = 2**16
_IDENTIFIERS = ("index", "pci.bus_id", "uuid", "pci.bus")
_TIMESTAMP = re.compile(r"\d{4}/\d\d/\d\d (\d\d):(\d\d):(\d\d(?:\.\d+)?)")
_LOOP_SECONDS = 0.9  # -l waits a second or more

_Row = dict[str, str]

# Older drivers leave the maker out.
GPU_NAME = re.compile(
    r"""(?:NVIDIA\ )?(?:GeForce|Tesla|Quadro|GRID|TITAN|RTX|CMP|Graphics)\ [\w\ ().+-]{1,60}
      | NVIDIA\ [A-Z]{1,2}\d[\w\ ().+-]{0,60}
      | (?:[AHLV]\d{2,3}[A-Z]?|[LT]4)(?:[\ -](?i:SXM\d?|PCIe|NVL|HBM\de?|\d{2,3}GB))*""",
    re.VERBOSE,
)
BUS_ID = re.compile(r"[0-9a-f]{4,8}:[0-9a-f]{2}:[0-9a-f]{2}\.\d", re.IGNORECASE)

_ABSENT = re.compile(r"\[[\w /]+\]|N/A")
_MIB = re.compile(r"([0-9]{1,7})(?:\.0+)?\s*(MiB)?")
_UNIT = re.compile(r"[\[(].*")
_SPELLINGS = {
    "gpu.name": "name",
    "gpu.uuid": "uuid",
    "gpu.bus.id": "pci.bus_id",
    "pci.bus.id": "pci.bus_id",
    "compute.cap": "compute_cap",
}
_LEAST_MIB = 3000  # without its unit, a smaller number may as well be a clock


@dataclass(frozen=True)
class GpuList(ToolResult):
    tool = "nvidia-smi"

    rows: tuple[_Row, ...]  # by field, in the order of their indexes
    has_header: bool

    @property
    def cards(self) -> list[GpuInfo]:
        return [_card(row) for row in self.rows]

    @property
    def indexes(self) -> list[str]:
        return [row.get("index", str(place)) for place, row in enumerate(self.rows)]

    @property
    def unnumbered_times(self) -> list[float]:
        """Each row's time of day in seconds, if no column identifies the GPUs."""
        rows = () if _identifier(self.rows[0]) else self.rows
        stamps = filter(None, (_TIMESTAMP.fullmatch(cell) for row in rows for cell in row.values()))
        return [3600 * int(stamp[1]) + 60 * int(stamp[2]) + float(stamp[3]) for stamp in stamps]

    @property
    def summary(self) -> str:
        return tally(
            f"{card.name or 'GPU'} ({f'{card.memory_mib:g} MiB' if card.memory_mib else 'unknown memory'})"
            for card in self.cards
        )

    @property
    def figures(self) -> dict[str, float | None]:
        figures: dict[str, float | None] = {"gpus": len(self.rows)}
        for place, row in enumerate(self.rows):
            capability = re.fullmatch(r"\d{1,2}\.\d", row.get("compute_cap", ""))
            figures[f"gpu{place}_memory_mib"] = read_mib(row.get("memory.total", ""))
            figures[f"gpu{place}_free_mib"] = read_mib(row.get("memory.free", ""))
            figures[f"gpu{place}_compute_cap"] = float(capability[0]) if capability else None
        return figures


def parse(output: ToolOutput) -> Iterator[GpuList]:
    tables = list(_tables(output.lines))
    for header, cells in [table for table in tables if table[0]] or tables:  # a title may look like a row
        columns = header or guess_columns(cells)
        for rows in _listings([dict(zip(columns, row, strict=True)) for row in cells]):
            found = GpuList(output.path, output.host or _host(rows[0]), _ordered(rows), bool(header))
            _refuse_mig(found)
            _refuse_loop(found)
            yield found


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
    row = dict(zip(header, cells, strict=False))
    memory = row.get("memory.total", "")
    return (
        any(map(GPU_NAME.fullmatch, cells))
        or row.get("name", "").startswith("NVIDIA ")
        or (len(cells) == len(header) and bool(read_mib(memory) or is_absent(memory)))
    )


def _listings(rows: list[_Row]) -> Iterator[list[_Row]]:
    """Split the rows where a GPU repeats: nvidia-smi looped, or several machines' outputs were joined."""
    key = _identifier(rows[0])
    hosts = defaultdict(list)
    for row in rows:
        hosts[_host(row)].append(row)
    for own in hosts.values():
        listing: dict[object, _Row] = {}
        for place, row in enumerate(own):
            if (identity := row[key] if key else place) in listing:
                yield list(listing.values())
                listing = {}
            listing[identity] = row
        yield list(listing.values())


def _identifier(row: _Row) -> str | None:
    return next((field for field in _IDENTIFIERS if not is_absent(row.get(field, "N/A"))), None)


def _ordered(rows: list[_Row]) -> tuple[_Row, ...]:
    if all(re.fullmatch(r"[0-9]{1,5}", row.get("index", "")) for row in rows):
        return tuple(sorted(rows, key=lambda row: int(row["index"])))
    if all(BUS_ID.fullmatch(row.get("pci.bus_id", "")) for row in rows):
        return tuple(sorted(rows, key=lambda row: row["pci.bus_id"].lower()))
    return tuple(rows)


def _host(row: _Row) -> str:
    return host if re.fullmatch(r"[\w.-]{1,100}", host := row.get("hostname", "")) else ""


def _card(row: _Row) -> GpuInfo:
    name, memory = row.get("name", ""), row.get("memory.total")
    if memory and not read_mib(memory) and not is_absent(memory):
        raise InputError(f"{show(memory)} is not an amount of memory; give the output of {QUERY}")
    return GpuInfo(
        name=read_name(name) if name and not is_absent(name) else "",
        memory_mib=read_mib(memory or ""),
        hidden_memory=memory if memory and is_absent(memory) else "",
        uuid=uuid if (uuid := row.get("uuid", "")).startswith("GPU-") else "",
    )


def _refuse_mig(found: GpuList) -> None:
    for index, row, card in zip(found.indexes, found.rows, found.cards, strict=True):
        if row.get("mig.mode.current", "").lower() == "enabled" or " MIG " in card.name:
            remedy = f"turn it off with `nvidia-smi -i {index} -mig 0`, and save the output again"
            raise found.refusal(f"MIG is enabled on GPU {index}, so it is not one usable device; {remedy}")


def _refuse_loop(found: GpuList) -> None:
    if (times := found.unnumbered_times) and max(times) - min(times) >= _LOOP_SECONDS:
        problem = "Its timestamps show a loop, and no index or UUID tells the GPUs apart"
        raise found.refusal(f"{problem}; give the output of {QUERY}")


def is_absent(cell: str) -> bool:
    """Whether the driver put a reason, such as [N/A], where a value should be."""
    return bool(_ABSENT.fullmatch(cell))


def read_mib(cell: str) -> int | None:
    return int(amount[1]) if (amount := _MIB.fullmatch(cell)) else None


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
        if all(_MIB.fullmatch(cell) or is_absent(cell) for cell in column)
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
