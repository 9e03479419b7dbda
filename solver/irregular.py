"""Seeded clusters that are nothing like the paper's, so that the search is not tuned to those."""

from itertools import combinations
from random import Random
from typing import Any, NamedTuple

SEEDS = range(30)


class Card(NamedTuple):
    """Round figures of the kind that a profile of such a card gives."""

    tflops: float
    memory_gib: float
    memory_gbyte_s: float
    link_gbyte_s: float


CARDS = {
    "h100": Card(990, 79, 3350, 350),
    "a100-80": Card(312, 79, 2040, 235),
    "a100-40": Card(312, 39, 1555, 235),
    "l40s": Card(362, 44, 864, 12),
    "a6000": Card(155, 47, 768, 14),
    "rtx4090": Card(165, 23.5, 1008, 8),
    "a10": Card(125, 22, 600, 7),
    "l4": Card(121, 22, 300, 7),
}


def irregular_case(seed: int) -> tuple[dict[str, Any], str]:
    """A cluster of 5 to 14 nodes, no two of them alike, and the name of a workload in `profiles/`."""
    rng = Random(f"irregular {seed}")
    kinds = rng.sample(sorted(CARDS), rng.randint(2, 6))
    regions = [f"region{number}" for number in range(rng.randint(1, 4))]
    nodes: list[dict[str, Any]] = []
    gpu_types = {}

    def measured(figure: float) -> float:
        return round(figure * rng.uniform(0.93, 1.0), 2)

    for number in range(rng.randint(5, 14)):
        cards = rng.sample(kinds, 2 if rng.random() < 0.2 else 1)
        for card in cards:
            tflops, memory_gib, memory_gbyte_s, _ = CARDS[card]
            figures = {"tflops": measured(tflops), "memory_gbyte_s": measured(memory_gbyte_s)}
            gpu_types[f"{card}-in-{number}"] = figures | {"memory_gib": memory_gib}
        gpus = sorted(rng.choices(cards, k=rng.choice((1, 2, 2, 3, 4, 4, 4, 5, 6, 7, 8, 8, 8))))
        link = CARDS[gpus[0]].link_gbyte_s if len(set(gpus)) == 1 else 8
        nodes.append(
            {
                "name": f"node{number}",
                "gpu": [f"{card}-in-{number}" for card in gpus],
                "region": regions[number] if number < len(regions) else rng.choice(regions),
                "nic_gbps": measured(rng.choice((10, 25, 100, 100, 200, 400))),
                "gpu_link_gbyte_s": measured(link),
                "host_memory_gib": rng.choice((64, 96, 128)) * (1 + len(gpus)),
            }
        )
    links = [
        {"between": pair, "gbps": measured(rng.choice((1, 2, 5, 10, 25))), "latency_ms": rng.randint(2, 60)}
        for pair in map(list, combinations(regions, 2))
    ]
    memory = sum(gpu_types[gpu]["memory_gib"] for node in nodes for gpu in node["gpu"])
    size = rng.choice(("4b", "8b", "14b")[: 1 + (memory > 700) + (memory > 1400)])
    workload = f"qwen3-{size}-{rng.choice(('ppo', 'grpo'))}-{rng.choice(('sync', 'async'))}"
    return {"name": f"irregular-{seed}", "nodes": nodes, "links": links, "gpu_types": gpu_types}, workload
