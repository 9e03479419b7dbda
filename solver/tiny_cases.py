"""Seeded random clusters and workloads that are small enough to enumerate."""

from itertools import combinations
from random import Random
from typing import Any

Table = dict[str, Any]

_GIB = 2**30
_VOCAB = 8000
# By the number of GPUs. Plans multiply with each of these, so larger clusters get less of them. Tight memory
# weakens the bounds that end an enumeration, so it goes with fewer tasks too.
_TASKS = {
    "roomy": {2: (4, 4, 4, 5), 3: (3, 3, 3, 4), 4: (2, 3, 3), 5: (2, 3, 3), 6: (2, 2, 2)},
    "tight": {2: (3, 4, 4, 4), 3: (2, 3, 3, 3), 4: (2, 3, 3), 5: (2, 2, 3), 6: (2,)},
    "starved": {2: (2, 3, 4), 3: (2, 3), 4: (2,)},
}
_LAYERS = {2: (2, 3, 4), 3: (2, 3, 4), 4: (2, 3), 5: (2, 2, 3), 6: (2,)}
_SEQUENCES = {2: (4, 6, 8), 3: (4, 6, 8), 4: (4, 6, 8), 5: (4, 6), 6: (4, 6)}
_HEADS = {2: (2, 4), 3: (2, 6), 4: (2, 4, 12), 5: (2, 3, 4), 6: (2, 2, 3)}


def tiny_case(seed: int, engine: str = "torch") -> tuple[Table, Table]:
    """A cluster of `2 + seed % 5` GPUs, and a workload for it."""
    rng, gpus = Random(seed), 2 + seed % 5
    memory = rng.choice(["roomy", "roomy", "tight", "tight", "starved" if gpus < 5 else "tight"])
    tasks = rng.choice(_TASKS[memory][gpus])
    workload = _workload(rng, gpus, tasks) | {"engine": engine}
    if engine != "torch":  # verl updates on whole prompts
        workload["updates_per_step"] = 1
    gpu_share, host_share = _memory_shares(rng, memory, gpus, tasks)
    need = _training_gib(workload)
    return _cluster(rng, gpus, gpu_share * need, host_share * need), workload


def _memory_shares(rng: Random, memory: str, gpus: int, tasks: int) -> tuple[float, float]:
    """A GPU's memory and a host's, over what it takes to train the actor on one GPU."""
    if memory == "roomy":
        return rng.choice([1.6, 4, 4]), 20
    if memory == "tight":
        gpu, host = rng.choice([0.4, 0.5, 0.7, 1, 1.4]), rng.choice([20, 20, rng.uniform(0.4, 1)])
        return (gpu, host) if tasks < 5 else (max(gpu, 1), 20)
    return rng.uniform(1.2, 1.5) / gpus, 0.05  # about the least that any plan fits in


def _workload(rng: Random, gpus: int, tasks: int) -> Table:
    ppo = tasks > 5 or (tasks > 3 and rng.random() < 0.7)
    # The actor's weight move ties `actor_logprob` to two other tasks, which on six GPUs is too many plans.
    optional = ["reference", "reward", "logprob" if gpus < 6 else "reference"]
    extras = rng.sample(optional, tasks - (4 if ppo else 2))
    actor = _model(rng, gpus)
    # Long prompts and short responses keep training about as slow as rollout.
    prompt, response = rng.choice([2048, 4096, 8192, 16384]), rng.choice([64, 128, 256, 512])
    workload = {
        "algorithm": "ppo" if ppo else "grpo",
        "mode": rng.choice(["sync", "async"]),
        "actor": actor,
        "reference": actor if "reference" in extras else "none",
        "reward": _no_larger(rng, actor) if "reward" in extras else "function",
        "old_logprobs": "recompute" if "logprob" in extras else "rollout",
        "prompts_per_step": rng.choice(_SEQUENCES[gpus]) // 2,
        "responses_per_prompt": 2,
        "updates_per_step": rng.choice([1, 1, 2]),
        "prompt_tokens": rng.choice([prompt, prompt, {"mean": prompt * 3 // 4, "max": prompt}]),
        "response_tokens": rng.choice([response, {"mean": response, "max": response * rng.choice([2, 4])}]),
    }
    return workload | ({"critic": _no_larger(rng, actor)} if ppo else {})


def _model(rng: Random, gpus: int) -> Table:
    """Few layers, but wide ones, so that arithmetic counts beside the fixed cost of moving a layer."""
    hidden, heads = rng.choice([3072, 4608, 6144]), rng.choice(_HEADS[gpus])
    return {
        "num_hidden_layers": rng.choice(_LAYERS[gpus]),
        "hidden_size": hidden,
        "num_attention_heads": heads,
        "num_key_value_heads": rng.choice([1, heads]),
        "intermediate_size": 3 * hidden,
        "vocab_size": _VOCAB,
        "tie_word_embeddings": rng.random() < 0.3,
    }


def _no_larger(rng: Random, model: Table) -> Table:
    return rng.choice([model, model | {"num_hidden_layers": 2, "intermediate_size": model["hidden_size"]}])


def _training_gib(workload: Table) -> float:
    """Roughly what it takes to train the actor on one GPU, a sequence at a time."""
    hidden, layers = workload["actor"]["hidden_size"], workload["actor"]["num_hidden_layers"]
    lengths = workload["prompt_tokens"], workload["response_tokens"]
    tokens = sum(length if isinstance(length, int) else length["max"] for length in lengths)
    parameters = layers * 13 * hidden**2 + 2 * _VOCAB * hidden
    return float(16 * parameters + tokens * ((layers + 1) * 40 * hidden + 6 * _VOCAB)) / _GIB


def _cluster(rng: Random, gpus: int, gpu_gib: float, host_gib: float) -> Table:
    types = {name: _gpu_type(rng, gpu_gib) for name in ("x", "y", "z")[: rng.choice([2, 2, 3])]}
    regions = ["east", "west", "north"][: min(gpus, rng.choice([1, 2, 2, 2, 2, 3 if gpus < 5 else 2]))]
    count = min(gpus, len(regions) + rng.choice([0, 0, 1]))
    cuts = sorted(rng.sample(range(1, gpus), count - 1))
    sizes = [end - start for start, end in zip([0, *cuts], [*cuts, gpus], strict=True)]
    names = list(types)
    nodes = [
        {
            "name": f"node{index}",
            "gpu": rng.choices(names, k=size) if rng.random() < 0.3 else [names[index % len(names)]] * size,
            "region": regions[index % len(regions)],
            "nic_gbps": rng.choice([25, 100, 400]),
            "gpu_link_gbyte_s": rng.choice([10, 50, 230]),
            "host_memory_gib": round(host_gib, 2),
        }
        for index, size in enumerate(sizes)
    ]
    pairs = list(combinations(regions, 2))[: rng.choice([2, 3])]  # two of three make one region a transit
    return {"nodes": nodes, "links": [_link(rng, *pair) for pair in pairs], "gpu_types": types}


def _gpu_type(rng: Random, memory_gib: float) -> Table:
    return {
        "tflops": rng.choice([30, 60, 90, 120, 200]),
        "memory_gib": round(memory_gib * rng.uniform(0.7, 1.3), 2),
        "memory_gbyte_s": rng.choice([300, 600, 900, 1500]),
        "host_gbyte_s": rng.choice([16, 32, 64]),
    }


def _link(rng: Random, a: str, b: str) -> Table:
    return {
        "between": [a, b],
        "gbps": rng.choice([2, 5, 10, 25, 100]),
        "latency_ms": rng.choice([0.1, 1, 5, 20]),
        "per_node": rng.random() < 0.25,
    }
