"""AMD's GPUs: `rocm-smi` as a table, as fields or as JSON, and `amd-smi static`."""

import re
from collections import defaultdict
from collections.abc import Iterator

from hetrl.errors import InputError
from hetrl.profiler.importers.formats.gpu_list import AmdGpuList, GpuList, gpu_lists
from hetrl.profiler.importers.formats.literals import table_at, tables, text_at
from hetrl.profiler.importers.tool_output import AMD_QUERY, ToolOutput
from hetrl.spec.limits import MIB

_Field = tuple[str, str, str]
"""A GPU's index, a key and its value."""

_FIELD = re.compile(r"^GPU\[(\d{1,3})\]\s*: ([^:\n]+):[ \t]*(.*)", re.MULTILINE)
_CONCISE = re.compile(r"^(\d{1,3}) +\d+ +(0x[0-9a-f]{4}),", re.MULTILINE)
_STATIC = re.compile(r"^GPU: (\d{1,3})$((?:\n[ \t].*)*)", re.MULTILINE)
_STATIC_FIELDS = {"card series": r"MARKET_NAME: (.+)", "device id": r"\bDEVICE_ID: (.+)"}
_STATIC_MEMORY = re.compile(r"VRAM:(?:\n {8}.*)*?\n +SIZE: (\d{1,7}) MB")
_FIRST_ONLY = re.compile(r"GPU models and configuration *: *(AMD [^\n(]+)")
_INSTINCT = re.compile(r"\bMI\d{2,3}[A-Z]?\b")
# PCI device ids, with those of virtual functions, as vLLM's `platforms/rocm.py` has them.
_DEVICES = {"0x74a1": "MI300X", "0x74b5": "MI300X", "0x74a5": "MI325X", "0x74b9": "MI325X"}


def parse(output: ToolOutput) -> Iterator[GpuList]:
    text = output.text
    gpus: defaultdict[str, dict[str, str]] = defaultdict(dict)
    for index, key, value in _fields(text):
        gpus[index][key.strip().lower()] = value.strip()
    if not gpus and (first := _FIRST_ONLY.search(text)):
        raise InputError(
            f"names {first[1].strip()}, but not how many there are; give the output of {AMD_QUERY}"
        )
    return gpu_lists(output, [_row(index, own) for index, own in gpus.items()], kind=AmdGpuList)


def _fields(text: str) -> Iterator[_Field]:
    yield from _FIELD.findall(text)
    yield from ((index, "device id", device) for index, device in _CONCISE.findall(text))
    for table in tables(text, r"card\d+"):
        for card in (key for key in table if re.fullmatch(r"card\d{1,3}", str(key))):
            fields = table_at(table, card)
            yield from ((card.removeprefix("card"), str(key), text_at(fields, key)) for key in fields)
    for index, block in _STATIC.findall(text):
        for key, pattern in _STATIC_FIELDS.items():
            yield from ((index, key, value) for value in re.findall(pattern, block))
        yield from (
            (index, "vram total memory (b)", str(int(own) * MIB)) for own in _STATIC_MEMORY.findall(block)
        )


def _row(index: str, fields: dict[str, str]) -> dict[str, str]:
    """A series may be a chip's code name, with the product in brackets, or only an id."""
    series, size = fields.get("card series", ""), fields.get("vram total memory (b)", "")
    device = _DEVICES.get(fields.get("device id") or fields.get("card model") or series)
    model = found[0] if (found := _INSTINCT.search(series)) else device
    row = {"index": index, "name": f"AMD Instinct {model}" if model else series or "AMD GPU"}
    return row | ({"memory.total": str(int(size) // MIB)} if re.fullmatch(r"[0-9]{1,13}", size) else {})
