"""A trial's figures beside their targets."""

from collections.abc import Iterator
from statistics import median
from typing import NamedTuple

from scipy.stats import spearmanr

from rig.trial import CALIBRATED_ON, Trial

LINK_ERROR, GAIN, PLANS, CORRELATION, CALIBRATED_ERROR = 0.15, 1.5, 8, 0.85, 0.15


class Check(NamedTuple):
    met: bool
    figure: str


def profile_checks(trial: Trial) -> Iterator[Check]:
    shape, spec = trial.shape, trial.spec
    nodes = {node["name"]: node for node in spec["nodes"] if node["gpus"]}
    found: dict[str, list[str]] = {}
    for name, node in nodes.items():
        found.setdefault(node.get("region", ""), []).append(name)
    yield Check(
        sorted(found.values()) == sorted(shape.regions.values()), f"regions found: {[*found.values()]}"
    )

    cables = [
        (name, nodes[name]["nic_gbps"], shape.nic_mbps) for own in found.values() if own[1:] for name in own
    ]
    cables += [("the link", link["gbps"], shape.link_mbps) for link in spec.get("links", ())]
    for name, gbps, mbps in cables:
        yield Check(abs(1e3 * gbps / mbps - 1) <= LINK_ERROR, f"{name}: {1e3 * gbps:.1f} of {mbps} Mbit/s")
    per_node = [link["per_node"] for link in spec.get("links", ())]
    yield Check(
        per_node == [False], f"the link is {'shared' if per_node == [False] else 'not found to be shared'}"
    )

    by_quota = sorted(nodes, key=lambda name: -shape.nodes[name].cores)
    rates = [1e3 * spec["gpu_types"][nodes[name]["gpu"]]["tflops"] for name in by_quota]
    listed = (
        f"{name} {rate:.1f} on {shape.nodes[name].cores:.0%}"
        for name, rate in zip(by_quota, rates, strict=True)
    )
    yield Check(rates == sorted(set(rates), reverse=True), f"GFLOP/s: {', '.join(listed)} of a core")


def plan_checks(trial: Trial) -> Iterator[Check]:
    timings = trial.timings
    gain = timings["uniform"].measured / timings["hybrid"].measured
    yield Check(gain >= GAIN, f"hybrid's measured step is {gain:.2f} times as fast as uniform's")

    predicted, measured = zip(
        *((timing.predicted, timing.measured) for timing in timings.values()), strict=True
    )
    correlation = float(spearmanr(predicted, measured).statistic)
    yield Check(
        len(timings) >= PLANS and correlation >= CORRELATION,
        f"Spearman correlation before calibration: {correlation:.2f} over {len(timings)} plans",
    )
    others = [timing for name, timing in timings.items() if name not in CALIBRATED_ON]
    before = median(abs(timing.predicted / timing.measured - 1) for timing in others)
    after = [abs(timing.calibrated / timing.measured - 1) for timing in others]
    yield Check(
        median(after) <= CALIBRATED_ERROR,
        f"median error on the other {len(others)}: {before:.1%}, and {median(after):.1%} once calibrated "
        f"(worst {max(after):.1%})",
    )
