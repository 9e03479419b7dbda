"""What a GPU can contribute to replicas that are too large to list, by branch and bound.

A box is a range of each of a few figures of a replica, such as its period, and so limits the layers of
each type of stage. Given a price for each kind of GPU, the stages that hold all the layers, keep to the
box's round trip and are many enough have a least cost. That bounds what any replica does for its price.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from hetrl.cost.topology import Floats, Ints
from hetrl.solver.budget import Budget

_ROUNDS = 60
_SPLIT_A_ROUND = 600
# Multipliers of the round trip and of the number of GPUs, in shares of all the layers. Any give a bound.
_ON_TRIP, _ON_GPUS = np.array(
    [*((share, 0) for share in (0, 0.03, 0.08, 0.2, 0.45, 0.9)), (0, 0.3), (0, 3), (0.1, 0.3)]
).T[..., None]


class Boxes(NamedTuple):
    """Those up to `head` have an entry for each box, kind and width, and the others one for each box."""

    most: Floats  # layers in a stage
    most_in_last: Floats
    layer_seconds: Floats  # that a layer keeps its stage busy for each sequence
    head_seconds: Floats
    layer: Floats  # its part of the round trip
    head: Floats
    trip: Floats
    least: Floats  # seconds a sequence, once the replica has had `fixed` seconds
    longest: Floats
    fixed: Floats
    ready: Floats  # the least time that it takes


class Cover:
    """`limits` takes boxes as rows of first and last indexes, and the kinds to consider."""

    def __init__(
        self, limits: Callable[[Ints, Ints, slice], Boxes], widths: Sequence[int], layers: int, gpus: int
    ) -> None:
        self._limits, self._widths, self._layers, self._gpus = limits, np.array(widths), layers, gpus

    def rates(self, boxes: tuple[Ints, Ints], usual: Floats, deadlines: Floats, budget: Budget) -> Floats:
        """For each kind and deadline. Any prices hold, and what a kind does alone makes a good one."""
        alone = [
            self._best(boxes, slice(kind, kind + 1), np.ones(1), deadlines[-1:], budget)[0]
            for kind in range(len(usual))
        ]
        prices = np.maximum(alone, 0.3 * usual)
        return np.outer(prices, self._best(boxes, slice(None), prices, deadlines, budget))

    def _best(
        self, boxes: tuple[Ints, Ints], kinds: slice, prices: Floats, deadlines: Floats, budget: Budget
    ) -> Floats:
        """The most rate for its price, by deadline. The boxes that set it are halved, again and again."""
        sampled = np.unique(deadlines[np.linspace(0, len(deadlines) - 1, 3).astype(int)])
        (low, high), costed = boxes, self._costed(self._limits(*boxes, kinds), prices)
        reached = _reached(costed, sampled)
        for _ in range(_ROUNDS):
            budget.check_deadline()
            whole = (low == high).all(axis=1)
            # A box that cannot be halved sets a floor, under which the others do not matter.
            above = reached * (reached > reached[whole].max(axis=0, initial=0))
            urgency = (above / np.maximum(reached.max(axis=0), 1e-300)).max(axis=1)
            count = min(_SPLIT_A_ROUND, int(np.count_nonzero(urgency)))
            if not count:
                break
            split, kept = np.split(np.argpartition(-urgency, count - 1), [count])
            halves = _halves(low[split], high[split])
            found = self._costed(self._limits(*halves, kinds), prices)
            low, high = np.vstack([low[kept], halves[0]]), np.vstack([high[kept], halves[1]])
            costed = np.vstack([costed[kept], found])
            reached = np.vstack([reached[kept], _reached(found, sampled)])
        best: Floats = _reached(costed, deadlines).max(axis=0)
        return best

    def _costed(self, box: Boxes, prices: Floats) -> Floats:
        """A row for each box: its rate for its price, its `fixed` and its `ready`.

        Add the conditions on a replica's stages, each times its multiplier: their layers are at least all,
        their trips at most the box's, their GPUs enough. Then the sum of `layers * worth + on_gpus` over
        them is at least `wanted`. No stage gives more of that than `bought` for each unit that it is `paid`,
        and the last gives `wasted` less. So a replica costs at least `wanted / bought`.
        """
        on_trip = (_ON_TRIP * self._layers / box.trip)[..., None, None]
        on_gpus = (_ON_GPUS * self._layers / self._gpus)[..., None, None] * self._widths
        worth, paid = np.maximum(0, 1 - on_trip * box.layer), np.outer(prices, self._widths)
        # Layers are scaled from a replica's own pace to the box's quickest, by up to `spread`.
        in_time = box.least[:, None, None] / box.layer_seconds
        spread = np.minimum(box.longest / box.least, 1e6)[:, None, None]
        bought = ((np.minimum(box.most, in_time) * worth + on_gpus) / paid).max(axis=(2, 3))
        # The last stage holds fewer layers than that, for its price.
        due = bought[..., None, None] * paid - on_gpus
        spare = due - in_time * worth
        short = np.minimum(spare, spread * spare) + box.head_seconds / box.layer_seconds * worth
        short = np.maximum(short, due - box.most_in_last * worth) + on_trip * box.head
        wasted = np.where(box.most_in_last >= 1, np.maximum(0, short), np.inf).min(axis=(2, 3))
        wanted = self._layers * (1 - _ON_TRIP + _ON_GPUS) + wasted
        return np.column_stack([(bought / wanted).min(axis=0) / box.least, box.fixed, box.ready])


def _reached(costed: Floats, deadlines: Floats) -> Floats:
    rate, fixed, ready = costed.T[..., None]
    reached: Floats = rate * np.maximum(0, 1 - fixed / deadlines) * (ready <= deadlines)
    return reached


def _halves(low: Ints, high: Ints) -> tuple[Ints, Ints]:
    """Each box, cut across its longest side."""
    rows, side = np.arange(len(low)), (high - low).argmax(axis=1)
    below, above = high.copy(), low.copy()
    below[rows, side] = (low[rows, side] + high[rows, side]) // 2
    above[rows, side] = below[rows, side] + 1
    return np.concatenate([low, above]), np.concatenate([below, high])
