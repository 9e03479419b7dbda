"""Which column of nvidia-smi's CSV is which: by the header, or else by what the cells look like."""

import re
from collections.abc import Callable, Sequence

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


def is_absent(cell: str) -> bool:
    """Whether the driver put a reason, such as [N/A], where a value should be."""
    return bool(_ABSENT.fullmatch(cell))


def read_mib(cell: str) -> int | None:
    return int(amount[1]) if (amount := _MIB.fullmatch(cell)) else None


def read_header(cells: list[str]) -> list[str]:
    """Its fields, or none if these cells are no header. A command line that asks for them is none."""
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
    """Of the total, the free and the used memory, the total is the largest."""
    sizes = {
        place: (column[0].endswith("MiB"), largest)
        for place, column in enumerate(columns)
        if all(_MIB.fullmatch(cell) or is_absent(cell) for cell in column)
        and (largest := max(read_mib(cell) or 0 for cell in column))
        and (largest >= _LEAST_MIB or column[0].endswith("MiB"))
    }
    return max(sizes, key=sizes.__getitem__, default=None)


def _index(columns: Sequence[Sequence[str]]) -> int | None:
    """The column that counts from 0, once or over and over."""
    for arrange in (list, lambda column: sorted(column, key=lambda cell: (len(cell), cell))):
        for place, column in enumerate(columns):
            gpus = len(set(column))
            if gpus > 1 and arrange(column) == list(map(str, range(gpus))) * (len(column) // gpus):
                return place
    return None
