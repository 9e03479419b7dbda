"""The choices that a plan typed by a person leaves out: the best that fit."""

from collections.abc import Iterator, Mapping, Sequence
from itertools import pairwise, permutations

from hetrl.cost.evaluator import Evaluator, Step
from hetrl.cost.layout import Layout
from hetrl.cost.reading import planned_work, read_layout
from hetrl.solver.families import Choices, Families
from hetrl.solver.options import best_combination, likely_starts
from hetrl.solver.tuning import ROOMS
from hetrl.solver.writing import write_task
from hetrl.spec.plan import TaskPlan
from hetrl.spec.workload import NEEDS, TRAINING_TASKS, Task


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


def complete(evaluator: Evaluator, tasks: Mapping[Task, TaskPlan]) -> tuple[dict[Task, TaskPlan], Step]:
    """The tasks with every choice made, and their step. A choice that is given is never changed."""
    ordinary = _complete(evaluator, tasks, desperate=False)
    if ordinary[1].fits == "yes":
        return ordinary
    return min(ordinary, _complete(evaluator, tasks, desperate=True), key=lambda found: found[1].score[0])


def _complete(
    evaluator: Evaluator, tasks: Mapping[Task, TaskPlan], desperate: bool
) -> tuple[dict[Task, TaskPlan], Step]:
    topology, asynchronous = evaluator.topology, evaluator.workload.mode == "async"
    offload = {name: task.offload for name, task in tasks.items() if task.offload is not None}
    orders = list(_orders(tasks, asynchronous))
    layouts: dict[Task, dict[Choices, Layout]] = {}
    options: dict[Task, list[list[tuple[float, Layout]]]] = {}
    for name, task in ((name, tasks[name]) for name in evaluator.works):
        work = planned_work(evaluator.works[name], task)
        families = Families(topology, work, task)
        by_room = [families.alternatives(room, desperate) for room in ROOMS]
        distinct = dict.fromkeys(choices for found in by_room for _, choices in found)
        layouts[name] = {choices: read_layout(topology, work, task.replicas, choices) for choices in distinct}
        options[name] = [[(excess, layouts[name][choices]) for excess, choices in found] for found in by_room]
    starts = likely_starts(options)

    def best_order(chosen: Mapping[Task, Layout]) -> Step:
        return min(
            (evaluator.step(chosen, order, asynchronous, offload) for order in orders), key=lambda s: s.score
        )

    order = best_order(starts[0]).order
    changes = [{name: layout} for name, found in layouts.items() for layout in found.values()]
    chosen = best_combination(
        starts, changes, lambda chosen: evaluator.step(chosen, order, asynchronous, offload)
    )
    step = best_order(chosen.layouts)
    written = {}
    for name, layout in step.layouts.items():
        choices = next(choices for choices, option in layouts[name].items() if option is layout)
        written[name] = write_task(step, name, tasks[name].replicas, choices)
    return written, step


def _orders(tasks: Mapping[Task, TaskPlan], asynchronous: bool) -> Iterator[Sequence[Task]]:
    """Every order that keeps to the given one and has each task after those that it needs."""
    given = sorted((task.order, name) for name, task in tasks.items() if task.order is not None)
    fixed = [name for _, name in given if asynchronous or name != "rollout"]
    before = [(need, name) for name in tasks for need in NEEDS[name] if need in tasks]
    before = [pair for pair in before if not asynchronous or pair[0] != "rollout"]
    before += pairwise(fixed)
    for order in permutations(name for name in NEEDS if name in tasks):
        if all(order.index(first) < order.index(second) for first, second in before):
            yield order
