"""Checks a plan's tasks against its cluster and its workload. Whether they fit is the evaluator's job."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING

from hetrl.catalog.gpus import Gpu
from hetrl.errors import InputError
from hetrl.spec.cluster import Cluster
from hetrl.spec.engines import FEATURES
from hetrl.spec.model import Model
from hetrl.spec.wording import either, nearest, relocated, show, within
from hetrl.spec.workload import NEEDS, TRAINING_TASKS, Task, Workload

if TYPE_CHECKING:
    from hetrl.spec.plan import Plan, Replica, TaskPlan

_TOKEN_TOLERANCE = 0.001


def check_plan(plan: Plan) -> None:
    """Raises an `InputError` for the first thing that is wrong."""
    cluster, workload = plan.cluster, plan.workload
    gpus = {f"{node.name}:{index}": gpu for node in cluster.machines for index, gpu in enumerate(node.gpus)}
    _check_task_names(plan.tasks, workload)
    for name, task in plan.tasks.items():
        with within(f"tasks.{name}"):
            _check_gpus(task, gpus, cluster, workload)
            _check_task_choices(name, task)
            _check_verl_choices(name, task, workload)
            _check_replicas(name, task, workload)
            _check_shares(task, workload)
            _check_shard_groups(task)
            _check_experts(name, task, workload.models[name])
    _check_order(plan.tasks)


def _check_task_names(tasks: Mapping[Task, TaskPlan], workload: Workload) -> None:
    expected = ", ".join(workload.models)
    for name in tasks:
        if name not in workload.models:
            raise InputError(f"the workload has no such task, only {expected}; remove it", f"tasks.{name}")
    for name in workload.models:
        if name not in tasks:
            raise InputError(f"missing; add it, as the workload's tasks are {expected}", f"tasks.{name}")


def _placements(task: TaskPlan) -> Iterator[tuple[str, tuple[int, int, int]]]:
    for r, replica in enumerate(task.replicas):
        for s, stage in enumerate(replica.stages):
            for g, name in enumerate(stage.gpus):
                yield name, (r, s, g)


def _check_gpus(task: TaskPlan, gpus: Mapping[str, Gpu], cluster: Cluster, workload: Workload) -> None:
    path = "replicas[{}].stages[{}].gpus[{}]".format
    used: dict[str, tuple[int, int, int]] = {}
    for name, place in _placements(task):
        if name not in gpus:
            raise InputError(f"the cluster has no GPU {show(name)}; {_suggest(name, cluster)}", path(*place))
        if name in used:
            problem = f"{show(name)} is already at {path(*used[name])}; a task uses each GPU once"
            raise InputError(problem, path(*place))
        if workload.precision == "bf16" and not gpus[name].bf16:
            problem = (
                f"{show(name)} ({gpus[name].name}) cannot run bf16; use another GPU, or `precision: fp16`"
            )
            raise InputError(problem, path(*place))
        used[name] = place


def _suggest(name: str, cluster: Cluster) -> str:
    node, _, index = name.partition(":")
    counts = {machine.name: len(machine.gpus) for machine in cluster.machines if machine.gpus}
    node = node if node in counts else str(nearest(node, counts))
    if index in map(str, range(counts[node])):
        return f"did you mean {show(f'{node}:{index}')}?"
    return f"the nearest are {show(f'{node}:0')} to {show(f'{node}:{counts[node] - 1}')}"


def _check_task_choices(name: Task, task: TaskPlan) -> None:
    if name == "rollout" and (task.sequence_parallel or 1) > 1:
        problem = f"is {task.sequence_parallel}, but rollout cannot split a sequence; remove it"
        raise InputError(problem, "sequence_parallel")
    if task.optimizer_on_cpu and name not in TRAINING_TASKS:
        raise InputError(f"is true, but {name} has no optimizer; remove it", "optimizer_on_cpu")
    if task.weight_sync and name != "rollout":
        raise InputError(f"is {task.weight_sync}, but only rollout has that choice; remove it", "weight_sync")


def _check_verl_choices(name: Task, task: TaskPlan, workload: Workload) -> None:
    served = name in ("rollout", "reward")
    fields = {"max_tokens": not served, "fused_logits": not served, "memory_share": served}
    fields |= {"lora": name in TRAINING_TASKS, "logit_copies": name == "actor_train"}
    for key, applies in (fields | {"weight_bits": name == "rollout" or name in TRAINING_TASKS}).items():
        if getattr(task, key) and not FEATURES[workload.engine].verl_choices:
            raise InputError(f"is for verl, and the engine is {workload.engine}; remove it", key)
        if getattr(task, key) and not applies:
            raise InputError(f"does not apply to {name}; remove it", key)
    if task.max_tokens and task.max_tokens < (longest := workload.longest_tokens):
        raise InputError(
            f"is {task.max_tokens:,}, but a sequence may have {longest:,}; raise it", "max_tokens"
        )


def _check_replicas(name: Task, task: TaskPlan, workload: Workload) -> None:
    model, ring = workload.models[name], FEATURES[workload.engine].ring_attention
    for index, replica in enumerate(task.replicas):
        try:
            _check_stages(replica, model, task.sequence_parallel or 1, ring)
            _check_replica_choices(name, replica)
            _check_tokens(name, replica, workload)
        except InputError as error:
            raise relocated(error, f"replicas[{index}]") from None


def _check_stages(replica: Replica, model: Model, sequence_parallel: int, ring: bool) -> None:
    if (layers := sum(stage.layers for stage in replica.stages)) != model.layers:
        problem = f"their layers add up to {layers}, but {model.name} has {model.layers}; make them equal"
        raise InputError(problem, "stages")
    for index, stage in enumerate(replica.stages):
        if not _legal_width(model, len(stage.gpus), sequence_parallel, ring):
            problem = _width_problem(model, len(stage.gpus), sequence_parallel, ring)
            raise InputError(problem, f"stages[{index}].gpus")


def _legal_width(model: Model, width: int, sequence_parallel: int, ring: bool) -> bool:
    """Sequence parallelism splits the heads again inside attention, unless keys go round a `ring` instead."""
    tp, rest = divmod(width, sequence_parallel)
    return not rest and model.splits_over(tp) and (ring or model.splits_over(width))


def _width_problem(model: Model, width: int, sequence_parallel: int, ring: bool) -> str:
    widths = [n for n in range(1, model.heads + 1) if _legal_width(model, n, sequence_parallel, ring)]
    if width % sequence_parallel:
        problem = f"{width} GPUs do not divide by a sequence_parallel of {sequence_parallel}"
    else:
        heads = model.unsplit_heads(width // sequence_parallel if model.splits_over(width) else width)
        problem = f"{heads} do not split over {width} GPUs"
        if sequence_parallel > 1:
            problem += f" (TP {width // sequence_parallel} x sequence_parallel {sequence_parallel})"
    if widths:
        return f"{problem}; give a stage {either(widths)} GPUs"
    degrees = (n for n in range(1, model.heads + 1) if model.splits_over(n))
    return f"{problem}; set sequence_parallel to {either(degrees)}"


def _check_replica_choices(name: Task, replica: Replica) -> None:
    sharded = replica.sharding not in (None, "none")
    if replica.recompute and name not in TRAINING_TASKS:
        raise InputError(f"is true, but {name} has no backward pass; remove it", "recompute")
    if sharded and name == "rollout":
        raise InputError(f"is {replica.sharding}, but rollout cannot be sharded; remove it", "sharding")
    if replica.sharding == "optimizer" and name not in TRAINING_TASKS:
        raise InputError(f"is optimizer, but {name} has no optimizer; use none or full", "sharding")
    if replica.shard_group is not None and not sharded:
        problem = f"is {replica.shard_group}, but the replica is not sharded; remove it, or set sharding"
        raise InputError(problem, "shard_group")


def _check_tokens(name: Task, replica: Replica, workload: Workload) -> None:
    if replica.tokens is None:
        return
    if name == "rollout":
        raise InputError(
            f"is {replica.tokens:,.0f}, but rollout cannot know lengths ahead; remove it", "tokens"
        )
    longest = workload.longest_tokens
    if not replica.sequences <= round(replica.tokens) <= replica.sequences * longest:
        bounds = f"{replica.sequences:,} to {replica.sequences * longest:,}"
        problem = f"is {replica.tokens:,.0f}, but {replica.sequences:,} sequences have {bounds} tokens"
        raise InputError(f"{problem}; give a total in that range", "tokens")


def _check_shares(task: TaskPlan, workload: Workload) -> None:
    if (sequences := sum(replica.sequences for replica in task.replicas)) != workload.sequences:
        step = f"{workload.sequences} ({workload.prompts_per_step} x {workload.responses_per_prompt})"
        problem = f"their sequences add up to {sequences}, but a step has {step}; make them equal"
        raise InputError(problem, "replicas")
    mean = workload.mean_tokens
    tokens = sum(replica.tokens or replica.sequences * mean for replica in task.replicas)
    if abs(tokens - sequences * mean) > _TOKEN_TOLERANCE * sequences * mean:
        problem = f"their tokens add up to {tokens:,.0f}, but a step has {sequences * mean:,.0f}"
        raise InputError(f"{problem}; make them equal, or leave tokens out", "replicas")


def _check_shard_groups(task: TaskPlan) -> None:
    """Replicas that divide one copy must cut the model alike. Fully sharded ones also run in lockstep."""
    leaders: dict[int | None, tuple[int, dict[str, object]]] = {}
    for index, replica in enumerate(task.replicas):
        if replica.sharding in (None, "none"):
            continue
        layout = _layout(replica)
        leader, expected = leaders.setdefault(replica.shard_group, (index, layout))
        if layout != expected:
            what = next(key for key in layout if layout[key] != expected[key])
            problem = (
                f"has {what} {show(layout[what])}, but shares shards with replicas[{leader}], which has "
                f"{show(expected[what])}; make them alike, or give each its own shard_group"
            )
            raise InputError(problem, f"replicas[{index}]")


def _check_experts(name: Task, task: TaskPlan, model: Model) -> None:
    """Each run of `expert_parallel` replicas divides the experts, in lockstep."""
    if (ways := task.expert_parallel or 1) == 1:
        return
    with within("expert_parallel"):
        if not model.experts:
            raise InputError(f"is {ways}, but {model.name} has no experts; remove it")
        common = math.gcd(model.experts, len(task.replicas))
        if common % ways:
            legal = either([n for n in range(1, common + 1) if common % n == 0])
            problem = (
                f"is {ways}, which must divide {model.experts} experts and {len(task.replicas)} replicas"
            )
            raise InputError(f"{problem}; use {legal}")
    for index, replica in enumerate(task.replicas):
        leader = index - index % ways
        if replica.sharding == "full":
            problem = "is full, which cannot go with expert_parallel; use optimizer or none"
            raise InputError(problem, f"replicas[{index}].sharding")
        if _choices(replica) != _choices(task.replicas[leader]):
            problem = f"divides the experts with replicas[{leader}]; give both the same stages and choices"
            raise InputError(problem, f"replicas[{index}]")


def _choices(replica: Replica) -> object:
    return _layout(replica), replica.micro_batch, replica.recompute, replica.shard_group


def _layout(replica: Replica) -> dict[str, object]:
    lockstep = replica.sharding == "full"
    return {
        "sharding": replica.sharding,
        "stage widths": [len(stage.gpus) for stage in replica.stages],
        "layers": [stage.layers for stage in replica.stages],
        "micro_batch": replica.micro_batch if lockstep else None,
        "recompute": replica.recompute if lockstep else None,
    }


def _check_order(tasks: Mapping[Task, TaskPlan]) -> None:
    orders = {name: task.order for name, task in tasks.items() if task.order is not None}
    owners: dict[int, Task] = {}
    for name, order in orders.items():
        field = f"tasks.{name}.order"
        if (owner := owners.setdefault(order, name)) != name:
            raise InputError(f"is {order}, and so is that of {owner}; give each task its own", field)
        for needed in NEEDS[name]:
            # Rollout runs first in sync whatever its order, and a step ahead in async.
            if needed != "rollout" and orders.get(needed, -1) > order:
                problem = f"is {order}, but {name} needs the output of {needed}, which is {orders[needed]}"
                raise InputError(f"{problem}; put it later", field)
