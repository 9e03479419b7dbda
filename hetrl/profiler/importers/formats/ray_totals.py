"""Ray's sums over a cluster: `ray status` and `ray.cluster_resources()`."""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from hetrl.profiler.importers.formats.literals import amount_at, tables
from hetrl.profiler.importers.formats.ray_nodes import NODE_KEYS, RayNode, accelerators, read_node
from hetrl.profiler.importers.tool_output import ToolOutput, ToolResult, some
from hetrl.spec.wording import counted

_AMOUNT = r"[0-9]{1,9}(?:\.[0-9]+)?"
_USAGE = re.compile(
    rf"""^\ *(?P<used>{_AMOUNT})/(?P<total>{_AMOUNT})\ (?P<name>\S+)
    (?:\ \((?P<inside>{_AMOUNT})\ used\ of\ (?P<reserved>{_AMOUNT})\ reserved)?""",
    re.MULTILINE | re.VERBOSE,
)
_MEMORY = re.compile(rf"/({_AMOUNT}[KMGT]iB) (\w*memory)$", re.MULTILINE)
_LIVING = re.compile(r"^(?:Active|Healthy|Idle):((?:\n .*)*)", re.MULTILINE)
_PACKED = re.compile(rf"'GPU': ({_AMOUNT})[^{{}}\n]*\}} \* ([0-9]{{1,6}}) \(STRICT_PACK\)")


@dataclass(frozen=True)
class RayTotals(ToolResult):
    tool = "Ray's summary"

    nodes: int
    resources: dict[Any, Any]
    free_gpus: float | None = None
    pending_gpus: float | None = None  # that one placement group wants on one node

    @property
    def gpus(self) -> int:
        return int(amount_at(self.resources, "GPU") or 0)

    @property
    def only_node(self) -> RayNode | None:
        """The node itself, if the totals cover only one."""
        entry = {"Resources": self.resources, "node_ip": next(iter(_addresses(self.resources)), "")}
        return read_node(self.path, entry) if self.nodes == 1 and self.gpus else None

    @property
    def summary(self) -> str:
        nodes = counted(self.nodes, "node") if self.nodes else "its nodes"
        kinds = some(accelerators(self.resources))
        cpus = counted(int(amount_at(self.resources, "CPU") or 0), "CPU")
        parts = [f"only totals: {counted(self.gpus, 'GPU')} and {cpus} on {nodes}"]
        parts += [f"accelerator_type {kinds}" if kinds else "no GPU model"]
        if self.free_gpus is not None:
            parts += [f"{self.free_gpus:g} of the GPUs free"]
        if self.pending_gpus:
            verdict = ", which cannot be scheduled" * (self.pending_gpus > self.gpus)
            parts += [f"a pending demand for {self.pending_gpus:g} of them on one node{verdict}"]
        return ", ".join(parts)

    @property
    def figures(self) -> dict[str, float | None]:
        return {
            "nodes": self.nodes or None,
            "gpus": self.gpus,
            "cpus": amount_at(self.resources, "CPU"),
            "free_gpus": self.free_gpus,
            "pending_gpus_on_one_node": self.pending_gpus,
        }


def parse(output: ToolOutput) -> Iterator[RayTotals]:
    text = output.text
    status = text.rpartition("Autoscaler status")[2].partition("\nNode: ")[0]  # -v goes on node by node
    if "Usage:" in status and _USAGE.search(status):
        yield _from_status(output.path, status)
    elif not any(tables(text, NODE_KEYS)):
        for resources in tables(text, "object_store_memory|node:[^'\"]+"):
            yield RayTotals(output.path, "", len(_addresses(resources)), resources)


def _from_status(path: str, text: str) -> RayTotals:
    usage = {line["name"]: line for line in _USAGE.finditer(text)}
    totals = {name: float(line["total"]) for name, line in usage.items()}
    counts = re.findall(r"^ +([0-9]{1,6}) \S", "".join(_LIVING.findall(text)), re.MULTILINE)
    return RayTotals(
        path,
        host="",
        nodes=sum(map(int, counts)),
        resources=totals | {name: size for size, name in _MEMORY.findall(text)},
        free_gpus=_free(usage["GPU"]) if "GPU" in usage else None,
        pending_gpus=max((float(gpus) * int(times) for gpus, times in _PACKED.findall(text)), default=None),
    )


def _free(usage: re.Match[str]) -> float:
    """The free GPUs. Those reserved by a placement group are not free, even if unused."""
    total, used, reserved, inside = (
        float(usage[key] or 0) for key in ("total", "used", "reserved", "inside")
    )
    return max(0, round(total - reserved - (used - inside), 4))


def _addresses(resources: dict[Any, Any]) -> list[str]:
    keys = (key for key in resources if isinstance(key, str) and key.startswith("node:"))
    return [key.removeprefix("node:") for key in keys if "__internal_head__" not in key]
