"""Who runs where: one row a task, at any size of cluster."""

import re
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass

from rich.cells import cell_len
from rich.console import Console, ConsoleOptions, RenderResult
from rich.table import Column, Table

from hetrl.report.devices import Device
from hetrl.report.text import LABEL_WIDTH, TIMES, clipped, grid, headings, line
from hetrl.spec.plan import TaskPlan
from hetrl.spec.workload import Task

_VARIANT = re.compile(r"(?<=\w)-(SXM|PCIe|NVL|\d+GB).*")
_LONGEST_NAME = 16


def placement(tasks: Mapping[Task, TaskPlan], devices: Mapping[str, Device]) -> Table:
    labels = _short_names({device.gpu.name for device in devices.values()})
    several_regions = len({device.machine.region for device in devices.values()}) > 1
    table = grid(Column(width=LABEL_WIDTH), Column(justify="right"), Column(), Column(ratio=1))
    table.add_row(*headings("Placement", "GPUs", f"DP{TIMES}PP{TIMES}TP", "Where"))
    for task, plan in tasks.items():
        used = [devices[name] for replica in plan.replicas for stage in replica.stages for name in stage.gpus]
        counts = Counter((d.machine.region if several_regions else "", labels[d.gpu.name]) for d in used)
        table.add_row(line(task), line(f"{len(used):,}"), line(degrees(plan)), _Where(counts))
    return table


def _short_names(names: set[str]) -> dict[str, str]:
    """A100 for A100-SXM-40GB, unless the cluster has another."""
    short = {name: _VARIANT.sub("", name) for name in names}
    uses = Counter(short.values())
    return {name: label if uses[label] == 1 else name for name, label in short.items()}


def degrees(plan: TaskPlan) -> str:
    sequence = plan.sequence_parallel or 1
    depths = _span(len(replica.stages) for replica in plan.replicas)
    widths = _span(len(stage.gpus) // sequence for replica in plan.replicas for stage in replica.stages)
    more = (
        f" {name}{size}" for name, size in (("SP", sequence), ("EP", plan.expert_parallel or 1)) if size > 1
    )
    return TIMES.join([str(len(plan.replicas)), depths, widths]) + "".join(more)


def _span(values: Iterable[int]) -> str:
    low, *higher = sorted(set(values))
    return f"({low}-{higher[-1]})" if higher else str(low)


@dataclass(frozen=True)
class _Where:
    """A task's GPUs, in as much detail as one row holds."""

    counts: Counter[tuple[str, str]]  # by region and type

    def __rich_console__(self, console: Console, options: ConsoleOptions) -> RenderResult:
        wordings = list(self._wordings())
        yield line(next((text for text in wordings if cell_len(text) <= options.max_width), wordings[-1]))

    def _wordings(self) -> Iterator[str]:
        """The most detailed first."""
        regions: dict[str, Counter[str]] = {}
        types = Counter[str]()
        for (region, label), count in self.counts.most_common():
            regions.setdefault(region, Counter())[label] = count
            types[label] += count
        yield "; ".join(_listed(own) + (f" in {name}" if name else "") for name, own in regions.items())
        first = clipped(next(iter(regions)), _LONGEST_NAME)
        place = f" in {len(regions)} regions" if len(regions) > 1 else f" in {first}" if first else ""
        for shown in range(len(types), 0, -1):
            yield _listed(types, shown) + place


def _listed(types: Counter[str], shown: int | None = None) -> str:
    named = [f"{count:,} {clipped(label, _LONGEST_NAME)}" for label, count in types.most_common(shown)]
    return ", ".join(named) + (f", +{len(types) - len(named)} more" if len(named) < len(types) else "")
