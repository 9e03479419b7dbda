"""`hybrid` for the lowest price: brief searches on promising purchases, and full ones on the best."""

import math
from collections.abc import Iterator
from contextlib import contextmanager

from hetrl.cost.evaluator import Step
from hetrl.cost.price import used_nodes
from hetrl.cost.reading import read_step
from hetrl.solver.budget import Budget
from hetrl.solver.cheapest.purchases import Market, Purchase
from hetrl.solver.goal import Goal
from hetrl.solver.solve import Phases
from hetrl.solver.writing import finish, write_tasks

_BRIEF_SEARCHES, _BRIEF_EFFORT = 24, 0.2
_FULL_SEARCHES = 2
# A brief search may end this share above a full one; and a purchase with no node in common with any that
# was searched is hoped to make this share more of its speed.
_BRIEF_LOSS, _HOPE = 0.02, 0.3


class Shopper:
    def __init__(self, market: Market, budget: Budget, goal: Goal, seed: int) -> None:
        self.market, self.budget, self.goal, self.seed = market, budget, goal, seed
        self.steps: dict[Purchase, Step] = {}  # the quickest on each, on the whole cluster's evaluator

    @property
    def best(self) -> Step | None:
        return min(self.steps.values(), key=self.goal.score, default=None)

    def run(self) -> None:
        """The whole cluster first, so that the result is never dearer than the quickest plan."""
        market = self.market
        with self.searching(market.everything, 0.4) as budget:
            Phases(market.whole, budget, self.seed).hybrid()
        if not self.best or self.best.fits == "no":
            return
        waiting, tried = set(market.likely()), {market.everything}
        for done in range(_BRIEF_SEARCHES):
            assert self.best
            used = market.of(used_nodes(self.best))
            waiting = (waiting | {used, *market.near(used)}) - tried
            if self.budget.out_of_time or not (purchase := self._most_promising(waiting)):
                break
            tried.add(purchase)
            with self.searching(purchase, 3 / (_BRIEF_SEARCHES - done + 6)) as budget:
                phases = Phases(market.evaluator(purchase), budget, self.seed)
                if phases.first_fit():
                    phases.brief(_BRIEF_EFFORT)
        for purchase in self._finalists():
            if not self.budget.out_of_time:
                with self.searching(purchase, 0.6) as budget:
                    Phases(market.evaluator(purchase), budget, self.seed).hybrid()

    @contextmanager
    def searching(self, purchase: Purchase, time_share: float) -> Iterator[Budget]:
        """However the search ends, its best step is kept."""
        evaluator, whole = self.market.evaluator(purchase), self.market.whole
        budget = self.budget.part(time_share)
        try:
            yield budget
        finally:
            self.budget.absorb(budget)
            found = [finish(evaluator, step) for step in budget.finalists.values()]
            if best := min(found, key=lambda pair: pair[1].score, default=None):
                step = read_step(whole, write_tasks(best[0]))
                self.steps[purchase] = min(self.steps.get(purchase, step), step, key=lambda step: step.score)

    def _most_promising(self, purchases: set[Purchase]) -> Purchase | None:
        assert self.best
        to_beat = self.goal.value(self.best) if self.goal.allows(self.best) else math.inf
        hopes = {purchase: self._hope(purchase) for purchase in purchases}
        for purchase in sorted(purchases, key=lambda p: (self.market.price(p) * hopes[p], hopes[p], p)):
            price = self.market.price(purchase)
            if hopes[purchase] <= self.goal.limit and price * hopes[purchase] < to_beat:
                bound = self.market.bound(purchase)
                if bound <= self.goal.limit and price * bound < to_beat:
                    return purchase
        return None

    def _hope(self, purchase: Purchase) -> float:
        """Its step's seconds, scaled by speed from the nearest purchase that has a plan."""
        market = self.market
        distance, nearest = min(
            (market.distance(purchase, other), other)
            for other, step in self.steps.items()
            if step.fits != "no"
        )
        seconds = self.steps[nearest].seconds * market.speed(nearest) / market.speed(purchase)
        return (1 - _BRIEF_LOSS) * seconds * (1 - _HOPE * distance) * (1 - distance**4)

    def _finalists(self) -> list[Purchase]:
        """Those that a full search could make the best."""
        assert self.best
        slack, goal = 1 + 2 * _BRIEF_LOSS, self.goal
        near = [
            purchase
            for purchase, step in self.steps.items()
            if purchase != self.market.everything and step.fits != "no" and step.seconds <= slack * goal.limit
            if not goal.allows(self.best) or goal.value(step) <= slack * goal.value(self.best)
        ]
        return sorted(near, key=lambda purchase: goal.value(self.steps[purchase]))[:_FULL_SEARCHES]
