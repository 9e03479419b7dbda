"""`nvidia-smi --query-gpu=... --format=csv`, with any columns, and with or without header and units."""

import csv
import re
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass

from hetrl.errors import InputError
from hetrl.profiler.importers.finding import QUERY, Card, Finding, tally
from hetrl.profiler.importers.formats.smi_columns import (
    BUS_ID,
    GPU_NAME,
    guess_columns,
    is_absent,
    read_header,
    read_mib,
)
from hetrl.profiler.importers.printout import Printout
from hetrl.spec.fields import read_name
from hetrl.spec.wording import show

_LONGEST_ROW = 2**16
_IDENTIFIERS = ("index", "pci.bus_id", "uuid", "pci.bus")
_TIMESTAMP = re.compile(r"\d{4}/\d\d/\d\d (\d\d):(\d\d):(\d\d(?:\.\d+)?)")
_LOOP_SECONDS = 0.9  # -l waits a second or more

_Row = dict[str, str]


@dataclass(frozen=True)
class GpuList(Finding):
    tool = "nvidia-smi"

    rows: tuple[_Row, ...]  # by field, in the order of their indexes
    has_header: bool

    @property
    def cards(self) -> list[Card]:
        return [_card(row) for row in self.rows]

    @property
    def indexes(self) -> list[str]:
        return [row.get("index", str(place)) for place, row in enumerate(self.rows)]

    @property
    def unnumbered_times(self) -> list[float]:
        """Each row's second of the day, where nothing tells a GPU that comes again from another."""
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


def parse(printout: Printout) -> Iterator[GpuList]:
    tables = list(_tables(printout.lines))
    for header, cells in [table for table in tables if table[0]] or tables:  # a title may look like a row
        columns = header or guess_columns(cells)
        for rows in _listings([dict(zip(columns, row, strict=True)) for row in cells]):
            found = GpuList(printout.path, printout.host or _host(rows[0]), _ordered(rows), bool(header))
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
    """A spreadsheet may have saved the table again, with its own separator."""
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
    """A GPU comes again where nvidia-smi looped, or where the outputs of several machines were joined."""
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


def _card(row: _Row) -> Card:
    name, memory = row.get("name", ""), row.get("memory.total")
    if memory and not read_mib(memory) and not is_absent(memory):
        raise InputError(f"{show(memory)} is not an amount of memory; give the output of {QUERY}")
    return Card(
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
