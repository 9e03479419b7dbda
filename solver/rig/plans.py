"""Plans that a person might type, good and bad, to set beside those of the solvers."""

from collections.abc import Sequence
from typing import Any

from rig.shapes import WORKLOAD, Shape

Task = dict[str, Any]

_SEQUENCES = WORKLOAD["prompts_per_step"] * WORKLOAD["responses_per_prompt"]
_LAYERS = WORKLOAD["actor"]["num_hidden_layers"]
_TASKS = ("rollout", "reference", "actor_logprob", "actor_train")


def typed_plans(shape: Shape) -> dict[str, dict[str, Task]]:
    """The tasks of each. Choices such as the micro-batch are left to `evaluate`."""
    ranked = sorted(shape.nodes, key=lambda name: -shape.nodes[name].cores)
    fast, slow = ranked[0], ranked[-1]
    mate = next(name for name in ranked[1:] if shape.nodes[name].region == shape.nodes[fast].region)
    far = next(name for name in ranked if shape.nodes[name].region != shape.nodes[fast].region)
    quotas = [shape.nodes[name].cores for name in ranked]
    return {
        "fastest node": _all(_copies([fast])),
        "slowest node": _all(_copies([slow])),
        "even shares, one region": _all(_copies([fast, mate])),
        "shares by speed, all nodes": _all(_copies(ranked, quotas)),
        "pipeline, one region": _all(_stages([fast], [mate])),
        "pipeline across the link": _all(_stages([fast], [far])),
        "rollout across the link": _all(_copies([fast])) | {"rollout": _copies([far])},
        "tensor parallel training": _all(_copies([fast])) | {"actor_train": _stages([fast, mate])},
    }


def _all(task: Task) -> dict[str, Task]:
    return dict.fromkeys(_TASKS, task)


def _copies(nodes: Sequence[str], weights: Sequence[float] = ()) -> Task:
    weights = weights or [1] * len(nodes)
    shares = [round(_SEQUENCES * weight / sum(weights)) for weight in weights]
    shares[0] += _SEQUENCES - sum(shares)
    return {"replicas": [_replica(share, [[node]]) for node, share in zip(nodes, shares, strict=True)]}


def _stages(*stages: Sequence[str]) -> Task:
    return {"replicas": [_replica(_SEQUENCES, stages)]}


def _replica(sequences: int, stages: Sequence[Sequence[str]]) -> dict[str, Any]:
    layers = _LAYERS // len(stages)
    return {
        "sequences": sequences,
        "stages": [{"gpus": [f"{node}:0" for node in nodes], "layers": layers} for nodes in stages],
    }
