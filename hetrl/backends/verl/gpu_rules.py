"""The rules that a launch breaks on some GPUs and not on others."""

from collections.abc import Iterator, Mapping

from hetrl.backends.verl import keys
from hetrl.backends.verl.arranging import Ranks, least_share
from hetrl.backends.verl.launch import Launch, Server
from hetrl.cost.evaluator import Evaluator
from hetrl.cost.task_cost import TaskCost
from hetrl.cost.topology import Topology
from hetrl.verl.placement import PoolName

_ROUNDING = 0.0099  # the least share is rounded up to a hundredth


def broken_gpu_rules(evaluator: Evaluator, launch: Launch, ranks: Mapping[PoolName, Ranks]) -> list[str]:
    topology, costs, trainer = evaluator.topology, evaluator.costs, ranks["trainer"]
    broken = list(_flash_attention(topology, launch, trainer))
    broken += _starved(
        keys.ROLLOUT, topology, costs["rollout"], launch.rollout, ranks.get("rollout", trainer)
    )
    if launch.reward:
        section = f"{keys.REWARD}.rollout"
        broken += _starved(section, topology, costs["reward"], launch.reward, ranks.get("reward", trainer))
    return broken


def before_ampere(topology: Topology, ranks: Ranks) -> str | None:
    """The type of such a GPU among them. It has neither bf16 nor flash attention."""
    nodes = (topology.machines[node] for node in dict.fromkeys(topology.node_of[list(ranks)].tolist()))
    old = {gpu.name for node in nodes for gpu in node.gpus if not gpu.bf16}
    classes = dict.fromkeys(topology.class_of[list(ranks)].tolist()) if old else ()
    return next(
        (name for gpu_class in classes if (name := topology.classes[gpu_class].gpu_type) in old), None
    )


def _flash_attention(topology: Topology, launch: Launch, ranks: Ranks) -> Iterator[str]:
    models = dict.fromkeys(
        keys.ROLES[name].model for name, role in launch.roles.items() if role.flash_attention
    )
    if models and not launch.megatron and (gpu := before_ampere(topology, ranks)):
        remedy = " ".join(f"+{model}.{keys.ATTENTION}=sdpa {model}.{keys.PACKED}=False" for model in models)
        yield f"the model would use flash_attention_2, which needs Ampere or later, on {gpu}; add {remedy}"


def _starved(section: str, topology: Topology, cost: TaskCost, server: Server, ranks: Ranks) -> Iterator[str]:
    """An engine does not start unless its share holds one whole sequence."""
    if server.memory_share >= (least := least_share(topology, cost, server, ranks)) - _ROUNDING:
        return
    problem = f"{section}.gpu_memory_utilization={server.memory_share:g} does not hold the weights and one"
    least_capped = least_share(topology, cost, server._replace(context=None), ranks)
    cap = f"{section}.max_model_len={cost.longest}"
    if server.memory_share >= least_capped - _ROUNDING:
        length = f"max_model_len, which is {server.context} tokens"
        yield f"{problem} sequence of {length} (by default, the model's whole context); use {cap}"
        return
    remedy = f"use at least {least:g}, or" if least < 1 else f"they need {least:.0%} of a GPU, so use"
    less = f" (less with {cap})" if least_capped < least else ""
    yield f"{problem} whole sequence; {remedy} a {keys.TENSOR} above {server.tensor}{less}"
