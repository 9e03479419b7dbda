"""Slurm's nodes: `scontrol show nodes`, and `sinfo` with columns for the nodes and their GRES."""

import re
from collections.abc import Iterator, Mapping
from itertools import islice

from hetrl.errors import InputError
from hetrl.profiler.importers.formats.listed_node import ListedNode, repeated
from hetrl.profiler.importers.tool_output import GpuInfo, ToolOutput
from hetrl.spec.fields import read_name
from hetrl.spec.limits import MAX_GPUS
from hetrl.spec.wording import show

COMMAND = "`scontrol show nodes`"

_GPUS = re.compile(r"(?<![\w/])gpu:(?:([\w.()-]+):)?(?:no_consume:)?(\d+)\b")
_GRES = re.compile(r"\(null\)|\S*\bgpu:\S*")
_PAIR = re.compile(r"(?<!\S)(\w+)=(\S*)")
_HOSTS = re.compile(r"(?:[^,\[\]]|\[[^\]]*\])+")
_RANGES = re.compile(r"\[(\d{1,9}(?:[-,]\d{1,9})*)\]")
_MIG = re.compile(r"\dg\.\d+gb")
_OUT_OF_USE = re.compile(r"down|drain|drng|fail|inval|future|not_responding", re.IGNORECASE)
_COLUMNS = {
    "NODELIST": "NodeName",
    "HOSTNAMES": "NodeName",
    "GRES": "Gres",
    "MEMORY": "RealMemory",
    "STATE": "State",
}


class SlurmNode(ListedNode):
    tool = "Slurm"


def parse(output: ToolOutput) -> Iterator[SlurmNode]:
    """`slurm.conf` describes nodes as `scontrol` does."""
    blocks = re.split(r"^(?=NodeName=)", output.text, flags=re.MULTILINE)[1:]
    for fields in [dict(_PAIR.findall(block)[::-1]) for block in blocks] or _sinfo(output.lines):
        names = list(islice(_expanded(fields["NodeName"]), MAX_GPUS + 1))
        if len(names) > MAX_GPUS:
            raise InputError(f"{show(fields['NodeName'])} is over {MAX_GPUS:,} nodes; list one partition")
        yield from (_node(output.path, read_name(name), fields) for name in names if name != "DEFAULT")


def _sinfo(lines: list[str]) -> Iterator[dict[str, str]]:
    """With no header, a row is taken to have its nodes and then their GRES."""
    header: list[str] = []
    for line in lines:
        cells = [cell.strip() for cell in line.split("|")] if "|" in line else line.split()
        if not {"NODELIST", "HOSTNAMES"}.isdisjoint(cells):
            if "GRES" not in cells:
                raise InputError(
                    f"sinfo's table has no GRES column, and so no GPUs; give the output of {COMMAND}"
                )
            header = cells
        elif len(cells) > 1 and any(map(_GRES.fullmatch, cells[1:] if not header else cells)):
            if header:
                row = {
                    _COLUMNS[key]: cell for key, cell in zip(header, cells, strict=False) if key in _COLUMNS
                }
                yield from [row] * ("NodeName" in row)
            elif re.fullmatch(r"[\w.,\[\]-]+", cells[0]) and (cells[1] == "(null)" or _GPUS.search(line)):
                yield {"NodeName": cells[0], "Gres": next(filter(_GRES.fullmatch, cells[1:]))}


def _expanded(hosts: str) -> Iterator[str]:
    """As `gpu[01-03,07],login` stands for five."""
    for host in _HOSTS.findall(hosts):
        if not (ranges := _RANGES.search(host)):
            yield host
            continue
        for first, _, last in (part.partition("-") for part in ranges[1].split(",")):
            for number in range(int(first), int(last.partition("-")[0] or first) + 1):
                yield from _expanded(f"{host[: ranges.start()]}{number:0{len(first)}}{host[ranges.end() :]}")


def _node(path: str, name: str, fields: Mapping[str, str]) -> SlurmNode:
    gres, state = fields.get("Gres", ""), fields.get("State", "")
    if "gpu" in gres and not _GPUS.search(gres):
        raise InputError(f"the GRES of {name}, {show(gres)}, is cut off; give the output of {COMMAND}")
    kinds = [
        (GpuInfo(kind.replace("(null)", ""), is_partial=True), count) for kind, count in _GPUS.findall(gres)
    ]
    megabytes = re.fullmatch(r"(\d{4,9})\+?", fields.get("RealMemory", ""))  # it is 1 where it was never set
    return SlurmNode(
        path,
        name,
        cards=tuple(card for kind in kinds for card in repeated(*kind)),
        memory_gib=round(int(megabytes[1]) / 1024, 2) if megabytes else None,
        flaw=state.lower() if _OUT_OF_USE.search(state) else "MIG slices" * bool(_MIG.search(gres)),
        aliases=tuple(filter(None, (fields.get("NodeHostName"), fields.get("NodeAddr")))),
    )
