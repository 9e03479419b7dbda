"""`ilp` for the lowest price: branch and bound over purchases, with a programme for the step on each."""

import math

from hetrl.cost.constants import SAFE_MEMORY_SHARE
from hetrl.solver.cheapest.purchases import Purchase
from hetrl.solver.cheapest.shopper import Shopper
from hetrl.solver.ilp.settings import TOLERANCE, Settings
from hetrl.solver.ilp.solver import Ilp
from hetrl.solver.solve import Phases

# With more purchases than this, only those that were searched are solved, and that proves nothing.
_MOST_PURCHASES = 1024
_LISTING, _LAST_EFFORT = 0.3, 0.2
# Each purchase gets its part of the time left, as if no more than this many were open.
_SHARERS = 4


class Prover:
    """A plan uses some purchase, so its price is at least the least, over purchases, of price times bound."""

    def __init__(self, shopper: Shopper, settings: Settings) -> None:
        self.shopper, self.settings = shopper, settings
        self._bounds: dict[Purchase, dict[float, float]] = {}  # on seconds, by the fullest memory
        self._complete = False

    @property
    def bounds(self) -> dict[float, float]:
        """On the price, by the fullest memory."""
        limits = (SAFE_MEMORY_SHARE, 1.0) if self._complete else ()
        return {limit: min(self._least(purchase, limit) for purchase in self._bounds) for limit in limits}

    def run(self) -> None:
        shopper, market, budget = self.shopper, self.shopper.market, self.shopper.budget
        every = market.every(_MOST_PURCHASES)
        with budget.phase("ilp, bounding purchases", _LISTING):
            for purchase in dict.fromkeys([*shopper.steps, market.everything, *(every or market.likely())]):
                self._bounds[purchase] = dict.fromkeys((SAFE_MEMORY_SHARE, 1.0), market.bound(purchase))
                budget.check_deadline()
            self._complete = bool(every)
        waiting = set(self._bounds)
        while (
            waiting := {purchase for purchase in waiting if self._is_open(purchase)}
        ) and not budget.out_of_time:
            purchase = min(waiting, key=lambda purchase: (self._promise(purchase), purchase))
            self._solve(purchase, 1 / min(len(waiting), _SHARERS))
            waiting.remove(purchase)
        if not shopper.found:  # to show by how much the closest plan misses
            with shopper.searching(market.everything, 1.0) as last:
                Phases(market.whole, last, shopper.seed).brief(_LAST_EFFORT)
        settled = self._complete and not any(map(self._is_open, self._bounds))
        budget.conclude("proven" if settled else "time limit" if waiting else "converged")

    def _solve(self, purchase: Purchase, time_share: float) -> None:
        shopper = self.shopper
        with shopper.searching(purchase, time_share) as budget:
            evaluator = shopper.market.evaluator(purchase)
            ilp = Ilp(
                evaluator, Phases(evaluator, budget, shopper.seed), self.settings._replace(warm_start=False)
            )
            ilp.standing.ceiling = self._ceiling(purchase)
            self._bounds[purchase] = ilp.standing.bounds
            ilp.run()

    def _promise(self, purchase: Purchase) -> tuple[bool, float]:
        """The purchase with the best plan first, and then those with the lowest bound."""
        step = self.shopper.steps.get(purchase)
        return step is None or step is not self.shopper.best, self._least(purchase, SAFE_MEMORY_SHARE)

    def _least(self, purchase: Purchase, limit: float) -> float:
        seconds, goal = self._bounds[purchase][limit], self.shopper.goal
        return (
            math.inf
            if seconds > goal.limit or seconds == math.inf
            else self.shopper.market.price(purchase) * seconds
        )

    def _ceiling(self, purchase: Purchase) -> float:
        """The step that a plan on it would have to beat by the gap."""
        goal, best, price = self.shopper.goal, self.shopper.best, self.shopper.market.price(purchase)
        allowed = goal.limit * (1 + 2 * TOLERANCE) / (1 - self.settings.gap)
        if not (best and best.fits == "yes" and goal.allows(best)):
            return allowed
        return min(allowed, goal.value(best) / price if price else math.inf if goal.value(best) else 0.0)

    def _is_open(self, purchase: Purchase) -> bool:
        wanted = self._ceiling(purchase) * (1 - max(self.settings.gap, TOLERANCE))
        return self._bounds[purchase][SAFE_MEMORY_SHARE] < wanted
