"""Workloads, clusters and tasks as the frameworks in the tables lay them out."""

from collections.abc import Sequence
from typing import Any

from hetrl.completion import TypedTask
from hetrl.cost.evaluator import Evaluator
from hetrl.cost.parallel import split_evenly
from hetrl.spec.load import load_workload
from hetrl.spec.plan import TaskPlan
from hetrl.spec.workload import Workload
from rows.facts import Facts
from rows.table import Row, SkipError

Json = dict[str, Any]

# No source states its hosts' memory, and every run had enough.
HOST_GIB = 16384
# A plan needs both rollout and training. Where a row measures one, the other runs here, out of its way.
SPARE = "spare:0"
_SPARE_TYPE = {"tflops": 1000, "memory_gib": 10**6, "memory_gbyte_s": 1000}


def bare_workload(row: Row, facts: Facts, sequences: int, prompt: int, response: int) -> Json:
    """With no task but rollout and training."""
    return {
        "algorithm": "grpo",
        "actor": facts.model(row["model"]),
        "reference": "none",
        "old_logprobs": "rollout",
        "prompts_per_step": sequences,
        "responses_per_prompt": 1,
        "prompt_tokens": prompt,
        "response_tokens": response,
    } | precision(row)


def offline_workload(typed: Json) -> Workload:
    """A model that neither the tables nor the catalog has is not looked for on the hub."""
    return load_workload(typed, allow_files=False)


def precision(row: Row) -> Json:
    return (
        {"rollout_precision": "fp8"}
        if row["precision"] == "fp8"
        else {"precision": row["precision"] or "bf16"}
    )


def cluster(row: Row, facts: Facts, ranks: Sequence[str], per_node: int) -> tuple[Json, list[str]]:
    """Nodes that hold a GPU of each type in `ranks` in turn, and the names of those GPUs."""
    nodes: list[Json] = []
    for start in range(0, len(ranks), per_node):
        gpus = list(ranks[start : start + per_node])
        nic_gbps = facts.nic_gbps(row, gpus[0], per_node)
        nodes.append(
            {"name": f"n{len(nodes)}", "gpu": gpus, "nic_gbps": nic_gbps, "host_memory_gib": HOST_GIB}
        )
    names = [f"n{rank // per_node}:{rank % per_node}" for rank in range(len(ranks))]
    spare = {"name": "spare", "gpu": "spare", "gpus": 1}
    return {"nodes": [*nodes, spare], "gpu_types": {"spare": _SPARE_TYPE}}, names


def replicas(
    gpus: Sequence[str], width: int, layers: Sequence[int], sequences: int, **choices: object
) -> list[Json]:
    """With even shares, in Megatron's order of ranks: tensor, then data, then pipeline."""
    count, left = divmod(len(gpus), width * len(layers))
    if left or not 0 < count <= sequences:
        raise SkipError(f"{len(gpus)} GPUs and {sequences} sequences make no {len(layers)} stages of {width}")
    found = []
    for index, share in enumerate(split_evenly(sequences, count)):
        starts = [(stage * count + index) * width for stage in range(len(layers))]
        stages = [{"gpus": gpus[a : a + width], "layers": n} for a, n in zip(starts, layers, strict=True)]
        found.append({"sequences": share, "stages": stages, **choices})
    return found


def task(replicas: list[Json], **choices: object) -> Json:
    """No source streams its weights or updates them on the host."""
    return {
        "replicas": replicas,
        "weights_on_cpu": False,
        "optimizer_on_cpu": False,
        "sequence_parallel": 1,
    } | choices


def live_sequences(evaluator: Evaluator, rollout: TaskPlan, memory_share: float) -> int:
    """As many as an engine's cache holds in that share of each GPU, or in all of it if none would fit."""
    typed = TypedTask(evaluator.topology, evaluator.costs["rollout"], rollout)
    violation, choices = typed.alternatives(memory_share)[0]
    if violation:
        _, choices = typed.alternatives(1.0)[0]
    return choices[0].config.micro_batch
