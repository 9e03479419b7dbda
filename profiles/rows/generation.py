"""A run of a generation engine, as the `rollout` of a step."""

from rows.case import Case, completed
from rows.facts import Facts
from rows.frameworks import GENERATORS, named
from rows.layouts import SPARE, bare_workload, cluster, offline_workload, replicas, task
from rows.table import Row

# The default share of a GPU that vLLM takes, and of its free memory that TensorRT-LLM does.
MEMORY_SHARE = 0.9


def generation_case(row: Row, facts: Facts) -> Case:
    # At a fixed concurrency each place serves one request in the time of a batch of that many.
    concurrency = row.count("concurrency", 0)
    sequences, width = concurrency or row.count("requests"), row.count("tp", 1)
    workload = bare_workload(row, facts, sequences, row.count("input_tokens"), row.count("output_tokens"))
    layers = [offline_workload(workload).models["rollout"].layers]
    nodes, gpus = cluster(row, facts, [row["gpu_match"]] * width, width)
    tasks = {
        "rollout": task(replicas(gpus, width, layers, sequences), offload=False),
        "actor_train": task(replicas([SPARE], 1, layers, sequences)),
    }
    software = named(GENERATORS, row["engine"])
    plan = completed({"cluster": nodes, "workload": workload, "tasks": tasks}, software, MEMORY_SHARE)
    return Case(row, software, [plan], ("rollout",), _seconds(row, sequences))


def _seconds(row: Row, sequences: int) -> float:
    prompt, response = row.count("input_tokens"), row.count("output_tokens")
    if not row["concurrency"] and (seconds := row.number("batch_time_s")):
        return seconds
    if rate := row.number("output_tokens_per_s", "derived_output_tokens_per_s"):
        return sequences * response / rate
    if rate := row.number("total_tokens_per_s"):
        return sequences * (prompt + response) / rate
    return (row.needed("first_token_ms") + (response - 1) * row.needed("per_output_token_ms")) / 1000
