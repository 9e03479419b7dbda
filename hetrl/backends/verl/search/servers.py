"""The inference engines of rollout or of a reward model, on a given pool."""

import math
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from hetrl.backends.verl.arranging import Ranks, arrange_server, least_share
from hetrl.backends.verl.launch import UNSET_CONTEXT, Server
from hetrl.cost.evaluator import Evaluator, Score
from hetrl.cost.task_cost import TaskCost
from hetrl.cost.topology import Floats
from hetrl.spec.model import Model
from hetrl.spec.workload import Task

_MOST_TENSOR, _MOST_ENGINE_GPUS, _MOST_SEQUENCES, _MOST_SHARE = 32, 64, 1024, 0.9
_FP8_BLOCK = 128  # verl quantises square blocks of so many rows, which TP must not cut


class ScoredServer(NamedTuple):
    score: Score
    server: Server


def engine_sizes(cost: TaskCost, gpus: int, group_size: int) -> Iterator[tuple[int, int]]:
    """Each TP size and data parallel size. An engine lies in one of verl's groups, or takes whole ones."""

    def aligned(size: int) -> bool:
        return gpus % size == 0 and (group_size % size == 0 or size % group_size == 0)

    model = cost.model
    for tensor in filter(aligned, range(1, min(gpus, _MOST_TENSOR) + 1)):
        if gpus // tensor > cost.sequences or not model.splits_over(tensor):
            continue
        sizes = [tensor]
        if cost.kind == "rollout" and model.experts and group_size % tensor == 0:
            sizes += [n for n in range(2 * tensor, _MOST_ENGINE_GPUS + 1, tensor) if model.experts % n == 0]
        for size in filter(aligned, sizes):
            if not cost.in_fp8 or tensor == 1 or _keeps_blocks(model, tensor, whole_experts=size > tensor):
                yield tensor, size // tensor


def _keeps_blocks(model: Model, tensor: int, whole_experts: bool) -> bool:
    widths = [model.heads * model.head_dim]
    for own in {layer.feed_forward for layer in model.stack if layer.feed_forward}:
        expert = own.experts and own.expert_parameters // own.expert_input // (2 + own.gated)
        widths += [own.width - own.experts_per_token * expert, 0 if whole_experts else expert]
    return all(width % (tensor * _FP8_BLOCK) == 0 for width in widths)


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
    if pins.get("tensor", 1) * pins.get("data", 1) > len(ranks):
        return None
    # A reward model's own template and tokenizer lengthen a sequence, so its engine gets ample context.
    verdict = evaluator.workload.reward_tokens
    ample = min(
        cost.model.context or UNSET_CONTEXT, 4 * cost.longest + 1024 + (verdict.max if verdict else 0)
    )
    found, context = [], None if cost.kind == "rollout" else ample
    sizes = (own for own in engine_sizes(cost, len(ranks), group_size) if own[1] == pins.get("data", own[1]))
    for size, data in [(pins["tensor"], pins.get("data", 1))] if "tensor" in pins else sizes:
        most = min(_MOST_SEQUENCES, cost.at_once(math.ceil(cost.sequences / (len(ranks) // size))))
        server = Server(size, 0.0, most, context=context).with_data(data)._replace(**pins)
        least = least_share(topology, cost, server, ranks)
        share = min(1.0, max(least, min(_MOST_SHARE, math.floor(100 * free) / 100)))
        server = server._replace(memory_share=server.memory_share or share)
        server = server._replace(sleeps=True) if resident is None else server  # verl's default, which is moot
        own = arrange_server(topology, cost, server, ranks, resident is not None)
        engines = own.gpus.reshape(-1, own.config.expert_parallel * size)
        if topology.crosses_regions(engines) and not evaluator.constraints.replicas_cross_regions:
            continue
        server = server._replace(max_sequences=max(config.micro_batch for config in own.configs))
        layout = own.layout(topology)
        held = (layout.gpu_bytes.state + layout.gpu_bytes.working)[list(ranks)]
        utilization = float(((held + taken) / memory).max())
        found.append(ScoredServer((evaluator.violation(utilization), layout.seconds), server))
    return min(found, key=lambda own: own.score, default=None)
