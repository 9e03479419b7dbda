"""The inference engines of rollout or of a reward model, on a given pool."""

import math
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from hetrl.backends.verl.arranging import Ranks, arrange_server, least_share
from hetrl.backends.verl.launch import UNSET_CONTEXT, Server
from hetrl.cost.evaluator import Evaluator, Score
from hetrl.cost.task_cost import TaskCost
from hetrl.cost.topology import Floats
from hetrl.spec.workload import Task

_MOST_TENSOR, _MOST_SEQUENCES, _MOST_SHARE = 32, 1024, 0.9


class ScoredServer(NamedTuple):
    score: Score
    server: Server


def tensor_sizes(cost: TaskCost, gpus: int, group_size: int) -> Iterator[int]:
    """A replica lies inside one of verl's groups, or takes whole ones."""
    for size in range(1, min(gpus, _MOST_TENSOR) + 1):
        aligned = gpus % size == 0 and (group_size % size == 0 or size % group_size == 0)
        if aligned and gpus // size <= cost.sequences and cost.model.splits_over(size):
            yield size


def best_server(
    evaluator: Evaluator,
    task: Task,
    ranks: Ranks,
    group_size: int,
    resident: Floats | None,
    pins: Mapping[str, Any],
) -> ScoredServer | None:
    """`resident` is what training leaves on each rank, where the engines share its pool."""
    topology, cost = evaluator.topology, evaluator.costs[task]
    memory = topology.memory[list(ranks)]
    taken = topology.reserve[list(ranks)] + (0 if resident is None else resident)
    free = float((evaluator.memory_limit - (taken + cost.sync_bucket) / memory).min())
    if pins.get("tensor", 1) > len(ranks):
        return None
    # A reward model's own template and tokenizer lengthen a sequence, so its engine gets ample context.
    ample = min(cost.model.context or UNSET_CONTEXT, 4 * cost.longest + 1024)
    found, context = [], None if cost.kind == "rollout" else ample
    for size in [pins["tensor"]] if "tensor" in pins else tensor_sizes(cost, len(ranks), group_size):
        most = min(_MOST_SEQUENCES, cost.at_once(math.ceil(cost.sequences / (len(ranks) // size))))
        server = Server(size, 0.0, most, context=context)._replace(**pins)
        least = least_share(topology, cost, server, ranks)
        share = min(1.0, max(least, min(_MOST_SHARE, math.floor(100 * free) / 100)))
        server = server._replace(memory_share=server.memory_share or share)
        server = server._replace(sleeps=True) if resident is None else server  # verl's default, which is moot
        own = arrange_server(topology, cost, server, ranks, resident is not None)
        if topology.crosses_regions(own.gpus) and not evaluator.constraints.replicas_cross_regions:
            continue
        server = server._replace(max_sequences=max(config.micro_batch for config in own.configs))
        layout = own.layout(topology)
        held = (layout.gpu_bytes.state + layout.gpu_bytes.working)[list(ranks)]
        utilization = float(((held + taken) / memory).max())
        found.append(ScoredServer((evaluator.violation(utilization), layout.seconds), server))
    return min(found, default=None)
