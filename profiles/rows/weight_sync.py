"""One sync of weights, from a trainer to a rollout on other GPUs."""

import math
import re
from statistics import fmean

from hetrl.catalog.models import find_model
from hetrl.cost.constants import CHANGED_AT_LEARNING_RATE, CHANGED_SHARE
from hetrl.cost.parallel import split_evenly
from hetrl.spec.model import Model
from rows.case import Case, completed
from rows.facts import Facts
from rows.frameworks import FRAMEWORKS, named
from rows.layouts import HOST_GIB, Json, bare_workload, offline_workload, replicas, task
from rows.table import Row, SkipError

_NODE = 8
_NUMBER = r"\d+(?:\.\d+)?"
_LONGEST = 1024  # of sequences, which have no bearing on a sync


def sync_case(row: Row, facts: Facts) -> Case:
    link = _link(row)
    (trainer, trains), (rollout, serves) = (_side(row, facts, name) for name in ("train", "rollout"))
    sequences, is_delta = len(trains) * len(serves), row["method"].startswith("delta")
    framework = named(FRAMEWORKS, row["source"])
    in_transit = framework.times_transfer or row["method"].endswith("transport only")
    workload = bare_workload(row, facts, sequences, 1, _LONGEST)
    workload |= {"mode": "async", "max_staleness": 2, "actor": _model(row)}
    if stated := re.search(rf"({_NUMBER})%", row["method"]):  # the rate at which so many weights would change
        workload["training"] = {
            "learning_rate": CHANGED_AT_LEARNING_RATE * float(stated[1]) / 100 / CHANGED_SHARE
        }
    model = offline_workload(workload).models["rollout"]
    nodes: Json = {"nodes": [trainer, rollout]}
    if link:
        nodes = {"nodes": [own | {"region": own["name"]} for own in (trainer, rollout)], "links": [link]}
    tasks = {
        "actor_train": task(replicas(trains, 1, [model.layers], sequences, sharding="full")),
        "rollout": task(_servers(model, serves, sequences), weight_sync="delta" if is_delta else "full"),
    }
    software = framework.software._replace(streams_weights=in_transit)
    if is_delta and not software.delta_bytes:
        raise SkipError("the encoding of its deltas is not known")
    plan = completed({"cluster": nodes, "workload": workload, "tasks": tasks}, software)
    seconds = fmean(map(row.needed, ("seconds_low", "seconds_high")))
    return Case(row, software, [plan], ("weight_move",), seconds, in_transit=in_transit)


def _link(row: Row) -> Json | None:
    """None inside one cluster. A range of rates is taken at its middle."""
    if row["link"].startswith("one cluster"):
        return None
    if not (rates := re.search(rf"({_NUMBER})(?:-({_NUMBER}))? Gbit/s( per node)?", row["link"])):
        raise SkipError("the rate of its link is not stated")
    gbps = fmean(map(float, filter(None, rates.group(1, 2))))
    return {"between": ["train", "rollout"], "gbps": gbps, "per_node": bool(rates[3])}


def _side(row: Row, facts: Facts, name: str) -> tuple[Json, list[str]]:
    """From words such as `32 H800`, `2 H100 nodes` or `A100`, which is taken as one node."""
    if not (words := re.match(r"(\d+ )?(\w+)( nodes?)?", row[f"{name}_gpus"])):
        raise SkipError(f"it has no {name}_gpus")
    gpus = int(words[1]) * (_NODE if words[3] else 1) if words[1] else _NODE
    gpu, count, size = facts.gpu(words[2]), math.ceil(gpus / _NODE), min(gpus, _NODE)
    nodes = {"name": name, "gpu": gpu, "gpus": size, "count": count, "host_memory_gib": HOST_GIB}
    names = [f"{name}-{node}:{index}" for node in range(count) for index in range(size)]
    return nodes | {"nic_gbps": facts.nic_gbps(row, gpu, size)}, names


def _servers(model: Model, gpus: list[str], sequences: int) -> list[Json]:
    """With a node for each stage, and as few stages as leave half of its 80 GB cards free."""
    width = max(size for size in (1, 2, 4, _NODE) if len(gpus) % size == 0 and model.splits_over(size))
    depths = [n for n in range(1, len(gpus) // width + 1) if len(gpus) // width % n == 0]
    depth = next((n for n in depths if 2 * model.parameters / n / width < 40e9), depths[-1])
    return replicas(gpus, width, split_evenly(model.layers, depth), sequences)


def _model(row: Row) -> Json | str:
    """One that is named only by its size, such as `Nemotron 1T`, is a Llama 70B scaled to that size."""
    if find_model(row["model"]) or not (size := re.search(rf"({_NUMBER})([BT])$", row["model"])):
        return row["model"]
    parameters = float(size[1]) * {"B": 1e9, "T": 1e12}[size[2]]
    hidden = 1024 * round(8 * (parameters / 70e9) ** (1 / 3))
    layers = round(parameters / (13 * hidden**2))
    shape = {"num_hidden_layers": layers, "hidden_size": hidden, "intermediate_size": 3 * hidden}
    return shape | {"num_attention_heads": hidden // 128, "vocab_size": 131072}
