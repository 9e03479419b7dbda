"""Where a plan asks for what verl would not do."""

from collections.abc import Iterator, Mapping
from typing import Any

from hetrl.backends.verl.arranging import ORDER, ROLE_OF
from hetrl.cost.task_cost import TaskCost
from hetrl.errors import InputError
from hetrl.spec.plan import Replica, TaskPlan
from hetrl.spec.wording import show
from hetrl.spec.workload import Task

_HABITS = {
    "offload": "an engine on GPUs of its own never sleeps, and weights that stream are not offloaded as well",
    "weights_on_cpu": "FSDP always streams the reference from the host, and nothing else but a trained model",
    "optimizer_on_cpu": "only Megatron updates on the host without streaming the weights too",
    "sharding": "FSDP shards fully, Megatron only its optimizer, and an engine nothing",
    "shard_group": "FSDP's groups are equal runs of ranks, and Megatron's optimizer has one group",
    "micro_batch": "a role has one size, or one budget of tokens, and an engine what its cache holds",
    "max_tokens": "a budget divides by the sequence_parallel, and the critic has one for both of its passes",
    "stages": "a model is cut one way for all of its passes, and an engine is a run of the trainer's ranks",
    "lora": "only `lora` in the workload gives adapters, and those are the actor's",
    "weight_bits": "frozen weights are held in 16 bits, or by FSDP in 32, and FP8 is `rollout_precision`",
    "weight_sync": "a delta is for a bf16 rollout on GPUs of its own, with no LoRA or expert parallelism",
}
_TASK_CHOICES = [key for key in TaskPlan.model_fields if key not in ("order", "replicas")]


def check_uniform(name: Task, task: TaskPlan) -> None:
    """verl has one setting for each role, and deals the batch out evenly."""
    first, shares = task.replicas[0], [replica.sequences for replica in task.replicas]
    for problem in _irregularities(name, task, first, shares):
        raise InputError(problem, f"tasks.{name}")


def _irregularities(name: Task, task: TaskPlan, first: Replica, shares: list[int]) -> Iterator[str]:
    if max(shares) - min(shares) > 1 or any(replica.tokens for replica in task.replicas):
        yield f"it has uneven shares ({min(shares):,} to {max(shares):,} sequences), and verl's are even"
    for index, replica in enumerate(task.replicas):
        if _cut(replica) != _cut(first):
            yield f"replicas 0 and {index} differ in their stages' GPUs or layers, and verl's are all alike"
    if len({len(stage.gpus) for stage in first.stages}) > 1:
        yield "its stages have different numbers of GPUs, and verl's have one TP"
    if name not in ROLE_OF and len(first.stages) > 1:
        yield "it is a pipeline, and verl's inference engines have one stage"


def _cut(replica: Replica) -> list[tuple[int, int]]:
    return [(len(stage.gpus), stage.layers) for stage in replica.stages]


def check_same(
    given: Mapping[Task, TaskPlan], run: Mapping[Task, TaskPlan], costs: Mapping[Task, TaskCost]
) -> None:
    """Every choice that is `given` must be the one that would be `run`."""
    for name, cost in costs.items():
        for key, field, asked, done in _pairs(given[name], run[name], cost):
            if asked is not None and (asked or None) != (done or None):
                habit = f": {_HABITS[key]}" if key in _HABITS else ""
                change = f"is {show(asked)}, but verl would make it {show(done or False)}"
                if key in ("stages", "shard_group"):
                    change = f"verl would make it {show(done) if key == 'stages' and done else 'otherwise'}"
                raise InputError(change + habit, f"tasks.{name}.{field}")
    ordered = [
        name for name in ORDER if name in given and name != "rollout" and given[name].order is not None
    ]
    if ordered != sorted(ordered, key=lambda name: given[name].order or 0):
        raise InputError(f"verl runs them in this order: {', '.join(ordered)}", "tasks")


def _members(replica: Replica) -> str:
    """Within a stage, the order of GPUs makes no difference."""
    return " | ".join(f"{stage.layers} layers on {' '.join(sorted(stage.gpus))}" for stage in replica.stages)


def _pairs(given: TaskPlan, run: TaskPlan, cost: TaskCost) -> Iterator[tuple[str, str, Any, Any]]:
    """Each choice with its path, as it is asked for and as it would be. Replicas may be in any order."""
    twins = {gpu: replica for replica in run.replicas for stage in replica.stages for gpu in stage.gpus}
    mates: dict[int | None, int | None] = {}
    for index, replica in enumerate(given.replicas):
        twin, path = twins.get(replica.stages[0].gpus[0]), f"replicas[{index}]."
        yield "stages", f"{path}stages", _members(replica), twin and _members(twin)
        assert twin
        alone = len(run.replicas) == 1 and (run.sequence_parallel or 1) == 1  # then sharding divides nothing
        most = max(replica.sequences, cost.at_once(replica.sequences))
        asked, done = (own.micro_batch and min(own.micro_batch, most) for own in (replica, twin))
        yield "micro_batch", f"{path}micro_batch", asked, done
        yield "recompute", f"{path}recompute", replica.recompute, twin.recompute
        if not alone:
            yield "sharding", f"{path}sharding", replica.sharding, twin.sharding or "none"
        if replica.sharding not in (None, "none") and not alone:
            expected = mates.setdefault(replica.shard_group, twin.shard_group)
            distinct = len(set(mates.values())) == len(mates)
            yield "shard_group", f"{path}shard_group", True, distinct and twin.shard_group == expected
    for key in _TASK_CHOICES:
        asked, done = getattr(given, key), getattr(run, key)
        yield key, key, asked, (done or 1) if key.endswith("_parallel") else done
