"""Partitions a batch into mini-batches, replicas' shares and micro-batches, identically on every rank."""

import heapq
import math
from collections.abc import Sequence
from itertools import groupby, pairwise

import numpy as np

from hetrl.spec.plan import Replica

# Replicas whose planned tokens are within about this factor count as equally fast.
_SAME_SPEED_RATIO = 1.1


def mini_batches(sequences: int, count: int) -> list[range]:
    """Split a step's sequences into `count` mini-batches. They do not depend on the plan."""
    return [range(*ends) for ends in pairwise(sequences * done // count for done in range(count + 1))]


def partition_batch(
    replicas: Sequence[Replica], lengths: Sequence[int], chosen: range, mean: float
) -> list[list[int]]:
    """Partition the `chosen` sequences among replicas, longest first. `mean` is the planned mean length.

    Over a whole step each replica gets exactly its planned number of sequences. From the slowest up, replicas
    take the run of similar lengths whose total is nearest to their planned tokens, which leaves the longest
    to the fastest.
    """
    counts = _counts(replicas, chosen)
    planned = [replica.tokens or replica.sequences * mean for replica in replicas]
    wanted = [n * tokens / r.sequences for n, tokens, r in zip(counts, planned, replicas, strict=True)]
    left, wanted_in_all = sorted(chosen, key=lambda index: -lengths[index]), sum(wanted)
    parts: list[list[int]] = [[] for _ in replicas]
    slowest_first = sorted((i for i, count in enumerate(counts) if count), key=planned.__getitem__)
    for _, same_speed in groupby(slowest_first, key=lambda i: round(math.log(planned[i], _SAME_SPEED_RATIO))):
        tier = list(same_speed)
        count, tokens = sum(counts[i] for i in tier), sum(wanted[i] for i in tier)
        totals = np.cumsum([0, *(lengths[index] for index in left)])
        misses = abs(totals[count:] - totals[:-count] - totals[-1] * tokens / wanted_in_all)
        start = len(misses) - 1 - int(misses[::-1].argmin())
        queue = [(0.0, -planned[i], i) for i in tier]
        heapq.heapify(queue)
        for index in left[start : start + count]:
            load, speed, i = heapq.heappop(queue)
            parts[i].append(index)
            if len(parts[i]) < counts[i]:
                heapq.heappush(queue, (load + lengths[index] / wanted[i], speed, i))
        del left[start : start + count]
        wanted_in_all -= tokens
    return parts


def _counts(replicas: Sequence[Replica], chosen: range) -> list[int]:
    """Count each replica's sequences in a mini-batch, spreading its share evenly over the step."""
    shares = [replica.sequences for replica in replicas]
    times = np.concatenate([(np.arange(share) + 0.5) / share for share in shares])
    turns = np.repeat(np.arange(len(shares)), shares)[np.argsort(times, kind="stable")]
    return list(map(int, np.bincount(turns[chosen.start : chosen.stop], minlength=len(shares))))


def micro_batches(
    replicas: Sequence[Replica],
    parts: Sequence[list[int]],
    index: int,
    lengths: Sequence[int],
    max_tokens: Sequence[int],
) -> list[list[int]]:
    """Split replica `index`'s share into even micro-batches: more of them, if its sequences are long.

    Replicas in one FSDP group run the same number of them, so some may be empty.
    """
    own = replicas[index]
    in_lockstep = [
        ([lengths[sequence] for sequence in part], max_tokens[other])
        for other, (replica, part) in enumerate(zip(replicas, parts, strict=True))
        if other == index
        or (own.sharding == replica.sharding == "full" and own.shard_group == replica.shard_group)
    ]
    most = max(len(part) for part, _ in in_lockstep)
    count = math.ceil(most / (own.micro_batch or 1))
    # Sequences come longest first, so the first micro-batch is the largest.
    while count < most and any(sum(part[::count]) > limit for part, limit in in_lockstep):
        count += 1
    return [parts[index][start::count] for start in range(count)]
