"""Memory where tasks share GPUs: an idle model stays resident, or waits on the host."""

from collections.abc import Collection, Mapping
from typing import NamedTuple

import numpy as np

from hetrl.cost.layer_copies import layer_bytes
from hetrl.cost.layout import Layout
from hetrl.cost.task_cost import TaskCost
from hetrl.cost.topology import Floats, Topology
from hetrl.spec.workload import Task

TRAINER_OF: dict[Task, Task] = {"actor_logprob": "actor_train", "critic_value": "critic_train"}


class MemoryUse(NamedTuple):
    """One task's bytes, by GPU."""

    always: Floats | None
    while_running: Floats  # on top of that, and more than 0 on every GPU that it uses
    on_host: Floats


class Peaks(NamedTuple):
    """Bytes at the fullest moment."""

    gpus: Floats
    hosts: Floats
    gpu_utilization: float  # the highest share of any one GPU
    host_utilization: float

    @property
    def utilization(self) -> float:
        return max(self.gpu_utilization, self.host_utilization)


def offload_seconds(task: Task, layout: Layout) -> float:
    """A frozen model is only loaded. Any other changes at every step, so it is copied back too."""
    return layout.host_copy_seconds * (1 if task in ("reward", "reference") else 2)


def memory_use(task: Task, layouts: Mapping[Task, Layout], offloaded: Collection[Task]) -> MemoryUse:
    held, cost = layouts[task].gpu_bytes, layouts[task].cost
    if cost.software.shares_weights and (shared := _with_one_copy(task, layouts, offloaded)):
        return shared
    if task in offloaded:
        return MemoryUse(None, held.state + held.working, held.on_host + held.state)
    if cost.memory_share:  # an engine that never sleeps keeps its cache too
        return MemoryUse(held.state + held.working, np.sign(held.state), held.on_host)
    return MemoryUse(held.state, held.working, held.on_host)


def is_base_model(task: Task, layouts: Mapping[Task, Layout]) -> bool:
    """Whether it is the reference, and scores with the trainer's own weights, less their adapters."""
    own, trainer = layouts[task], layouts.get("actor_train")
    return (
        task == "reference"
        and trainer is not None
        and trainer.cost.is_frozen
        and own.cost.software.shares_weights
        and np.array_equal(own.gpu_bytes.slice_key, trainer.gpu_bytes.slice_key)
    )


def _with_one_copy(
    task: Task, layouts: Mapping[Task, Layout], offloaded: Collection[Task]
) -> MemoryUse | None:
    """The trainer's `offload` then moves its optimizer, and that of the task which scores its weights."""
    trainer = "actor_train" if is_base_model(task, layouts) else TRAINER_OF.get(task, task)
    if layouts[trainer].cost.kind != "train":
        return None
    scorer = next((other for other in layouts if TRAINER_OF.get(other) == trainer), trainer)
    held, own = layouts[trainer].gpu_bytes, layouts[task].gpu_bytes
    if not np.array_equal(layouts[scorer].gpu_bytes.slice_key, held.slice_key):
        return None
    weights, optimizer = verl_state(layouts[trainer].cost, np.minimum(held.weights, held.state), held.state)
    if task != trainer:
        return MemoryUse(None, own.working + weights * (scorer in offloaded), np.zeros_like(weights))
    always = weights * (scorer not in offloaded) + optimizer * (trainer not in offloaded)
    on_host = held.on_host + np.minimum(held.state, weights + optimizer - always)
    return MemoryUse(always, held.state + held.working - always, on_host)


def verl_state(cost: TaskCost, weights: Floats, state: Floats) -> tuple[Floats, Floats]:
    """What `param_offload` and `optimizer_offload` each move, of a trainer with these weights and `state`.

    Megatron's fp32 gradients stay with its weights. FSDP keeps its weights in fp32 alone.
    """
    fp32 = weights * 4 / cost.value_bytes
    if cost.is_frozen:
        adapters = np.minimum(state, 2 * cost.trained_share * fp32)  # their two moments
        return state - adapters, adapters
    if cost.stack.fp32_gradients:
        return weights + fp32, state - weights
    return np.minimum(fp32, state), np.maximum(0.0, state - weights - fp32 * (cost.value_bytes < 4))


def peaks(
    topology: Topology, layouts: Mapping[Task, Layout], offloaded: Collection[Task], delta: bool = False
) -> Peaks:
    resident, running, on_host = np.zeros((3, len(topology.names)))
    for task in layouts:
        always, while_running, host = memory_use(task, layouts, offloaded)
        on_host += host
        if always is not None:
            resident += always
        np.maximum(running, while_running, out=running)
    gpus = resident + running + topology.reserve * (running > 0)
    hosts = np.bincount(topology.node_of, on_host, len(topology.machines)) + _synced_copies(
        topology, layouts, delta
    )
    return Peaks(
        gpus, hosts, float((gpus / topology.memory).max()), float((hosts / topology.host_memory).max())
    )


def _synced_copies(topology: Topology, layouts: Mapping[Task, Layout], delta: bool) -> Floats:
    """What each host keeps of the actor's weights in order to sync them."""
    if not layouts.keys() >= {"actor_train", "rollout"}:
        return np.zeros(len(topology.machines))
    trainer, rollout, cost = layouts["actor_train"], layouts["rollout"], layouts["actor_train"].cost
    if cost.software.native and (
        delta or cost.is_frozen or cost.staleness > 1 or rollout.mask & topology.spot_mask
    ):
        copies = cost.trained_share * np.minimum(trainer.weight_copies, 1) + np.minimum(
            rollout.weight_copies, 1
        )
        return copies @ layer_bytes(cost)
    last = np.bincount(topology.node_of, delta * trainer.gpu_bytes.weights, len(topology.machines))
    return last.astype(np.float64)


def choose_offload(
    topology: Topology, layouts: Mapping[Task, Layout], given: Mapping[Task, bool], limit: float
) -> frozenset[Task]:
    """Keep resident every model that leaves room for the others, the dearest to offload first."""
    offloaded = {task for task in layouts if given.get(task, True)}
    tasks = list(layouts)
    states = np.array([layout.gpu_bytes.state for layout in layouts.values()])
    working = np.array([layout.gpu_bytes.working for layout in layouts.values()])
    resident = [task not in offloaded for task in tasks]
    # What is free on each GPU while each task runs.
    free = limit * topology.memory - topology.reserve - states[resident].sum(axis=0) - working
    free -= states * np.logical_not(resident)[:, None]
    for index in sorted(range(len(tasks)), key=lambda i: -offload_seconds(tasks[i], layouts[tasks[i]])):
        if tasks[index] in given:
            continue
        after = free - states[index]
        after[index] = free[index]
        if not ((after < 0) & (after < free) & (working > 0)).any():
            free = after
            offloaded.remove(tasks[index])
    return frozenset(offloaded)
