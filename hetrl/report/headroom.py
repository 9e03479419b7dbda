"""Memory headroom: the fullest GPU of each type, and the fullest host."""

from collections.abc import Iterable, Mapping
from typing import NamedTuple

from rich.table import Column, Table
from rich.text import Text

from hetrl.cost.constants import SAFE_MEMORY_SHARE
from hetrl.report.bar import Bar
from hetrl.report.devices import Device
from hetrl.report.text import LABEL_WIDTH, figure, grid, headings, line
from hetrl.spec.plan import Estimate

_MOST_TYPES = 4


class Peak(NamedTuple):
    share: float
    used_gib: float
    total_gib: float


def headroom(estimate: Estimate, devices: Mapping[str, Device]) -> Table:
    types = _fullest_of_each_type(estimate, devices)
    hidden = len(types) - _MOST_TYPES
    subtitle = f"The fullest of each type; +{hidden} more" if hidden > 0 else "The fullest of each type"
    host = _fullest_host(estimate, devices)
    return memory_table(subtitle, [*types[:_MOST_TYPES], *([("host", host)] if host else [])])


def memory_table(subtitle: str, peaks: Iterable[tuple[str, Peak]]) -> Table:
    table = grid(Column(width=LABEL_WIDTH), Column(ratio=1), Column(justify="right"), Column(justify="right"))
    table.add_row(*headings("Memory", subtitle, "Peak GiB", "Free"))
    for name, peak in peaks:
        table.add_row(line(name), *_cells(peak))
    return table


def _fullest_of_each_type(estimate: Estimate, devices: Mapping[str, Device]) -> list[tuple[str, Peak]]:
    """The fullest type first."""
    peaks: dict[str, Peak] = {}
    for name, used in estimate.peak_memory_gib.items():
        gpu = devices[name].gpu
        peak = Peak(used / gpu.memory_gib, used, gpu.memory_gib)
        peaks[gpu.name] = max(peak, peaks.get(gpu.name, peak))
    return sorted(peaks.items(), key=lambda entry: entry[1], reverse=True)


def _fullest_host(estimate: Estimate, devices: Mapping[str, Device]) -> Peak | None:
    """Among those that hold something, and whose memory the cluster states."""
    totals = {device.machine.name: device.machine.host_memory_gib for device in devices.values()}
    loads = ((used, totals.get(name)) for name, used in estimate.host_memory_gib.items())
    return max((Peak(used / total, used, total) for used, total in loads if used and total), default=None)


def _cells(peak: Peak) -> tuple[Bar, Text, Text]:
    style = "red" if peak.share > 1 else "yellow" if peak.share > SAFE_MEMORY_SHARE else "green"
    free = "none" if peak.share > 1 else f"{1 - peak.share:.0%}"
    amounts = f"{figure(peak.used_gib)} of {figure(peak.total_gib)}"
    return Bar(0, peak.share, style), line(amounts), line(free, style)
