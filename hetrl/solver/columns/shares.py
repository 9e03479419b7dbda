"""Load balancing of the batch over replicas: fill them all to a common deadline."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from hetrl.cost.layout import BatchShare
from hetrl.cost.replica_group import ReplicaGroup

_ROUNDS = 6


class _Line(NamedTuple):
    """A replica's seconds near some share."""

    fixed: float
    slope: float

    def at(self, chunks: float) -> float:
        return self.fixed + self.slope * chunks


def balanced_shares(groups: Sequence[ReplicaGroup], sequences: int, may_drop: bool) -> list[BatchShare]:
    """With `may_drop`, a group that would only hold the others up gets nothing and is left out."""
    if len(groups) == 1:
        return [BatchShare(groups[0], sequences)]
    counts = [group.count for group in groups]
    # An update waits for whole sequences, so shares are best in multiples of the updates.
    chunk = groups[0].cost.updates
    if sum(counts) * chunk > sequences:
        chunk = 1
    total, least = math.ceil(sequences / chunk), 0 if may_drop else 1

    chunks = [total / sum(counts)] * len(groups)
    lines: list[_Line] = []
    for _ in range(_ROUNDS):
        previous, lines = (
            lines,
            [_line_near(group, n, chunk) for group, n in zip(groups, chunks, strict=True)],
        )
        if lines == previous:
            break
        chunks = _fill(lines, counts, total, least)

    # A replica's last chunk is given out afresh even if whole, since an idle group may finish it sooner.
    given = _round(lines, counts, [max(least, math.ceil(n - 1e-9) - 1) for n in chunks], total)
    given = [n * chunk for n in given]
    given[given.index(max(given))] -= total * chunk - sequences
    return [BatchShare(group, n) for group, n in zip(groups, given, strict=True) if n]


def _line_near(group: ReplicaGroup, chunks: float, chunk: int) -> _Line:
    """Through shares that recur, so that their times are costed only once."""
    whole, full = max(1, int(chunks)), math.ceil(group.config.micro_batch * group.cost.updates / chunk)
    if whole >= full:  # past one full micro-batch, time grows in a straight line
        low, step = full, 32 * full
    else:  # the nearest two of 1, 2, 3, 4, 6, 8, 12, ...
        step = 1 << max(0, whole.bit_length() - 2)
        low = whole - whole % step
    start, end = group.seconds(low * chunk), group.seconds((low + step) * chunk)
    slope = max((end - start) / step, 1e-6 * end / (low + step))
    return _Line(start - slope * low, slope)


def _fill(lines: Sequence[_Line], counts: Sequence[int], total: int, least: int) -> list[float]:
    """Each replica's chunks at the deadline that finishes `total`. Those too slow for one get `least`."""
    active = sorted(range(len(lines)), key=lambda i: lines[i].at(1))
    left = float(total)
    while True:
        rate = sum(counts[i] / lines[i].slope for i in active)
        deadline = (left + sum(counts[i] * lines[i].fixed / lines[i].slope for i in active)) / rate
        if len(active) == 1 or lines[active[-1]].at(1) <= deadline:
            break
        left -= least * counts[active.pop()]
    chunks = [float(least)] * len(lines)
    for i in active:
        chunks[i] = max(1.0, (deadline - lines[i].fixed) / lines[i].slope)
    return chunks


def _round(lines: Sequence[_Line], counts: Sequence[int], each: list[int], total: int) -> list[int]:
    """Each group's chunks, after what rounding down left over has gone where it finishes soonest."""
    given = [n * count for n, count in zip(each, counts, strict=True)]
    left = total - sum(given)
    while left > 0:
        # An idle group joins only if every replica of it gets something.
        open_groups = [i for i, count in enumerate(counts) if each[i] or count <= left]
        i = min(open_groups, key=lambda i: lines[i].at(each[i] + 1))
        extra = min(left, counts[i])
        each[i], given[i], left = each[i] + 1, given[i] + extra, left - extra
    while left < 0:  # only by floating-point error
        given[max(range(len(given)), key=lambda i: given[i] - counts[i])] -= 1
        left += 1
    return given
