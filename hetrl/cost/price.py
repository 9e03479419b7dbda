"""What a step costs: each node that it uses, whole and for the whole step, and its traffic by the GB."""

import math
from collections.abc import Iterable
from functools import reduce
from operator import or_

from hetrl.cost.evaluator import EvaluatedPlan
from hetrl.cost.traffic import region_link_seconds
from hetrl.spec.cluster import Machine


def price_per_second(machines: Iterable[Machine]) -> float | None:
    """None if a price is missing."""
    prices = [machine.price_per_hour for machine in machines]
    return None if None in prices else math.fsum(price or 0.0 for price in prices) / 3600


def used_nodes(step: EvaluatedPlan) -> list[Machine]:
    used = reduce(or_, (layout.node_mask for layout in step.layouts.values()))
    return [
        machine for node, machine in enumerate(step.layouts["rollout"].topology.machines) if used >> node & 1
    ]


def price_per_step(step: EvaluatedPlan) -> float | None:
    rate = price_per_second(used_nodes(step))
    prices = step.layouts["rollout"].topology.link_prices
    traffic = float(region_link_seconds(step) @ prices) if prices.any() else 0.0
    return None if rate is None else rate * step.seconds + traffic
