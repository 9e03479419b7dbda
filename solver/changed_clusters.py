"""Change one thing in a cluster. More must not make a slower plan, and `--from` must be quick and good."""

import copy
import math
import sys
import tempfile
from pathlib import Path
from random import Random
from statistics import fmean, median
from typing import Any, NamedTuple

from runs import Run, hetrl
from search_cases import IRREGULAR, PAPER_GRID, Case, case_parser, cases

TOLERANCES = {PAPER_GRID: 0.03, IRREGULAR: 0.05}
REPLANNED_EXCESS, REPLANNING_TIME = 0.02, 1 / 3


class Changes(NamedTuple):
    """The first three are the share by which a step is longer."""

    added_node: float
    faster_link: float
    replanned: float  # than a fresh search's, after a node is lost
    replanning_time: float  # as a share of that search's


def without_a_node(cluster: dict[str, Any], rng: Random) -> dict[str, Any]:
    smaller = copy.deepcopy(cluster)
    node = rng.choice(smaller["nodes"])
    if node.get("count", 1) > 1:
        node["count"] -= 1
        return smaller
    smaller["nodes"].remove(node)
    regions = {other.get("region") for other in smaller["nodes"]}
    smaller["links"] = [link for link in smaller.get("links", []) if regions >= set(link["between"])]
    return smaller


def with_a_faster_link(cluster: dict[str, Any], rng: Random) -> dict[str, Any]:
    """Twice as fast: one between regions, or with none a node's own."""
    faster = copy.deepcopy(cluster)
    key, among = ("gbps", faster["links"]) if faster.get("links") else ("nic_gbps", faster["nodes"])
    rng.choice(among)[key] *= 2
    return faster


def run_case(case: Case, folder: Path) -> Changes:
    def plan(cluster: dict[str, Any], *options: object) -> Run:
        return hetrl("plan", *case._replace(cluster=cluster).arguments(folder), *options)

    def excess(run: Run, other: Run) -> float:
        return (run.step_seconds or math.inf) / (other.step_seconds or sys.float_info.max) - 1

    rng, earlier = Random(case.name), folder / "plan.json"
    whole, smaller = plan(case.cluster, "-o", earlier), without_a_node(case.cluster, rng)
    fresh, replanned = plan(smaller), plan(smaller, "--from", earlier)
    changes = Changes(
        excess(whole, fresh),
        excess(plan(with_a_faster_link(case.cluster, rng)), whole),
        excess(replanned, fresh),
        replanned.search_seconds / (fresh.search_seconds or math.inf),
    )
    print(f"{case.name:60}", *(f"{figure:15.1%}" for figure in changes), flush=True)
    return changes


def main() -> int:
    chosen = [case for case in cases(case_parser(__doc__, every=5).parse_args()) if case.group in TOLERANCES]
    print(f"{'case':60}", *(f"{name:>15}" for name in Changes._fields))
    with tempfile.TemporaryDirectory() as scratch:
        found = [run_case(case, Path(scratch)) for case in chosen]
    for name, figures in zip(Changes._fields, zip(*found, strict=True), strict=True):
        print(f"{name}: mean {fmean(figures):.1%}, median {median(figures):.1%}, worst {max(figures):.1%}")
    faults = []
    for case, changes in zip(chosen, found, strict=True):
        limits = TOLERANCES[case.group], TOLERANCES[case.group], REPLANNED_EXCESS, REPLANNING_TIME
        pairs = zip(Changes._fields, changes, limits, strict=True)
        faults += [
            f"{case.name}: {name} is over {limit:.0%}" for name, figure, limit in pairs if figure > limit
        ]
    print("\n".join(faults) or "every check passed")
    return 1 if faults else 0


if __name__ == "__main__":
    sys.exit(main())
