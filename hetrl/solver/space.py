"""The search space, which both solvers and every baseline search.

- A **cell** is a set of GPUs that is given out whole, and a **footprint** is a set of cells.
- A **unit** is the tasks that an engine places together: one task, or all those of one of verl's pools.
- A **column** is a unit's layouts on a footprint. An engine's rules build a few **variants** of each.
- A **candidate** is a column for each unit, and an order of the tasks. The evaluator scores it.
- A **violation** is of memory: 0 within the limits, 1 if it barely fits, and more if it does not fit.

A backend subclasses `Space` to give its units and to build its columns.
"""

from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Hashable, Iterator, Mapping, Sequence
from functools import cache, cached_property, lru_cache
from itertools import accumulate, permutations, product
from operator import or_
from typing import Literal, NamedTuple

import numpy as np

from hetrl.cost.constraints import allowed_gpus
from hetrl.cost.evaluator import EvaluatedPlan, Evaluator
from hetrl.cost.layout import Layout
from hetrl.cost.plan_tasks import write_tasks
from hetrl.cost.price import price_per_second
from hetrl.cost.residency import offload_seconds
from hetrl.cost.schedule import Predecessors, ancestors, makespan
from hetrl.cost.topology import indexes_of
from hetrl.solver.budget import Budget
from hetrl.solver.cells import Inventory, ideal_rate, union
from hetrl.solver.goal import Bound, Goal
from hetrl.spec.plan import Tasks
from hetrl.spec.wording import counted
from hetrl.spec.workload import NEEDS, TRAINING_TASKS, Task

Unit = tuple[Task, ...]

Style = Literal["free", "regular", "even"]
"""In a `free` layout replicas may differ, and GPUs may idle. `regular` has one DP, PP and TP size on all GPUs
of a footprint. `even` also divides the batch and the layers evenly."""


class Placement(NamedTuple):
    """The name of a column."""

    unit: Unit
    footprint: int
    variant: Hashable


class Candidate(NamedTuple):
    placements: tuple[Placement, ...]
    order: tuple[Task, ...]

    @property
    def units(self) -> list[Unit]:
        return [own.unit for own in self.placements]

    @property
    def footprints(self) -> list[int]:
        return [own.footprint for own in self.placements]


class TaskSummary(NamedTuple):
    task: Task
    gpus: int
    seconds: float
    seconds_if_offloaded: float  # the same, where the column has settled that


class Column:
    """Its layouts are large on a large cluster, so only a summary of them is kept here."""

    def __init__(
        self,
        placement: Placement,
        layouts: Mapping[Task, Layout],
        violation: float,
        offload: Mapping[Task, bool] | None = None,
    ) -> None:
        """The evaluator chooses whether to offload each task that `offload` leaves out."""
        self.placement, self.violation, self.offload = placement, violation, offload or {}
        self.host_utilization = sum(own.host_bytes / own.topology.host_memory for own in layouts.values())
        self.tasks = []
        for task, layout in layouts.items():
            resident, offloaded = (
                layout.seconds + offload_seconds(task, layout) * self.offload.get(task, choice)
                for choice in (False, True)
            )
            self.tasks.append(TaskSummary(task, layout.mask, resident, offloaded))


BuiltColumn = tuple[Column, Mapping[Task, Layout]]


class Solution(NamedTuple):
    """A candidate that has been evaluated."""

    loss: float
    step: EvaluatedPlan
    candidate: Candidate
    space: "Space"


class Space(ABC):
    exclusive = False  # whether units must have disjoint footprints
    fixed_order: tuple[Task, ...] | None = None
    effort = 1.0  # that the hybrid search needs for it

    def __init__(
        self, evaluator: Evaluator, budget: Budget, max_stages: int, inventory: Inventory | None = None
    ) -> None:
        self.evaluator, self.budget, self.max_stages = evaluator, budget, max_stages
        self.allowed = allowed_gpus(evaluator)
        self.inventory = inventory or Inventory(evaluator, list(self.allowed.values()))
        self.price = lru_cache(16384)(self._price)
        self.task_lower_bound = lru_cache(65536)(self._task_lower_bound)
        self.compute_fraction, self._step_lower_bound = (
            lru_cache(16384)(self._compute_fraction),
            lru_cache(1024)(self._find_step_lower_bound),
        )
        self.symmetry_weight = cache(self._symmetry_weight)
        self.usable = cache(self._usable)
        self._columns: dict[Placement, Column | None] = {}
        self._built = lru_cache(4 * evaluator.topology.cache_size)(self.build)

    @property
    @abstractmethod
    def groupings(self) -> Sequence[tuple[Unit, ...]]:
        """The ways to divide the tasks into units."""

    @abstractmethod
    def variants(self, unit: Unit, style: Style) -> Sequence[Hashable]:
        """The first is quick to build, and nearly the fastest."""

    @abstractmethod
    def build(self, placement: Placement) -> BuiltColumn | None:
        """None if the engine's rules give no layout there. It may leave GPUs of the footprint idle."""

    def aligned(self, receiver: Unit, trainer: Placement) -> Placement | None:
        """The column of a unit that holds its weights just as their trainer does, and so needs no sync."""
        return None

    def is_aligned(self, placement: Placement) -> bool:
        """Such a column goes only with a trainer on the same footprint."""
        return False

    def low_memory_variants(self, unit: Unit, style: Style) -> Sequence[Hashable]:
        """Those to try for all units at once where memory is short, as many for each unit."""
        return ()

    def variant_after_move(self, placement: Placement, style: Style) -> Hashable:
        """The variant that a unit has once it has moved to another footprint."""
        return placement.variant

    def with_local_search(self, placement: Placement) -> Placement:
        """The variant that is slow to build, and may be some percent faster."""
        return placement

    def shortened(self, placement: Placement, stages: int) -> Placement | None:
        """The column on the same footprint with fewer than so many stages."""
        return None

    def cells(self, mixed: bool = True) -> list[int]:
        return self.inventory.cells(mixed)

    def accepts(self, solution: Solution) -> bool:
        """For any rule of the engine's that only a whole plan can break."""
        return True

    def why_none(self, solver: str) -> str:
        """Where a solver has no plan at all, and the engine has a reason of its own."""
        return ""

    def write(self, solution: Solution) -> Tasks:
        return write_tasks(solution.step)

    def column(self, placement: Placement) -> Column | None:
        if placement not in self._columns:
            self.budget.check()
            built = self._built(placement)
            self._columns[placement] = built and built[0]
        return self._columns[placement]

    def layouts(self, placement: Placement) -> Mapping[Task, Layout]:
        built = self._built(placement)
        assert built
        return built[1]

    @cached_property
    def orders(self) -> list[tuple[Task, ...]]:
        """All that have each task after those that it needs."""
        return [self.fixed_order] if self.fixed_order else list(task_orders(self.evaluator))

    @cached_property
    def partial_orders(self) -> list[dict[Task, set[Task]]]:
        """For each order, the tasks that end before each starts, even if no two share a GPU."""
        apart = {task: 1 << bit for bit, task in enumerate(self.evaluator.costs)}
        return [ancestors(self.evaluator.predecessors(order, apart)) for order in self.orders]

    @cached_property
    def precedences(self) -> Predecessors:
        """For each task, all that end before it starts in every plan."""
        order, partial = self.orders[0], self.partial_orders
        return {b: [a for a in order if all(a in earlier[b] for earlier in partial)] for b in order}

    def take_turns(self, a: Task, b: Task) -> bool:
        """Whether one ends before the other starts in every plan."""
        return all(a in earlier[b] or b in earlier[a] for earlier in self.partial_orders)

    def evaluate(self, candidate: Candidate, goal: Goal, exact: bool = False) -> Solution | None:
        """None if it is no plan. With `exact`, it costs what it will when it is read from its file."""
        layouts: dict[Task, Layout] = {}
        offload: dict[Task, bool] = {}
        for placement in candidate.placements:
            if not (column := self.column(placement)):
                return None
            layouts.update(self.exact_layouts(placement) if exact else self.layouts(placement))
            offload.update(column.offload)
        layouts = {task: layouts[task] for task in self.evaluator.costs}
        step = self.evaluator.evaluate(layouts, candidate.order, offload)
        solution = Solution(goal.loss_of(step), step, candidate, self)
        return solution if self.accepts(solution) else None

    def exact_layouts(self, placement: Placement) -> Mapping[Task, Layout]:
        """As costed from a plan file. Merged GPU classes, which may be thousands, cost as their slowest."""
        layouts = self.layouts(placement)
        return (
            layouts
            if self.inventory.merges_similar_gpus
            else {task: own.exact for task, own in layouts.items()}
        )

    def placements(self, unit: Unit) -> Iterator[Placement]:
        """Every column of a unit that a proof is about. On a large cluster a footprint has only its first."""
        for footprint in self.footprints(unit):
            for style in self.styles(unit, footprint):
                variants = self.variants(unit, style)[: 1 if self.inventory.is_large else None]
                yield from (Placement(unit, footprint, variant) for variant in variants)

    def styles(self, unit: Unit, footprint: int) -> Sequence[Style]:
        """Of the columns that a proof is about."""
        return ["free"]

    def footprints(self, unit: Unit) -> list[int]:
        """Of cells that are interchangeable, the actor's trainer takes the first."""
        options: list[Sequence[int]] = [(0, cell) for cell in self.cells()]
        if "actor_train" in unit:
            options = [[0, *accumulate(cells, or_)] for cells in self.symmetry_classes]
        masks = dict.fromkeys(union(cells) & self.usable(unit) for cells in product(*options))
        return list(filter(None, masks))

    @cached_property
    def symmetry_classes(self) -> list[list[int]]:
        """The cells, in sets of interchangeable ones: like nodes at one price, or like parts of a node."""
        topology, found = self.evaluator.topology, defaultdict(list)
        for cell in self.cells():
            pool, *others = self.inventory.pools(cell)
            node = int(topology.node_of[pool.gpus[0, 0]])
            is_whole = pool.gpus.shape[1] == topology.gpu_counts[node]
            traits = self.inventory.kind_of[pool.gpus[0, 0]], pool.gpus.shape, self.price(cell)
            is_alone = others or (len(pool.gpus) > 1 and not is_whole)
            found[cell if is_alone else (*traits, None if is_whole else node)].append(cell)
        return list(found.values())

    def _symmetry_weight(self, unit: Unit) -> int:
        """Of interchangeable cells, each has units with at least as high a sum of these as the next."""
        tasks = sorted(self.evaluator.costs, key=lambda task: (task == "actor_train", task in TRAINING_TASKS))
        return sum(1 << tasks.index(task) for task in unit)

    @cached_property
    def is_coarse(self) -> bool:
        """Whether a cell has several nodes or kinds. The hybrid search then moves parts of cells too."""
        return any(sum(len(pool.gpus) for pool in self.inventory.pools(cell)) > 1 for cell in self.cells())

    def bound(self, value: float, violation: float, goal: Goal) -> Bound:
        """With the words for the plans that it is about."""
        sizes = f"{counted(len(self.cells()), 'cell')}, at most {counted(self.max_stages, 'stage')}"
        limited = ", within `max_step_seconds`" * bool(goal.objective == "cost" and goal.max_step_seconds)
        plans = f"every plan of the {self.evaluator.workload.engine} search space ({sizes})"
        fits = "yes or marginal" if violation else "yes"
        return Bound(value, violation, f"{plans} whose `fits` is {fits}{limited}")

    def step_lower_bound(self, placement: Placement) -> float:
        """Of any plan that has the column, without building it."""
        unit, footprint, _ = placement
        return self._step_lower_bound(
            footprint, *((task, self.task_lower_bound(task, footprint)) for task in unit)
        )

    def _usable(self, unit: Unit) -> int:
        """The GPUs that the constraints allow all of its tasks."""
        return self.inventory.usable & ~union(~self.allowed[task] for task in unit)

    def _task_lower_bound(self, task: Task, footprint: int) -> float:
        """No column of the task on the footprint is any quicker."""
        cost = self.evaluator.costs[task]
        return cost.sequences / ideal_rate(cost, self.inventory.pools(footprint))

    def _find_step_lower_bound(self, footprint: int, *times: tuple[Task, float]) -> float:
        """Of any plan in which these tasks take so long on the footprint."""
        evaluator, usable = self.evaluator, self.inventory.usable
        seconds = {task: self.task_lower_bound(task, usable) for task in evaluator.costs} | dict(times)
        # All of the work must fit in the step, even if each other task has the cells that suit it best.
        cells = self.cells()
        work = {
            task: min(self.task_lower_bound(task, own) * self.compute_fraction(own) for own in cells)
            for task in seconds
        }
        work |= {task: own * self.compute_fraction(footprint) for task, own in times if footprint}
        return max(makespan(self.precedences, seconds), sum(work.values())) + evaluator.other_seconds

    def _compute_fraction(self, gpus: int) -> float:
        """Of the cluster's speed at training."""
        whole, own = (self.task_lower_bound("actor_train", mask) for mask in (self.inventory.usable, gpus))
        return whole / own

    def _price(self, gpus: int) -> float:
        """Of a second on their nodes."""
        topology = self.evaluator.topology
        nodes = np.unique(topology.node_of[indexes_of(gpus)]).tolist()
        return price_per_second(topology.machines[node] for node in nodes) or 0.0


def task_orders(evaluator: Evaluator) -> Iterator[tuple[Task, ...]]:
    """In async mode no task needs rollout, so it may come anywhere."""
    others = [task for task in evaluator.costs if task != "rollout"]
    for order in permutations(others):
        if not any(later in NEEDS[task] for place, task in enumerate(order) for later in order[place:]):
            for place in range(len(order) + 1 if evaluator.asynchronous else 1):
                yield *order[:place], "rollout", *order[place:]
