"""Dropping what another choice is as good as in every respect."""

from collections.abc import Callable, Sequence
from typing import TypeVar

import numpy as np

from hetrl.cost.topology import Floats

_Item = TypeVar("_Item")


def unbeaten(items: Sequence[_Item], costs: Callable[[_Item], Floats]) -> list[_Item]:
    """Lower costs are better. Of equals, the first is kept."""
    if len(items) < 2:
        return list(items)
    table = np.array(list(map(costs, items)))
    # In this order nothing is beaten by a later row.
    left, kept = np.lexsort(table.T[::-1]), []
    while left.size:
        kept.append(items[left[0]])
        left = left[(table[left] < table[left[0]]).any(axis=1)]
    return kept
