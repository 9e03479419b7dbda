"""Ray's list of nodes: `ray.nodes()` as Python or JSON, and `ray list nodes` as JSON or YAML."""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import yaml

from hetrl.cost.constants import GIB
from hetrl.errors import InputError
from hetrl.profiler.importers.formats.literals import amount_at, table_at, tables, text_at
from hetrl.profiler.importers.tool_output import GpuInfo, ToolOutput, ToolResult
from hetrl.spec.limits import MAX_GPUS
from hetrl.spec.wording import counted
from hetrl.spec.yaml_reader import read_yaml

COMMAND = "`ray list nodes --format json --limit 10000`"
NODE_KEYS = "NodeID|NodeManagerAddress|node_ip|resources_total"

_YAML_LIST = re.compile(r"^- +\w+:.*(?:\n(?:- | ).*|\n(?=\n))*", re.MULTILINE)
_TABLE_HEADER = re.compile(r"NODE_ID\s+NODE_IP")
_SIZE = re.compile(r"([0-9]{1,6}(?:\.[0-9]+)?) ?([KMGT])iB")
_ACCELERATOR = "accelerator_type:"


@dataclass(frozen=True)
class RayNode(ToolResult):
    tool = "Ray"

    id: str
    address: str
    labels: dict[str, str]
    alive: bool
    gpus: int
    cpus: int
    accelerator: str
    memory_gib: float | None  # what Ray hands out, its object store included

    @property
    def cards(self) -> list[GpuInfo]:
        return [GpuInfo(self.accelerator)] * self.gpus

    @property
    def summary(self) -> str:
        kind = f" of accelerator_type {self.accelerator}" if self.accelerator else ""
        where = self.host or self.address or "one node"
        return f"{counted(self.gpus, 'GPU')}{kind} and {counted(self.cpus, 'CPU')} on {where}"

    @property
    def figures(self) -> dict[str, float | None]:
        return {"gpus": self.gpus, "cpus": self.cpus, "memory_gib": self.memory_gib}


def parse(output: ToolOutput) -> Iterator[RayNode]:
    text = output.text
    if _TABLE_HEADER.search(text):
        raise InputError(f"Ray's table of nodes spreads its cells over lines; give the output of {COMMAND}")
    for entry in list(tables(text, NODE_KEYS)) or _yaml_entries(text):
        if not isinstance(entry, dict) or {"Resources", "resources_total"}.isdisjoint(entry):
            raise InputError(f"a Ray node comes without its resources; give the whole output of {COMMAND}")
        yield read_node(output.path, entry)


def read_node(path: str, entry: dict[Any, Any]) -> RayNode:
    resources = table_at(entry, "Resources") or table_at(entry, "resources_total")
    labels = table_at(entry, "Labels") or table_at(entry, "labels")
    if (gpus := amount_at({"GPU": 0} | resources, "GPU")) is None or gpus > MAX_GPUS:
        raise InputError(f"a Ray node's GPU is not a number from 0 to {MAX_GPUS:,}; save the output again")
    memory_gib = sum(_bytes(resources, key) for key in ("memory", "object_store_memory")) / GIB
    return RayNode(
        path,
        host=text_at(entry, "NodeManagerHostname"),
        id=text_at(entry, "NodeID") or text_at(entry, "node_id"),
        address=text_at(entry, "NodeManagerAddress") or text_at(entry, "node_ip"),
        labels={key: text_at(labels, key) for key in labels},
        alive=entry.get("Alive", entry.get("alive")) is not False and entry.get("state") != "DEAD",
        gpus=int(gpus),
        cpus=int(amount_at(resources, "CPU") or 0),
        accelerator=next(iter(accelerators(resources)), text_at(labels, "ray.io/accelerator-type")),
        memory_gib=round(memory_gib, 2) if memory_gib >= 1 else None,
    )


def accelerators(resources: dict[Any, Any]) -> list[str]:
    keys = (key for key in resources if isinstance(key, str) and key.isprintable())
    return [key.removeprefix(_ACCELERATOR) for key in keys if key.startswith(_ACCELERATOR)]


def _bytes(resources: dict[Any, Any], key: str) -> float:
    if size := _SIZE.fullmatch(text_at(resources, key)):
        return float(size[1]) * (1 << 10 * " KMGT".index(size[2]))
    return amount_at(resources, key) or 0


def _yaml_entries(text: str) -> list[object]:
    if not re.search(r"^[- ] +(?:resources_total|Resources):", text, re.MULTILINE):
        return []
    try:
        return list(read_yaml("\n".join(_YAML_LIST.findall(text))) or ())
    except yaml.YAMLError:
        raise InputError(f"Ray's list of nodes is not valid YAML; give the output of {COMMAND}") from None
