"""What nvidia-smi prints for people: its table, `-q`, and `-L`, which PyTorch's `collect_env` repeats."""

import re
from collections.abc import Iterator

from hetrl.profiler.importers.formats.gpu_list import BUS_ID, GPU_NAME, GpuList, gpu_lists
from hetrl.profiler.importers.tool_output import ToolOutput

_Row = dict[str, str]

_TABLE = re.compile(
    rf"""\|\ +(?P<index>\d{{1,3}})\ +(?P<name>\S.{{0,60}}?)\ +(?:On|Off|N/A|WDDM|TCC|MCDM)
    \ *\|\ *{BUS_ID.pattern}.*\n
    [^|\n]*\|[^|\n]*\|(?:[^|\n]*?/\ *(?P<memory>\d{{1,7}})MiB\ *|[^|\n]*)\|.*
    (?:\n[^|\n]*\|[^|\n]*\|[^|\n]*\|\ *(?P<mig>Enabled))?""",
    re.VERBOSE | re.IGNORECASE,
)
_LISTED = re.compile(
    r"\bGPU (?P<index>\d{1,3}): (?P<name>[^\n]{1,80}?)(?: \(UUID: (?P<uuid>[\w-]+)\))?$(?P<mig>\n +MIG )?",
    re.MULTILINE,
)
_QUERIED = re.compile(rf"^GPU ({BUS_ID.pattern})$", re.MULTILINE | re.IGNORECASE)
_QUERIED_FIELDS = {
    "name": r"Product Name +: (.+)",
    "uuid": r"GPU UUID +: (.+)",
    "memory.total": r"FB Memory Usage\n +Total +: (.+)",
    "mig.mode.current": r"MIG Mode\n +Current +: (.+)",
}


def parse(output: ToolOutput) -> Iterator[GpuList]:
    text = output.text
    listed = (own for own in _LISTED.finditer(text) if own["uuid"] or GPU_NAME.fullmatch(own["name"]))
    yield from gpu_lists(output, [_row(own) | _memory(own) for own in _TABLE.finditer(text)])
    yield from gpu_lists(output, [_row(own) | {"uuid": own["uuid"] or ""} for own in listed])
    yield from gpu_lists(output, list(_queried(text)))


def _row(found: re.Match[str]) -> _Row:
    return {
        "index": found["index"],
        "name": found["name"],
        "mig.mode.current": "Enabled" * bool(found["mig"]),
    }


def _memory(found: re.Match[str]) -> _Row:
    return {"memory.total": found["memory"] or "[N/A]"}


def _queried(text: str) -> Iterator[_Row]:
    parts = _QUERIED.split(text)
    for bus, block in zip(parts[1::2], parts[2::2], strict=True):
        fields = {key: re.search(pattern, block) for key, pattern in _QUERIED_FIELDS.items()}
        if fields["name"]:
            yield {"pci.bus_id": bus} | {key: found[1] for key, found in fields.items() if found}
