"""One machine's GPUs as a driver's tool lists them. Each is a row, with nvidia-smi's field names."""

import re
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass

from hetrl.errors import InputError
from hetrl.profiler.importers.tool_output import QUERY, GpuInfo, ToolOutput, ToolResult, tally
from hetrl.spec.fields import read_name
from hetrl.spec.wording import show

_Row = dict[str, str]

# Older drivers leave the maker out.
GPU_NAME = re.compile(
    r"""(?:NVIDIA\ )?(?:GeForce|Tesla|Quadro|GRID|TITAN|RTX|CMP|Graphics)\ [\w\ ().+-]{1,60}
      | NVIDIA\ [A-Z]{1,2}\d[\w\ ().+-]{0,60}
      | (?:[AHLV]\d{2,3}[A-Z]?|[LT]4)(?:[\ -](?i:SXM\d?|PCIe|NVL|HBM\de?|\d{2,3}GB))*""",
    re.VERBOSE,
)
BUS_ID = re.compile(r"[0-9a-f]{4,8}:[0-9a-f]{2}:[0-9a-f]{2}\.\d", re.IGNORECASE)

MIB_CELL = re.compile(r"([0-9]{1,7})(?:\.0+)?\s*(MiB)?")

_ABSENT = re.compile(r"\[[\w /]+\]|N/A")
_IDENTIFIERS = ("index", "pci.bus_id", "uuid", "pci.bus")
_TIMESTAMP = re.compile(r"\d{4}/\d\d/\d\d (\d\d):(\d\d):(\d\d(?:\.\d+)?)")
_LOOP_SECONDS = 0.9  # -l waits a second or more
_CUT = re.compile(r"(?:[ -](?:PC?I?|SX?|NV?|HB?M?|\d+G?)?)?\.\.\.$")  # with a word that was not finished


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


class AmdGpuList(GpuList):
    tool = "rocm-smi"


def gpu_lists(
    output: ToolOutput, rows: list[_Row], has_header: bool = True, kind: type[GpuList] = GpuList
) -> Iterator[GpuList]:
    for own in _listings(rows) if rows else ():
        found = kind(output.path, output.host or _host(own[0]), _ordered(own), has_header)
        _refuse_mig(found)
        _refuse_loop(found)
        yield found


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
        name=read_name(_CUT.sub("", name)) if name and not is_absent(name) else "",
        is_partial=name.endswith("..."),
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
    return int(amount[1]) if (amount := MIB_CELL.fullmatch(cell)) else None
