"""A training iteration, as the `actor_train` of a step with one update."""

from hetrl.cost.parallel import split_evenly
from hetrl.cost.software import TRANSFORMERS, Software
from rows.case import Case, Peak, completed
from rows.facts import Facts
from rows.frameworks import TRAINERS, named
from rows.layouts import SPARE, bare_workload, cluster, offline_workload, replicas, task
from rows.table import Row, SkipError

# A plan recomputes all layers or none, so selective recomputation is taken as midway between the two.
_RECOMPUTE: dict[str, list[bool | None]] = {"none": [False], "full": [True], "selective": [False, True]}


def training_case(row: Row, facts: Facts) -> Case:
    sequences, width, depth = row.count("global_batch_sequences"), row.count("tp", 1), row.count("pp", 1)
    workload = bare_workload(row, facts, sequences, 1, row.count("sequence_tokens") - 1)
    total = offline_workload(workload).models["actor_train"].layers
    nodes, gpus = cluster(row, facts, _ranks(row, width), row.count("gpus_per_node", 8))
    stack = TRANSFORMERS if row.flag("compiled") is False else named(TRAINERS, row["engine"])
    software = Software(stack._replace(overlaps_exchange=True) if row.flag("tp_overlap") else stack)
    unstated = "optimizer" if "Megatron" in row["engine"] else None  # which never shards weights
    plans = []
    for recompute in _RECOMPUTE.get(row["recompute"], [None]):
        choices = {
            "micro_batch": row.number("micro_batch_sequences"),
            "recompute": recompute,
            "sharding": row["sharding"] if row["sharding"] in ("none", "optimizer", "full") else unstated,
        }
        tasks = {
            "rollout": task(replicas([SPARE], 1, [total], sequences)),
            "actor_train": task(
                replicas(gpus, width, _layers(row, total, depth), sequences, **choices), offload=False
            ),
        }
        plans.append(completed({"cluster": nodes, "workload": workload, "tasks": tasks}, software))
    seconds, gib = row.needed("iteration_s", "derived_iteration_s"), row.number("peak_memory_gib")
    peak = Peak(gib, "allocator" in row["memory_kind"]) if gib else None
    return Case(row, software, plans, ("actor_train",), seconds, peak=peak)


def _ranks(row: Row, width: int) -> list[str]:
    if not row["stage_gpus"]:
        return [row["gpu_match"]] * row.count("gpu_count")
    return [gpu for stage in row["stage_gpus"].split("|") for gpu in stage.split("+") for _ in range(width)]


def _layers(row: Row, total: int, depth: int) -> list[int]:
    if not row["layers_per_stage"]:
        return list(split_evenly(total, depth))
    stages = row["layers_per_stage"].split("|")
    if not all(map(str.isdecimal, stages)):
        raise SkipError(f"layers_per_stage is {row['layers_per_stage']!r}, not numbers")
    return list(map(int, stages))
