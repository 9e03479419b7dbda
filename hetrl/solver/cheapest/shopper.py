"""`hybrid` for the lowest price: brief searches on promising purchases, and full ones on the best."""

import math
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from hetrl.cost.evaluator import Step
from hetrl.cost.price import used_nodes
from hetrl.solver.budget import Budget
from hetrl.solver.cheapest.purchases import Market, Purchase
from hetrl.solver.goal import Goal
from hetrl.solver.solve import Phases
from hetrl.solver.writing import Found

_BRIEF_SEARCHES, _BRIEF_EFFORT = 24, 0.2
_FULL_SEARCHES = 2
_BOUNDED = 100
# A brief search may end this share above a full one; and a purchase with no node in common with any that
# was searched is hoped to make this share more of its speed.
_BRIEF_LOSS, _HOPE = 0.02, 0.3


class Shopper:
    def __init__(self, market: Market, budget: Budget, goal: Goal, seed: int) -> None:
        self.market, self.budget, self.goal, self.seed = market, budget, goal, seed
        self.found: dict[Purchase, Found] = {}  # the quickest on each, as costed on the whole cluster

    @property
    def steps(self) -> dict[Purchase, Step]:
        return {purchase: found.step for purchase, found in self.found.items()}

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
                Phases(market.evaluator(purchase), budget, self.seed).brief(_BRIEF_EFFORT)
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
            own = [Found.of_step(evaluator, step) for step in budget.finalists.values()]
            if best := min(own, key=lambda found: found.step.score, default=None):
                best = Found.of_tasks(whole, best.tasks())
                self.found[purchase] = min(
                    self.found.get(purchase, best), best, key=lambda found: found.step.score
                )

    def _most_promising(self, purchases: set[Purchase]) -> Purchase | None:
        """By its speed, which is quick to tell; and once none promises by that, by its bound."""
        market, cheapest = self.market, sorted(purchases, key=lambda p: (self.market.price(p), p))
        for slowness, among in (
            (lambda p: 1 / market.speed(p), cheapest),
            (market.bound, cheapest[:_BOUNDED]),
        ):
            hopes = {purchase: self._hope(purchase, slowness) for purchase in among}
            for purchase in sorted(among, key=lambda p: (market.price(p) * hopes[p], hopes[p])):
                if self._would_win(purchase, hopes[purchase]) and self._would_win(
                    purchase, market.bound(purchase)
                ):
                    return purchase
        return None

    def _would_win(self, purchase: Purchase, seconds: float) -> bool:
        best, goal = self.best, self.goal
        to_beat = (goal.value(best), best.seconds) if best and goal.allows(best) else (math.inf, math.inf)
        return (
            seconds <= min(goal.limit, sys.float_info.max)
            and (self.market.price(purchase) * seconds, seconds) < to_beat
        )

    def _hope(self, purchase: Purchase, slowness: Callable[[Purchase], float]) -> float:
        """Its step's seconds, scaled from the nearest purchase that has a plan."""
        fitting = (other for other, found in self.found.items() if found.step.fits != "no")
        distance, nearest = min((self.market.distance(purchase, other), other) for other in fitting)
        seconds = self.found[nearest].step.seconds * slowness(purchase) / slowness(nearest)
        return (1 - _BRIEF_LOSS) * seconds * (1 - _HOPE * distance) * (1 - distance**4 / 2)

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
