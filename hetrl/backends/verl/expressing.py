"""A plan as a launch. What verl cannot be told is refused with the reason, and never rounded."""

from collections.abc import Iterator
from typing import Any, NamedTuple

from hetrl.backends.verl.arranging import ROLE_OF, ranks_of, role_of
from hetrl.backends.verl.differences import check_same, check_uniform
from hetrl.backends.verl.gpu_rules import broken_gpu_rules
from hetrl.backends.verl.launch import Batching, Launch, Server
from hetrl.backends.verl.learning import foreign_workload
from hetrl.backends.verl.ranks import placement_of
from hetrl.backends.verl.rules import broken_rules
from hetrl.backends.verl.search.roles import Pins, expert_sizes
from hetrl.backends.verl.search.tuner import Tuner
from hetrl.backends.verl.software import verl_evaluator
from hetrl.completion import is_complete
from hetrl.cost.evaluator import Evaluator
from hetrl.errors import InputError
from hetrl.spec.engines import Engine
from hetrl.spec.model import Model
from hetrl.spec.plan import Plan, TaskPlan, Tasks
from hetrl.spec.workload import Task
from hetrl.verl.placement import Placement


class Expressed(NamedTuple):
    launch: Launch
    placement: Placement
    evaluator: Evaluator  # with the engine that its layout needs
    tasks: Tasks  # with every choice made


def express(plan: Plan) -> Expressed:
    """Choices that the plan leaves out are made as the search would make them. Raises `InputError`."""
    for error in foreign_workload(plan.workload):
        raise InputError(error.problem, f"workload.{error.field}")
    for name, task in plan.tasks.items():
        check_uniform(name, task)
    placement, engine = placement_of(plan), _engine(plan)
    evaluator = verl_evaluator(plan.cluster, plan.workload.model_copy(update={"engine": engine}))
    if not (trial := Tuner(evaluator, _pins(plan, engine == "verl-megatron")).best(placement)):
        raise InputError("an engine's replica crosses regions, and replicas_cross_regions is false", "tasks")
    ranks = ranks_of(evaluator.topology, placement)
    if broken := broken_rules(trial.launch) or broken_gpu_rules(evaluator, trial.launch, ranks):
        raise InputError("\n  ".join(["verl would not start", *broken]), "tasks")
    tasks = trial.tasks()
    check_same(plan.tasks, tasks, evaluator.costs)
    return Expressed(trial.launch, placement, evaluator, tasks)


def _engine(plan: Plan) -> Engine:
    if plan.workload.engine in ("verl-fsdp", "verl-megatron"):
        return plan.workload.engine
    return "verl-megatron" if any(_megatron_traits(plan)) else "verl-fsdp"


def _megatron_traits(plan: Plan) -> Iterator[bool]:
    for task in (task for name, task in plan.tasks.items() if name in ROLE_OF):
        first = task.replicas[0]
        yield len(first.stages) > 1 or len(first.stages[0].gpus) > (task.sequence_parallel or 1)
        yield (task.expert_parallel or 1) > 1 or first.sharding in ("none", "optimizer")


def _pins(plan: Plan, megatron: bool) -> Pins:
    # A plan that spells out all else is from before there was this choice.
    sync = plan.tasks["rollout"].weight_sync or ("full" if is_complete(plan.tasks) else None)
    pins: dict[str, dict[str, Any]] = {"trainer": {"weight_sync": sync}}
    # Training comes last, so that where a model's two tasks disagree, it is the other that is blamed.
    for name, model in plan.workload.models.items():
        task = plan.tasks[name]
        own = _role_pins(name, task, model, megatron) if name in ROLE_OF else _server_pins(task)
        given = {key: value for key, value in own.items() if value is not None}
        pins.setdefault(role_of(plan.workload, name) if name in ROLE_OF else name, {}).update(given)
    for role, scorer in (("actor", "actor_logprob"), ("critic", "critic_value")):
        if role in pins and "offloads_optimizer" in pins[role]:
            pins[role].setdefault("offloads_weights", pins[role]["offloads_optimizer"])
        elif role in pins and scorer in plan.tasks and "offloads_weights" in pins[role]:
            pins[role]["offloads_optimizer"] = pins[role]["offloads_weights"]
    return pins


def _role_pins(name: Task, task: TaskPlan, model: Model, megatron: bool) -> dict[str, Any]:
    first, trains = task.replicas[0], name.endswith("_train")
    width = len(first.stages[0].gpus)
    if not megatron and (len(first.stages) > 1 or width != (task.sequence_parallel or width)):
        remedy = "use verl-megatron, or one stage whose GPUs equal its sequence_parallel"
        raise InputError(f"verl's FSDP has no tensor or pipeline parallelism; {remedy}", f"tasks.{name}")
    sequence = task.sequence_parallel or (1 if megatron else width)
    group = sum(replica.shard_group == first.shard_group for replica in task.replicas)
    batching = first.micro_batch and Batching(sequences=max(r.micro_batch or 1 for r in task.replicas))
    if task.max_tokens:
        batching = Batching(tokens=-(-task.max_tokens // sequence))
    pins = {
        "training" if trains else "scoring": batching,
        "offloads_optimizer" if trains else "offloads_weights": task.offload,
        "tensor": width // sequence,
        "layers": tuple(stage.layers for stage in first.stages) if len(first.stages) > 1 else (),
        "sequence": sequence,
        **expert_sizes(task.expert_parallel or 1, width // sequence, [model]),
        "recompute": first.recompute if trains else None,
        "fused_logits": task.fused_logits,
    }
    if megatron:
        sharded = None if first.sharding is None or not trains else first.sharding != "none"
        return pins | {"distributed_optimizer": sharded, "optimizer_on_cpu": task.optimizer_on_cpu}
    return pins | {
        "shard": group * width if first.sharding == "full" and group < len(task.replicas) else None,
        "weights_on_cpu": None if name == "reference" else task.weights_on_cpu,
        "frozen_bits": 32 if task.weight_bits == 32 else None,
    }


def _server_pins(task: TaskPlan) -> dict[str, Any]:
    sizes = Server(len(task.replicas[0].stages[0].gpus), 0, 0).with_data(task.expert_parallel or 1)
    return {
        **{name: getattr(sizes, name) for name in ("tensor", "data", "expert")},
        "memory_share": task.memory_share,
        "max_sequences": max(replica.micro_batch or 0 for replica in task.replicas) or None,
        "sleeps": task.offload,
    }
