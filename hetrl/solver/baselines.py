"""`uniform` and `split`, each the best of its kind by enumeration."""

import heapq
import math
from collections.abc import Iterator, Mapping
from itertools import chain, product

from hetrl.cost.evaluator import WEIGHT_USERS, Evaluator, Score, Step
from hetrl.cost.layout import Layout
from hetrl.cost.work import Work
from hetrl.solver.budget import Budget
from hetrl.solver.builder import Builder
from hetrl.solver.even import EvenLayouts, Pool, Setup
from hetrl.solver.ideal import ideal_speed
from hetrl.solver.options import best_combination, leeway, likely_starts, sharded_last
from hetrl.solver.savings import Savings
from hetrl.solver.tuning import ROOMS
from hetrl.spec.workload import Task

# `split` tries every number of GPUs of a kind that has up to this many, and half as many numbers of
# a larger one. With over eight kinds it tries fewer, which bounds the pairs.
_SIZES = 32
# How many of its best pairs of pools `split` goes on to refine.
_REFINED = 3
_LONE_CLASSES = 6
_NOTHING = (math.inf, math.inf)


class Baselines:
    """Each offers the steps that it costs to the budget."""

    def __init__(self, evaluator: Evaluator, builder: Builder, budget: Budget) -> None:
        self.evaluator, self.works, self.budget = evaluator, evaluator.works, budget
        self.classes = builder.classes.all
        self._even = EvenLayouts(builder, budget)

    def uniform(self, asynchronous: bool) -> None:
        """Every task on all GPUs."""
        everything = Pool(tuple(range(len(self.classes))), 0, len(self.evaluator.topology.names))
        self._refine(dict.fromkeys(self.works, everything), asynchronous)

    def on_one_class(self, asynchronous: bool) -> None:
        """As `uniform`, on one node and on all nodes of each of the few quickest classes."""
        rollout = self.works["rollout"]
        ranked = sorted(enumerate(self.classes), key=lambda pair: -ideal_speed(rollout, pair[1].site))
        for index, gpu_class in ranked[:_LONE_CLASSES]:
            for size in sorted({gpu_class.site.per_node, gpu_class.size}):
                self._refine(dict.fromkeys(self.works, Pool((index,), 0, size)), asynchronous)

    def split(self, asynchronous: bool) -> None:
        """Rollout on identical GPUs in one region, and the rest on another such set.

        Pairs of pools wait in the order of a lower bound, which is made tighter one task at a time.
        """
        queue = [(self._bound(*pair, 0, asynchronous), 0, pair) for pair in self._pool_pairs()]
        heapq.heapify(queue)
        found: list[tuple[Score, dict[Task, Pool]]] = []
        while queue and queue[0][0] < min((score for score, _ in found), default=_NOTHING):
            (excess, _), exact, pair = heapq.heappop(queue)
            if excess > 1:  # the leanest pair left does not fit, so none does; it shows by how much
                queue.clear()
            elif exact < len(self.works):
                heapq.heappush(queue, (self._bound(*pair, exact + 1, asynchronous), exact + 1, pair))
                continue
            pools = {task: pair[task != "rollout"] for task in self.works}
            if step := self._first_step(pools, asynchronous):
                found.append((step.score, pools))
        for _, pools in sorted(found, key=lambda entry: entry[0])[:_REFINED]:
            self._refine(pools, asynchronous)

    def _bound(self, rollout: Pool, rest: Pool, exact: int, asynchronous: bool) -> Score:
        """With the last `exact` tasks, which are the dearest, at their best setups, and the others ideal."""
        scores = [
            (self._best_score if place < exact else self._floor)(work, rollout if task == "rollout" else rest)
            for place, (task, work) in enumerate(reversed(self.works.items()))
        ]
        generating, others = scores[-1][1], sum(seconds for _, seconds in scores[:-1])
        actor = self.works["rollout"]
        source, target = (self.classes[pool.classes[0]].site.region for pool in (rest, rollout))
        weights = actor.value_bytes * sum(actor.model.layer_parameters)
        moving = weights / self.evaluator.topology.routes[source][target].rate
        seconds = moving + (max(generating, others) if asynchronous else generating + others)
        return max(excess for excess, _ in scores), seconds

    def _floor(self, work: Work, pool: Pool) -> Score:
        speed = max(ideal_speed(work, self.classes[index].site) for index in pool.classes)
        return 0.0, work.sequences / (pool.size * speed)

    def _best_score(self, work: Work, pool: Pool) -> Score:
        return next(iter(self._even.best_setups(work, pool, 0.0).values()), _NOTHING)

    def _pool_pairs(self) -> Iterator[tuple[Pool, Pool]]:
        kinds: dict[tuple[str, int], tuple[int, ...]] = {}
        for index, gpu_class in enumerate(self.classes):
            key = gpu_class.site.gpu_type, gpu_class.site.region
            kinds[key] = (*kinds.get(key, ()), index)
        sizes = {kind: self._sizes(kind, len(kinds)) for kind in kinds.values()}
        for first, second in product(sizes, repeat=2):
            self.budget.check_time()
            total = sizes[first][-1]
            for rollout, rest in product(sizes[first], sizes[second]):
                if first != second:
                    yield Pool(first, 0, rollout), Pool(second, 0, rest)
                elif rollout + rest <= total:
                    yield Pool(first, total - rollout, rollout), Pool(second, 0, rest)
                    if rollout + rest < total and rest % self.classes[first[0]].site.per_node:
                        yield Pool(first, rest, rollout), Pool(second, 0, rest)  # they share a node

    def _sizes(self, kind: tuple[int, ...], kinds: int) -> list[int]:
        total = sum(self.classes[index].size for index in kind)
        most = min(_SIZES if total <= _SIZES else _SIZES // 2, 8 * _SIZES // kinds + 1)
        if total <= most:
            return list(range(1, total + 1))
        grain = math.gcd(self.classes[kind[0]].site.per_node, 1 << (total // most).bit_length())
        step = grain * math.ceil(total / most / grain)
        return [*range(step, total, step), total]

    def _cost(self, layouts: Mapping[Task, Layout], asynchronous: bool) -> Step:
        step = self.evaluator.step(layouts, list(layouts), asynchronous)
        self.budget.offer(step)
        self.budget.check_time()
        return step

    def _first_step(self, pools: Mapping[Task, Pool], asynchronous: bool) -> Step | None:
        """With each task on all of its pool, set up as is best for that task alone."""
        layouts = {}
        for task, work in self.works.items():
            if not (setups := self._even.best_setups(work, pools[task], 0.0)):
                return None
            layouts[task] = self._even.option(work, pools[task], next(iter(setups))).layout
        return self._cost(layouts, asynchronous)

    def _refine(self, pools: Mapping[Task, Pool], asynchronous: bool) -> None:
        """Look for slower layouts that fit together better, or that save an offload or a weight move."""
        first = self._first_step(pools, asynchronous)
        if not first or any(self._best_score(work, pools[task])[0] > 1 for task, work in self.works.items()):
            return
        options = {
            task: [
                [(option.excess, option.layout) for option in found]
                for found in self._even.by_room(work, pools[task], leeway(first, task))
            ]
            for task, work in self.works.items()
        }
        changes = [
            {task: layout}
            for task, by_room in options.items()
            for excess, layout in chain.from_iterable(by_room)
            if excess <= 1
        ]
        for trainer in (task for task in self.works if task in WEIGHT_USERS):
            setups = self._even.best_setups(self.works[trainer], pools[trainer], leeway(first, trainer))
            changes += [self._alike(trainer, setup, pools) for setup in setups]
        best_combination(likely_starts(options), changes, lambda layouts: self._cost(layouts, asynchronous))

    def _alike(self, trainer: Task, setup: Setup, pools: Mapping[Task, Pool]) -> dict[Task, Layout]:
        """A trainer, and those that use its weights on its GPUs, all holding the same whole slices."""
        users = [task for task in WEIGHT_USERS[trainer] if pools.get(task) == pools[trainer]]
        layouts = {}
        for task in (trainer, *users):
            own = setup if task == trainer else setup._replace(savings=Savings())
            options = self._even.options(self.works[task], pools[task], own, ROOMS[0])
            layouts[task] = min((option.layout for option in options), key=sharded_last)
        return layouts
