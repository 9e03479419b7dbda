"""The clusters that the testbed builds, and the job that it runs on them."""

from collections.abc import Mapping
from typing import Any, NamedTuple


class Node(NamedTuple):
    """It has one stand-in GPU."""

    region: str
    cores: float  # its CPU quota


class Shape(NamedTuple):
    """Two regions, and one link between them that all their nodes share."""

    nodes: Mapping[str, Node]
    nic_mbps: int = 1000
    link_mbps: int = 100
    is_watchful: bool = (
        False  # Ray takes a node for dead in seconds. A throttled one may be too slow for that.
    )

    @property
    def regions(self) -> dict[str, list[str]]:
        regions: dict[str, list[str]] = {}
        for name, node in self.nodes.items():
            regions.setdefault(node.region, []).append(name)
        return regions


# The quotas leave some of two cores for Ray's head, the driver and the kernel's packets.
SHAPES = {
    "outpost": Shape({"a": Node("east", 0.8), "b": Node("east", 0.5), "c": Node("west", 0.25)}),
    "two-sites": Shape(
        {"a": Node("east", 0.15), "b": Node("west", 0.6), "c": Node("east", 0.45), "d": Node("west", 0.3)}
    ),
}

WORKLOAD: dict[str, Any] = {
    "algorithm": "grpo",
    "actor": {
        "name": "small-llama",
        "num_hidden_layers": 4,
        "hidden_size": 256,
        "num_attention_heads": 4,
        "num_key_value_heads": 4,
        "intermediate_size": 1024,
        "vocab_size": 2048,
        "tie_word_embeddings": False,
    },
    "prompts_per_step": 12,
    "responses_per_prompt": 4,
    "prompt_tokens": 32,
    "response_tokens": 32,
    "precision": "fp32",
}
