"""The choices that a plan typed by a person leaves out: the best that fit."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import cache
from itertools import count, product

from hetrl.cost.evaluator import EvaluatedPlan, Evaluator
from hetrl.cost.hardware import Hardware, find_hardware
from hetrl.cost.layout import Layout
from hetrl.cost.plan_tasks import ReplicaChoice, gpu_rows, planned_cost, read_layout, write_task
from hetrl.cost.task_cost import TaskCost
from hetrl.cost.topology import Topology
from hetrl.solver.columns.tuning import Fixed, Tuned, equal_row_runs, shardings, tune
from hetrl.solver.space import task_orders
from hetrl.spec.plan import TaskPlan, Tasks
from hetrl.spec.workload import TRAINING_TASKS, Task

Choices = tuple[ReplicaChoice, ...]
_Option = tuple[float, Layout]  # with its violation

# Shares of a GPU that a task may be held to, besides the limits. They let other models stay resident.
_LEAN_LIMITS = (0.75, 0.55, 0.4, 0.25, 0.1)
# Tasks that are sharded alike sync no weights, and a host is spared only if all of them spare it. No change
# to one task finds either, so each is a start of its own.
_PREFERENCES: tuple[Callable[[_Option], tuple[float, ...]], ...] = (
    lambda own: (own[0],),
    lambda own: (own[0], any(group.config.sharding == "full" for group in own[1].groups)),
    lambda own: (any(group.config.uses_host for group in own[1].groups), own[0]),
)


def is_complete(tasks: Mapping[Task, TaskPlan]) -> bool:
    """Whether they spell out every choice that a solver does."""
    for name, task in tasks.items():
        choices: list[object] = [task.order, task.offload, task.weights_on_cpu]
        choices += [r.micro_batch for r in task.replicas]
        if name != "rollout":
            choices += [task.sequence_parallel, *(r.sharding for r in task.replicas)]
        if name in TRAINING_TASKS:
            choices += [task.optimizer_on_cpu, *(r.recompute for r in task.replicas)]
        if None in choices:
            return False
    return True


def complete(evaluator: Evaluator, tasks: Mapping[Task, TaskPlan]) -> tuple[Tasks, EvaluatedPlan]:
    """The tasks with every choice made, and their step. A choice that is given is never changed."""
    ordinary = _complete(evaluator, tasks, last_resorts=False)
    if not ordinary[1].violation:
        return ordinary
    return min(ordinary, _complete(evaluator, tasks, last_resorts=True), key=lambda own: own[1].violation)


def _complete(
    evaluator: Evaluator, tasks: Mapping[Task, TaskPlan], last_resorts: bool
) -> tuple[Tasks, EvaluatedPlan]:
    choices: dict[Layout, Choices] = {}
    options: dict[Task, list[list[_Option]]] = {}  # for each memory limit
    for name, cost in evaluator.costs.items():
        typed, layouts = TypedTask(evaluator.topology, planned_cost(cost, tasks[name]), tasks[name]), {}
        found = [
            typed.alternatives(limit, last_resorts)
            for limit in (evaluator.memory_limit, *_LEAN_LIMITS, evaluator.hard_memory_limit)
        ]
        for own in dict.fromkeys(own for within in found for _, own in within):
            layouts[own] = read_layout(evaluator.topology, typed.cost, typed.task.replicas, own)
            choices[layouts[own]] = own
        options[name] = [[(violation, layouts[own]) for violation, own in within] for within in found]
    step = _best_combination(evaluator, tasks, options)
    return {
        name: write_task(step, name, tasks[name].replicas, choices[layout])
        for name, layout in step.layouts.items()
    }, step


def _best_combination(
    evaluator: Evaluator, tasks: Mapping[Task, TaskPlan], options: Mapping[Task, list[list[_Option]]]
) -> EvaluatedPlan:
    """From the best of some starts, one task changes at a time until that no longer helps."""
    offload = {name: task.offload for name, task in tasks.items() if task.offload is not None}
    # A plan that spells out all else is from before there was this choice, and ran with full weights.
    sync = tasks["rollout"].weight_sync or ("full" if is_complete(tasks) else None)
    given = sorted((task.order, name) for name, task in tasks.items() if task.order is not None)
    fixed = [name for _, name in given if evaluator.asynchronous or name != "rollout"]
    orders = [order for order in task_orders(evaluator) if [own for own in order if own in fixed] == fixed]

    def best(combinations: Sequence[Sequence[Layout]], orders: Sequence[Sequence[Task]]) -> EvaluatedPlan:
        steps = (
            evaluator.evaluate(dict(zip(options, layouts, strict=True)), order, offload, sync)
            for layouts, order in product(dict.fromkeys(combinations), orders)
        )
        return min(steps, key=lambda step: step.score)

    starts = [
        tuple(min(found, key=lambda own: (*rank(own), own[1].seconds))[1] for found in within)
        for rank in _PREFERENCES
        for within in zip(*options.values(), strict=True)
    ]
    step, before = best(starts, [best(starts[:1], orders).order]), None
    while not before or step.score < before.score:
        before = step
        for task, found in options.items():
            changed = ({**step.layouts, task: layout} for within in found for _, layout in within)
            step = best([tuple(own.values()) for own in (step.layouts, *changed)], [step.order])
    return best([tuple(step.layouts.values())], orders)


class TypedTask:
    """The ways to complete one task."""

    def __init__(self, topology: Topology, cost: TaskCost, task: TaskPlan) -> None:
        self.topology, self.cost, self.task = topology, cost, task
        members: dict[object, list[int]] = {}
        for index, replica in enumerate(task.replicas):
            stages = tuple((len(stage.gpus), stage.layers) for stage in replica.stages)
            members.setdefault((stages, replica.sharding, replica.shard_group), []).append(index)
        # Replicas that cut the model alike could divide one copy of its state.
        self._groups = {
            tuple(own): gpu_rows(topology, [task.replicas[index] for index in own])
            for own in members.values()
        }
        self._hardware = cache(self._find_hardware)

    def alternatives(self, memory_limit: float, last_resorts: bool = False) -> list[tuple[float, Choices]]:
        """With their violations: every group's best sharding, then every group's next, and so on."""
        found = []
        for fixed in dict.fromkeys(self._savings(last_resorts)):
            ranked = [sorted(self._tunings(own, fixed, memory_limit), key=_worst) for own in self._groups]
            for rank in range(max(map(len, ranked))):
                picked = [tunings[min(rank, len(tunings) - 1)] for tunings in ranked]
                found.append((max(map(_worst, picked))[0], self._choices(picked)))
        return found

    def _savings(self, last_resorts: bool) -> Iterator[Fixed]:
        """The ways to save memory that hold for a whole task, with what it says in their place."""
        sizes = {len(stage.gpus) for replica in self.task.replicas for stage in replica.stages}
        trains, ways = self.cost.kind == "train", math.gcd(*sizes)
        said = self.task.model_dump(include=set(Fixed._fields), exclude_none=True)
        if said.get("optimizer_on_cpu") is False and trains:
            said.setdefault("weights_on_cpu", False)  # which would take the optimizer with them
        savings = [Fixed(), Fixed(optimizer_on_cpu=trains)]
        if last_resorts and self.cost.kind != "rollout":
            savings.append(Fixed(optimizer_on_cpu=trains, weights_on_cpu=True))
            if all(self.cost.model.splits_over(size // ways) for size in sizes):
                savings += [own._replace(sequence_parallel=ways) for own in savings]
        return (own._replace(**said) for own in savings)

    def _tunings(self, group: tuple[int, ...], fixed: Fixed, memory_limit: float) -> Iterator[list[Tuned]]:
        """For each sharding, each replica tuned."""
        cost, replicas = self.cost, [self.task.replicas[index] for index in group]
        sizes, layers = zip(*((len(stage.gpus), stage.layers) for stage in replicas[0].stages), strict=True)
        shards = 1 if replicas[0].sharding == "none" else len(group)
        fixed = fixed._replace(layers=layers, sharding=replicas[0].sharding, shard_size=shards)
        for sharding, size in shardings(cost, self.topology, self._groups[group], fixed):
            said = [(replica.micro_batch, replica.recompute) for replica in replicas]
            if sharding == "full":  # in lockstep, what is said of one replica holds for all
                batches, flags = (set(column) - {None} for column in zip(*said, strict=True))
                if len(batches) > 1 or len(flags) > 1:
                    continue
                said = [(min(batches, default=None), min(flags, default=None))] * len(said)
            tuned, sharded = [], fixed._replace(sharding=sharding, shard_size=size)
            lockstep = size if sharding == "full" else fixed.expert_parallel
            for rows, hardware in self._hardware(group, sizes, lockstep):
                most = max(replica.sequences for replica in replicas[rows])
                for micro_batch, recompute in said[rows]:
                    own = sharded._replace(micro_batch=micro_batch, recompute=recompute)
                    best = tune(cost, sizes, hardware, own, most, memory_limit)
                    trimmed = best.config if micro_batch else cost.trimmed(best.config, most)
                    tuned.append(best._replace(config=trimmed))
            yield tuned

    def _find_hardware(
        self, group: tuple[int, ...], sizes: tuple[int, ...], lockstep: int
    ) -> list[tuple[slice, Hardware]]:
        gpus = self._groups[group]
        runs = equal_row_runs(self.topology.class_of[gpus], lockstep)
        return [(rows, find_hardware(self.topology, gpus[rows], sizes, lockstep)) for rows in runs]

    def _choices(self, picked: Sequence[list[Tuned]]) -> Choices:
        choices: dict[int, ReplicaChoice] = {}
        taken = (replica.shard_group for replica in self.task.replicas if replica.shard_group is not None)
        new_groups = count(max(taken, default=-1) + 1)
        for group, tuned in zip(self._groups, picked, strict=True):
            given = shard_group = self.task.replicas[group[0]].shard_group
            for row, (index, (_, _, config)) in enumerate(zip(group, tuned, strict=True)):
                if given is None and config.sharding != "none" and row % config.shard_size == 0:
                    shard_group = next(new_groups)
                choices[index] = ReplicaChoice(config, shard_group)
        return tuple(choices[index] for index in range(len(choices)))


def _worst(tuned: Sequence[Tuned]) -> tuple[float, float]:
    return max(own.violation for own in tuned), max(own.seconds for own in tuned)
