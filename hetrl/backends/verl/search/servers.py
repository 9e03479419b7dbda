"""The inference engines of rollout or of a reward model, on a given pool."""

import math
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from hetrl.backends.verl.arranging import Ranks, arrange_server, least_share
from hetrl.backends.verl.launch import UNSET_CONTEXT, Server
from hetrl.cost.constants import SAFE_MEMORY_SHARE
from hetrl.cost.evaluator import Score, misfit
from hetrl.cost.memory import sync_bucket
from hetrl.cost.topology import Floats, Topology
from hetrl.cost.work import Work
from hetrl.spec.plan_checks import legal_tensor_parallel

_MOST_TENSOR, _MOST_SEQUENCES, _MOST_SHARE = 32, 1024, 0.9


class Served(NamedTuple):
    score: Score
    server: Server


def tensor_sizes(work: Work, gpus: int, group_size: int) -> Iterator[int]:
    """A replica lies inside one of verl's groups, or takes whole ones."""
    for size in range(1, min(gpus, _MOST_TENSOR) + 1):
        aligned = gpus % size == 0 and (group_size % size == 0 or size % group_size == 0)
        if aligned and gpus // size <= work.sequences and legal_tensor_parallel(work.model, size):
            yield size


def best_server(
    topology: Topology,
    work: Work,
    ranks: Ranks,
    group_size: int,
    resident: Floats | None,
    pins: Mapping[str, Any],
) -> Served | None:
    """`resident` is what training leaves on each rank, where the engines share its pool."""
    memory, taken = (
        topology.memory[list(ranks)],
        topology.reserve[list(ranks)] + (0 if resident is None else resident),
    )
    free = float((SAFE_MEMORY_SHARE - (taken + sync_bucket(work)) / memory).min())
    if pins.get("tensor", 1) > len(ranks):
        return None
    # A reward model's own template lengthens a sequence, so its engine keeps the whole context.
    found, context = [], None if work.kind == "rollout" else work.model.context or UNSET_CONTEXT
    for size in [pins["tensor"]] if "tensor" in pins else tensor_sizes(work, len(ranks), group_size):
        most = min(_MOST_SEQUENCES, math.ceil(work.sequences / (len(ranks) // size)))
        server = Server(size, 0.0, most, context=context)._replace(**pins)
        least = least_share(topology, work, server, ranks)
        share = min(1.0, max(least, min(_MOST_SHARE, math.floor(100 * free) / 100)))
        server = server._replace(memory_share=server.memory_share or share)
        server = server._replace(sleeps=True) if resident is None else server  # verl's default, which is moot
        own = arrange_server(topology, work, server, ranks, resident is not None)
        server = server._replace(max_sequences=max(shape.micro_batch for shape in own.shapes))
        layout = own.layout(topology)
        held = (layout.holdings.state + layout.holdings.working)[list(ranks)]
        found.append(Served((misfit(float(((held + taken) / memory).max())), layout.seconds), server))
    return min(found, default=None)
