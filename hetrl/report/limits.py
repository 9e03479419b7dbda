"""What holds a plan back, and what it leaves unused: its limits, its links and its idle nodes."""

from collections.abc import Iterator

from hetrl.report.names import node_ranges
from hetrl.report.text import figure
from hetrl.spec.plan import Estimate, Limit

LIMITS: dict[Limit, str] = {
    "compute": "arithmetic",
    "memory_bandwidth": "memory bandwidth",
    "network": "network",
    "longest_response": "longest response",
    "tools": "tools",
}

_NOTABLE = 0.02  # of the step
_MOST_NAMES = 3


def limits_line(estimate: Estimate) -> str:
    return " · ".join(
        f"{LIMITS[own]} {share:.0%}" for own, share in estimate.limits.items() if share >= _NOTABLE
    )


def link_lines(estimate: Estimate) -> Iterator[str]:
    """Of those that carry anything, the busiest first."""
    for link in sorted((own for own in estimate.links if own.gb_per_step), key=lambda own: -own.busy_share):
        price = f", costs {figure(link.price_per_step)}" if link.price_per_step else ""
        use = f"{figure(link.gb_per_step)} GB a step, {link.busy_share:.0%} busy"
        yield f"{' and '.join(link.between)}: {use}{price}"


def idle_lines(estimate: Estimate) -> Iterator[str]:
    for own in estimate.idle:
        names = node_ranges(list(own.nodes))
        yield f"{', '.join(names[:_MOST_NAMES])}{' and more' * (len(names) > _MOST_NAMES)}: {own.reason}"
