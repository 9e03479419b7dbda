"""Each solver as a sequence of phases, all scored by one evaluator."""

from functools import cached_property
from itertools import islice
from random import Random
from typing import Literal, get_args

from hetrl.cost.evaluator import Evaluator
from hetrl.solver.allotment import at_home, everything_shared
from hetrl.solver.baselines import Baselines
from hetrl.solver.budget import Budget
from hetrl.solver.builder import Builder
from hetrl.solver.candidate import Candidate
from hetrl.solver.hybrid import search
from hetrl.solver.likeness import for_search
from hetrl.solver.space import Rules, Space

Solver = Literal["hybrid", "ilp", "grouped", "uniform", "split"]
SOLVERS: tuple[Solver, ...] = get_args(Solver)

# The default effort of each search on 64 GPUs, and about what one evaluation takes of it.
_EFFORT = {"grouped": 13000, "hybrid": 18000}
_EVALUATION_EFFORT = 12


class Phases:
    """Runs phases into one budget, whose finalists are then compared."""

    def __init__(self, evaluator: Evaluator, budget: Budget, seed: int) -> None:
        self.hopeless = not _could_fit(evaluator)
        evaluator = for_search(evaluator)
        self.evaluator, self.budget, self.seed = evaluator, budget, seed
        self.asynchronous = evaluator.workload.mode == "async"
        self.builder = Builder(evaluator.topology)
        self.baselines = Baselines(evaluator, self.builder, budget)

    def run(self, solver: Solver) -> None:
        if solver == "hybrid":
            self.hybrid()
        elif solver == "grouped":
            self._baseline("uniform", self.asynchronous, 0.5)  # which is one of its plans
            self._search("grouped", self.asynchronous, [], 1.0)
        else:
            self._baseline(solver, self.asynchronous, 1.0)
            if solver == "split":
                self._baseline("uniform", self.asynchronous, 1.0)  # to report the gain over it
            self.budget.converged = True

    def first_fit(self) -> list[Candidate]:
        """Quickly find a plan that fits, if there is a simple one."""
        with self.budget.phase("first fit"):
            return self._shared_fit(self.budget, self.desperate)
        return []

    @cached_property
    def desperate(self) -> bool:
        """Whether the last resorts are searched. They are slow, so only where no simple plan fits without."""
        return self.hopeless or not self._shared_fit(Budget(), desperate=False)

    def _shared_fit(self, budget: Budget, desperate: bool) -> list[Candidate]:
        space = Space(self.evaluator, self.builder, budget, Rules(self.asynchronous, desperate=desperate))
        # Where nothing can fit, the optimizer on the GPUs and off them shows well enough by how much.
        for candidate in islice(everything_shared(space), 2 if self.hopeless else None):
            if (trial := space.evaluate(candidate)) and trial.step.fits == "yes":
                return [candidate]
        return []

    def hybrid(self) -> list[Candidate]:
        """Every baseline runs just as it does alone, so unless time runs out the result is never slower.

        A plan is no slower in async mode than in sync, so for the same reason async runs the whole
        sync search first.
        """
        modes = [False, True] if self.asynchronous else [False]
        seeds = self.first_fit()
        for asynchronous in [] if self.hopeless else modes:
            left = 1.0 if asynchronous == self.asynchronous else 0.3
            self._baseline("uniform", asynchronous, 0.3)
            self._baseline("split", asynchronous, 0.2 * left)
            seeds += self._search("grouped", asynchronous, [], 0.25 * left)
            seeds = self._search("hybrid", asynchronous, seeds, left)
        return seeds

    def _name(self, solver: str, asynchronous: bool) -> str:
        return solver if asynchronous == self.asynchronous else f"{solver}, as if sync"

    def _baseline(self, solver: Solver, asynchronous: bool, time_share: float) -> None:
        with self.budget.phase(self._name(solver, asynchronous), time_share):
            (self.baselines.uniform if solver == "uniform" else self.baselines.split)(asynchronous)

    def _search(
        self, solver: Solver, asynchronous: bool, seeds: list[Candidate], time_share: float
    ) -> list[Candidate]:
        self.budget.converged = False
        with self.budget.phase(self._name(solver, asynchronous), time_share):
            rules = Rules(asynchronous, solver == "grouped", self.desperate)
            space = Space(self.evaluator, self.builder, self.budget, rules)
            first = [next(everything_shared(space))] if space.grouped else [*seeds, *at_home(space)]
            rng = Random(f"{self.seed} {solver} {asynchronous}")
            seeds, self.budget.converged = search(space, first, self._effort(solver), rng)
        return seeds

    def _effort(self, solver: Solver) -> float:
        if self.budget.evaluation_limit is not None:
            return self.budget.evaluation_limit * _EVALUATION_EFFORT
        return float(_EFFORT[solver] * max(1, len(self.evaluator.topology.names) / 64) ** 0.1)


def _could_fit(evaluator: Evaluator) -> bool:
    """However they are laid out, rollout's weights are on the GPUs, and the trainers' state is somewhere."""
    topology, works = evaluator.topology, evaluator.works.values()
    actor = evaluator.works["rollout"]
    # Weights and Adam's state, which outlive the task.
    state = sum(12 * sum(work.model.layer_parameters) for work in works if work.kind == "train")
    return bool(
        actor.value_bytes * sum(actor.model.layer_parameters) <= topology.memory.sum()
        and state <= topology.memory.sum() + topology.host_memory.sum()
    )
