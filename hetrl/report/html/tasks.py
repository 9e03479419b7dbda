"""How each task is divided: its replicas, with those that are alike folded together."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from hetrl.report.devices import Device, devices_of
from hetrl.report.names import DASH, gpu_ranges
from hetrl.report.placement import degrees
from hetrl.spec.plan import Plan, Replica, TaskPlan
from hetrl.spec.workload import TASKS, Task

_SHARDING = {"optimizer": "optimizer sharded", "full": "fully sharded"}


class Stages(NamedTuple):
    """The same stage of several replicas."""

    layers: int
    width: int
    gpus: list[str]


class Replicas(NamedTuple):
    number: int
    sequences: str
    micro_batch: str
    choices: str
    stages: list[Stages]


class TaskRow(NamedTuple):
    name: Task
    gpus: int
    degrees: str
    types: list[tuple[str, int]]
    regions: int
    choices: str
    replicas: list[Replicas]


def tasks(plan: Plan) -> list[TaskRow]:
    devices = devices_of(plan.cluster)
    return [_row(name, plan.tasks[name], devices) for name in TASKS if name in plan.tasks]


def _row(name: Task, task: TaskPlan, devices: Mapping[str, Device]) -> TaskRow:
    used = [devices[gpu] for replica in task.replicas for stage in replica.stages for gpu in stage.gpus]
    alike: dict[object, list[Replica]] = {}
    for replica in task.replicas:
        shape = tuple((s.layers, len(s.gpus), devices[s.gpus[0]].gpu.name) for s in replica.stages)
        alike.setdefault((shape, replica.recompute, replica.sharding), []).append(replica)
    return TaskRow(
        name,
        len(used),
        degrees(task),
        Counter(device.gpu.name for device in used).most_common(),
        len({device.machine.region for device in used}),
        ", ".join(_choices(task)),
        list(map(_folded, alike.values())),
    )


def _choices(task: TaskPlan) -> Iterator[str]:
    flags = {
        "on the host when idle": task.offload,
        "resident": not (task.offload or task.weights_on_cpu),
        "optimizer on the CPU": task.optimizer_on_cpu,
        "weights streamed from the host": task.weights_on_cpu,
        f"experts split {task.expert_parallel} ways": (task.expert_parallel or 1) > 1,
        "gets deltas of the weights": task.weight_sync == "delta",
        "fused logits": task.fused_logits,
        "LoRA": task.lora,
        f"up to {task.max_tokens or 0:,} tokens a micro-batch": task.max_tokens,
        f"takes {task.memory_share or 0:.0%} of each GPU": task.memory_share,
    }
    yield from (words for words, applies in flags.items() if applies)


def _folded(replicas: Sequence[Replica]) -> Replicas:
    first = replicas[0]
    choices = "recomputes" if first.recompute else None, _SHARDING.get(first.sharding or "")
    return Replicas(
        len(replicas),
        _between([replica.sequences for replica in replicas]),
        _between([replica.micro_batch or 1 for replica in replicas]),
        ", ".join(filter(None, choices)),
        [
            Stages(same[0].layers, len(same[0].gpus), gpu_ranges(gpu for stage in same for gpu in stage.gpus))
            for same in zip(*(replica.stages for replica in replicas), strict=True)
        ],
    )


def _between(values: Sequence[int]) -> str:
    return DASH.join(f"{value:,}" for value in dict.fromkeys([min(values), max(values)]))
