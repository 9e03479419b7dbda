"""Times that no step can beat, whichever way its drafts are finished."""

from collections.abc import Mapping
from functools import cache
from itertools import combinations, permutations

from all_outlines import Numbers, subsets
from hetrl.cost.evaluator import WEIGHT_USERS, Evaluator
from hetrl.cost.transfers import batch_seconds, weight_seconds
from hetrl.spec.workload import NEEDS, Task
from task_drafts import Draft, Level

Drafts = Mapping[Task, Draft]
Order = tuple[Task, ...]


class Bounds:
    """Each takes `seconds`, which is the least that each task may take."""

    def __init__(self, evaluator: Evaluator) -> None:
        self.evaluator, self.tasks = evaluator, tuple(evaluator.works)
        self.asynchronous = evaluator.workload.mode == "async"
        self.needs = {
            task: [n for n in NEEDS[task] if n in self.tasks and not (self.asynchronous and n == "rollout")]
            for task in self.tasks
        }
        self._legal = [order for order in permutations(self.tasks) if self._is_legal(order)]
        self._orders, self._chains = cache(self._find_orders), cache(self._find_chains)
        self._move = cache(self._move_seconds)
        self._delays: dict[tuple[Task, int, int], float] = {}

    def may_end_by(self, drafts: Drafts, seconds: Mapping[Task, float], deadline: float) -> bool:
        """A step is its tasks, then its weight moves, then the rest, so their bounds add up."""
        left, chain = deadline - self.evaluator.other_seconds, self.longest_chain(drafts, seconds)
        if chain >= left:  # which spares the dearer bounds
            return False
        left -= self._moves(drafts)
        if chain >= left or any(draft.level < Level.GPUS for draft in drafts.values()):
            return chain < left
        return any(self._finish(drafts, seconds, order) < left for order in self.orders(drafts))

    def orders(self, drafts: Drafts) -> list[Order]:
        return self._orders(tuple(drafts[task].mask for task in self.tasks))

    def _is_legal(self, order: Order) -> bool:
        """Symmetry: in sync mode rollout runs first whatever its place, so it is listed first."""
        return all(need in order[:place] for place, task in enumerate(order) for need in self.needs[task])

    def _find_orders(self, masks: Numbers) -> list[Order]:
        """Symmetry: two legal orders are the same if they agree on all tasks that share a GPU."""
        mask = dict(zip(self.tasks, masks, strict=True))
        sharing = [(a, b) for a, b in combinations(self.tasks, 2) if mask[a] & mask[b]]
        return list({tuple(o.index(a) < o.index(b) for a, b in sharing): o for o in self._legal}.values())

    def longest_chain(self, drafts: Drafts, seconds: Mapping[Task, float]) -> float:
        """Bound: tasks of which no two can overlap take the sum of their times."""
        chains = self._chains(tuple(drafts[task].mask for task in self.tasks))
        return max(sum(seconds[task] for task in chain) for chain in chains)

    def _find_chains(self, masks: Numbers) -> list[list[Task]]:
        tasks, indexes = self.tasks, tuple(range(len(self.tasks)))
        apart = {
            (a, b)
            for a, b in combinations(indexes, 2)
            if masks[a] & masks[b] or tasks[a] in self.needs[tasks[b]] or tasks[b] in self.needs[tasks[a]]
        }
        chains = [set(chain) for chain in subsets(indexes) if apart.issuperset(combinations(chain, 2))]
        return [[tasks[i] for i in chain] for chain in chains if not any(chain < other for other in chains)]

    def _finish(self, drafts: Drafts, seconds: Mapping[Task, float], order: Order) -> float:
        """Bound: each task waits for its inputs to arrive and its GPUs to be free."""
        ends: dict[Task, float] = {}
        for task in order:
            waits = [end for other, end in ends.items() if drafts[other].mask & drafts[task].mask]
            waits += [ends[need] + self._delay(drafts[need], drafts[task]) for need in self.needs[task]]
            ends[task] = max(waits, default=0.0) + seconds[task]
        if self.asynchronous:  # the next step's batch must be delivered in this one
            readers = (drafts[task] for task in order if task != "rollout")
            ends["rollout"] += max(self._delay(drafts["rollout"], reader) for reader in readers)
        return max(ends.values())

    def _delay(self, source: Draft, reader: Draft) -> float:
        """It depends on the GPUs of the two, and on none of their other choices."""
        key = source.task, source.mask, reader.mask
        if key not in self._delays:
            self._delays[key] = batch_seconds(source.layout, reader.layout)
        return self._delays[key]

    def _moves(self, drafts: Drafts) -> float:
        """A weight move depends on outlines, and on no later choice."""
        return sum(
            self._move(
                *(drafts[task].outlined or drafts[task] for task in (trainer, *users) if task in drafts)
            )
            for trainer, users in WEIGHT_USERS.items()
            if trainer in drafts
        )

    def _move_seconds(self, trainer: Draft, *users: Draft) -> float:
        known = [user.layout for user in users if min(trainer.level, user.level) >= Level.OUTLINE]
        # Bound: more users cannot shorten a move, unless one in a third region relays it round a slow link.
        if known and (len(known) == len(users) or len(self.evaluator.topology.regions) < 3):
            return max(weight_seconds(trainer.layout, known), self._fixed_seconds(trainer, *users))
        return self._fixed_seconds(trainer, *users)

    def _fixed_seconds(self, trainer: Draft, *users: Draft) -> float:
        """Bound: a user's GPU that the trainer lacks must be sent weights, at a fixed cost a layer."""
        if trainer.level < Level.GPUS or not any(user.mask & ~trainer.mask for user in users):
            return 0.0
        work, corrections = self.evaluator.works[trainer.task], self.evaluator.topology.cluster.corrections
        factor = (corrections and corrections.weight_move) or 1.0
        return factor * work.model.layers * work.constants["weight_move_layer_seconds"]
