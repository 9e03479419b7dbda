"""`nvidia-smi topo -m`."""

import re
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass

from hetrl.errors import InputError
from hetrl.profiler.importers.tool_output import ToolOutput, ToolResult
from hetrl.spec.wording import counted

_PCIE_PATHS = ("PIX", "PXB", "PHB", "NODE", "SOC", "SYS")  # from the fastest
_PATH = re.compile(rf"X|NV[0-9]{{1,3}}|{'|'.join(_PCIE_PATHS)}")
_ROW = re.compile(rf"\bGPU([0-9]{{1,4}})\s+((?:{_PATH.pattern})(?!\S).*)")
_HEADER = re.compile(r"\bGPU0\s+(?:GPU1|NIC0|mlx\w+|CPU Affinity)\b")
_CPUS = re.compile(r"\d[\d,-]*")


@dataclass(frozen=True)
class GpuTopology(ToolResult):
    tool = "nvidia-smi topo"

    paths: tuple[tuple[str, ...], ...]  # from each GPU to each
    cpus: tuple[str, ...]  # those nearest to each GPU
    nics: int

    @property
    def nvlinks(self) -> list[list[int]]:
        """The number of NVLinks between each pair of GPUs."""
        return [[int(path[2:]) if path.startswith("NV") else 0 for path in row] for row in self.paths]

    @property
    def nvlink_groups(self) -> list[list[int]]:
        """The sets of GPUs that reach each other over NVLink, directly or not."""
        groups: list[set[int]] = []
        for gpu, row in enumerate(self.nvlinks):
            near = {gpu, *(other for other, links in enumerate(row) if links)}
            apart = [group for group in groups if not group & near]
            groups = [*apart, near.union(*(group for group in groups if group & near))]
        return sorted(sorted(group) for group in groups if len(group) > 1)

    @property
    def numa_groups(self) -> list[list[int]]:
        groups = defaultdict(list)
        for gpu, cpus in enumerate(self.cpus):
            groups[cpus].append(gpu)
        return list(groups.values())

    @property
    def summary(self) -> str:
        seen = {path for row in self.paths for path in row}
        bonds = "/".join(sorted(path for path in seen if path.startswith("NV")))
        parts = [counted(len(self.paths), "GPU")]
        parts += [f"NVLink ({bonds}) within {self.nvlink_groups}" if bonds else "no NVLink"]
        parts += [f"{path} as the slowest path" for path in _PCIE_PATHS if path in seen][-1:]
        parts += [f"NUMA groups {self.numa_groups}"] * (len(self.numa_groups) > 1)
        return ", ".join(parts + [counted(self.nics, "NIC")] * (self.nics > 0))

    @property
    def figures(self) -> dict[str, float | None]:
        return {
            "gpus": len(self.paths),
            "nics": self.nics,
            "nvlink_groups": len(self.nvlink_groups),
            "numa_groups": len(self.numa_groups),
        }


def parse(output: ToolOutput) -> Iterator[GpuTopology]:
    for gpus, rows in _tables(output.lines):
        paths = [[cell for cell in cells if _PATH.fullmatch(cell)] for cells in rows]
        if len(rows) != gpus or any(
            len(row) < gpus or row[gpu] != "X" or len(row) != len(paths[0]) for gpu, row in enumerate(paths)
        ):
            remedy = "give the whole output of `nvidia-smi topo -m`"
            raise InputError(f"the topology of {counted(gpus, 'GPU')} lacks rows or cells; {remedy}")
        yield GpuTopology(
            output.path,
            output.host,
            paths=tuple(tuple(row[:gpus]) for row in paths),
            cpus=tuple(next(filter(_CPUS.fullmatch, cells), "") for cells in rows),
            nics=len(paths[0]) - gpus,
        )


def _tables(lines: list[str]) -> Iterator[tuple[int, list[list[str]]]]:
    """The number of GPUs in each table, by its header if it has one, and the cells of their rows."""
    gpus = 0
    rows: list[list[str]] = []
    for line in lines:
        row, header = _ROW.search(line), _HEADER.search(line)
        if rows and (header or (row and row[1] == "0")):
            yield gpus or len(rows), rows
            gpus, rows = 0, []
        if row:
            rows.append(row[2].split())
        elif header:
            gpus = len(re.findall(r"\bGPU\d", line))
    if gpus or rows:
        yield gpus or len(rows), rows
