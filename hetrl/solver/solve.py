"""Each solver as a sequence of phases, all scored by one evaluator."""

from collections.abc import Mapping, Sequence
from functools import cached_property
from itertools import islice
from random import Random
from typing import Literal, get_args

from hetrl.cost.evaluator import Evaluator
from hetrl.solver import grouped, hybrid
from hetrl.solver.allotment import at_home, everything_shared
from hetrl.solver.baselines import Baselines
from hetrl.solver.budget import Budget
from hetrl.solver.builder import Builder
from hetrl.solver.candidate import Candidate
from hetrl.solver.draft.drafter import Drafter
from hetrl.solver.earlier import earlier_candidate
from hetrl.solver.helper import helping
from hetrl.solver.likeness import for_search
from hetrl.solver.space import Rules, Space
from hetrl.spec.plan import TaskPlan
from hetrl.spec.workload import Task

Solver = Literal["hybrid", "ilp", "grouped", "uniform", "split"]
SOLVERS: tuple[Solver, ...] = get_args(Solver)
BASELINES: tuple[Solver, ...] = ("uniform", "split", "grouped")
_FEW_GPUS, _FEW_SEQUENCES = 32, 4

# The default effort of each search on 64 GPUs, and about what one evaluation takes of it.
_EFFORT = {"grouped": 13000, "hybrid": 6000}
_EVALUATION_EFFORT = 12
# The share of its effort that a search from an earlier plan has.
_REPLANNING = 0.2


class Phases:
    """Runs phases into one budget, whose finalists are then compared."""

    def __init__(
        self, evaluator: Evaluator, budget: Budget, seed: int, earlier: Mapping[Task, TaskPlan] | None = None
    ) -> None:
        self.hopeless = not _could_fit(evaluator)
        self._given, self._earlier = evaluator, earlier
        evaluator = for_search(evaluator)
        self.evaluator, self.budget, self.seed = evaluator, budget, seed
        self.asynchronous = evaluator.workload.mode == "async"
        self.builder = Builder(evaluator.topology)
        self.baselines = Baselines(evaluator, self.builder, budget)
        self.drafter = Drafter(Space(evaluator, self.builder, budget, Rules(self.asynchronous)))

    def run(self, solver: Solver) -> None:
        if solver == "hybrid":
            self.hybrid()
            return
        if solver == "grouped":
            self.baseline("uniform", self.asynchronous, 0.5)  # which is one of its plans
        self.budget.converged = self.baseline(solver, self.asynchronous, 1.0)
        if solver == "split":
            self.baseline("uniform", self.asynchronous, 1.0)  # to report the gain over it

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

        A plan is no slower in async mode than in sync, so for the same reason async runs the sync search
        first. A search from an earlier plan does neither.
        """
        if self.hopeless or self._earlier:
            return self.brief(_REPLANNING)
        # The two processes then have about as much to do.
        handed = BASELINES if self.asynchronous else BASELINES[1:]
        with helping(self._given, self.budget, self.seed, handed) as helper:
            seeds = self.first_fit()
            for solver in BASELINES[: -len(handed)] if helper else BASELINES:
                self.baseline(solver, self.asynchronous, 0.25)
            effort = self._effort("hybrid")
            if self.asynchronous:
                seeds = self._hybrid(False, seeds, 0.4, effort)
            seeds = self._hybrid(self.asynchronous, seeds, 1.0, effort)
            for solver in handed if helper and helper.failed() else ():
                self.baseline(solver, self.asynchronous, 0.5)
        for solver in BASELINES if self.asynchronous and self._baselines_may_win() else ():
            self.baseline(solver, False, 0.5)
        return seeds

    def _baselines_may_win(self) -> bool:
        """In sync mode. On a large cluster they are slow, so they run only where they have won in async."""
        finalists = self.budget.finalists
        winner = min(finalists, key=lambda phase: finalists[phase].score)
        return winner in BASELINES or len(self.evaluator.topology.names) <= _FEW_GPUS

    def brief(self, effort_share: float) -> list[Candidate]:
        """The hybrid search alone."""
        seeds = self.first_fit()
        if self.hopeless:
            return seeds
        if self._earlier:
            seeds.insert(0, earlier_candidate(self.evaluator, self.builder.classes, self._earlier))
        hasty = effort_share < 1 and len(self.evaluator.topology.names) > _FEW_GPUS
        return self._hybrid(self.asynchronous, seeds, 1.0, effort_share * self._effort("hybrid"), hasty)

    def baseline(self, solver: Solver, asynchronous: bool, time_share: float) -> bool:
        """Whether it converged."""
        with self.budget.phase(self._name(solver, asynchronous), time_share):
            if solver == "grouped":
                rng = Random(f"{self.seed} grouped {asynchronous}")
                return grouped.search(self.space(asynchronous, True), self._effort(solver), rng).converged
            (self.baselines.uniform if solver == "uniform" else self.baselines.split)(asynchronous)
            return True
        return False

    def space(self, asynchronous: bool, is_grouped: bool = False, hasty: bool = False) -> Space:
        rules = Rules(asynchronous, is_grouped, self.desperate, hasty)
        return Space(self.evaluator, self.builder, self.budget, rules)

    def _name(self, solver: str, asynchronous: bool) -> str:
        return solver if asynchronous == self.asynchronous else f"{solver}, as if sync"

    def _hybrid(
        self,
        asynchronous: bool,
        seeds: Sequence[Candidate],
        time_share: float,
        effort: float,
        hasty: bool = False,
    ) -> list[Candidate]:
        self.budget.converged = False
        with self.budget.phase(self._name("hybrid", asynchronous), time_share):
            space = self.space(asynchronous, hasty=hasty)
            # Drafts take the batch for a fluid. With hardly a sequence a GPU, most may be best left idle.
            if self.evaluator.workload.sequences < _FEW_SEQUENCES * len(self.evaluator.topology.names):
                self.baselines.on_one_class(asynchronous)
            rng = Random(f"{self.seed} hybrid {asynchronous}")
            seeds, self.budget.converged = hybrid.search(
                space, self.drafter, [*seeds, *at_home(space)], effort, rng
            )
        return list(seeds)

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
