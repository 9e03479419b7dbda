"""The best plan so far. Among plans that are nearly as good, the simplest is the one to run."""

import math

from hetrl.cost.traffic import region_link_seconds
from hetrl.solver.cells import union
from hetrl.solver.problem import Options
from hetrl.solver.space import Solution

NEARLY_AS_GOOD = 0.01


def complexity(solution: Solution) -> tuple[int, ...]:
    """Its most stages, its traffic between regions by powers of two, its nodes, and each task's."""
    step = solution.step
    busy = float(region_link_seconds(step).sum()) / step.seconds
    stages = max(layout.pp_size for layout in step.layouts.values())
    nodes = [layout.node_mask for layout in step.layouts.values()]
    return stages, int(math.log2(1 + 100 * busy)), union(nodes).bit_count(), sum(map(int.bit_count, nodes))


class Incumbent:
    """`best` never gets worse, so a search that is stopped later never has a worse answer."""

    def __init__(self, options: Options) -> None:
        self.goal, self.tolerance = options.goal, math.log1p(min(options.gap, NEARLY_AS_GOOD))
        self.best: Solution | None = None  # the answer, costed as it will be read back
        self.fastest: Solution | None = None  # or cheapest, as the goal has it
        self._near: dict[object, Solution] = {}
        self._complexity: dict[object, tuple[int, ...]] = {}

    @property
    def cutoff(self) -> float:
        """The loss up to which a plan is nearly as good as the fastest."""
        if not self.fastest:
            return math.inf
        return self.fastest.loss + self.tolerance * self.goal.allows(self.fastest.step)

    @property
    def fits(self) -> bool:
        """Whether a plan keeps to the memory limits."""
        return bool(self.fastest and not self.fastest.step.violation)

    def offer(self, solution: Solution) -> None:
        if solution.loss <= self.cutoff:
            self._near[solution.space, solution.candidate] = solution
            if not self.fastest or solution.loss < self.fastest.loss:
                self.fastest = solution
                self._near = {key: own for key, own in self._near.items() if own.loss <= self.cutoff}

    def simplest(self, cutoff: float = math.inf) -> Solution | None:
        """Of the plans that are nearly as good as the fastest, and within `cutoff`."""
        near = {key: own for key, own in self._near.items() if own.loss <= cutoff}
        for key in near.keys() - self._complexity.keys():
            self._complexity[key] = complexity(near[key])
        return near[min(near, key=lambda key: (self._complexity[key], near[key].loss))] if near else None

    def publish(self) -> None:
        """Make the simplest the answer, if that is no step back."""
        found = self.simplest(self.best.loss if self.best else math.inf)
        if not found or (
            self.best and found.candidate == self.best.candidate and found.space is self.best.space
        ):
            return
        exact = found.space.evaluate(found.candidate, self.goal, exact=True)
        if exact and (not self.best or exact.loss <= self.best.loss):
            self.best = exact
            found.space.budget.found(exact.step, self.goal)
