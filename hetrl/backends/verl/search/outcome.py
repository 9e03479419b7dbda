"""Each solver within what verl can run. It answers as an `Outcome` does for the torch engine."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress

from hetrl.backends.verl.arranging import arrange, ranks_of, tasks_of
from hetrl.backends.verl.learning import foreign_workload
from hetrl.backends.verl.ranks import placement_of
from hetrl.backends.verl.rules import broken_rules
from hetrl.backends.verl.search.proposals import proposals
from hetrl.backends.verl.search.survey import Surveyor
from hetrl.backends.verl.search.tuner import Trial, Tuner, back_ends
from hetrl.cost.evaluator import Evaluator
from hetrl.errors import InputError
from hetrl.solver.budget import Budget, Progress
from hetrl.solver.goal import Goal
from hetrl.solver.ilp.settings import DEFAULT_SECONDS
from hetrl.solver.outcome import WORTH_MOVING, Limits
from hetrl.solver.proof import Proof, quick_proof
from hetrl.solver.solve import BASELINES, Solver
from hetrl.solver.writing import Found
from hetrl.spec.cluster import Cluster
from hetrl.spec.workload import Workload
from hetrl.verl.placement import Placement

_POLISHED = 2
_NO_PLAN_OF_ITS_KIND = {
    "uniform": "no degrees of verl's put every task on all of these GPUs",
    "split": "verl has rollout apart only in async mode, and each pool must be of one type in one region",
    "grouped": "no pools of verl's use all of these GPUs",
}


class VerlOutcome:
    """Its `best` may not fit. Its `evaluator` is that of the back end which won."""

    nothing_fits = False  # that is never proven

    def __init__(
        self,
        evaluator: Evaluator,
        solver: Solver,
        limits: Limits,
        progress: Callable[[Progress], None] | None,
    ) -> None:
        for error in foreign_workload(evaluator.workload):
            raise error
        seconds = DEFAULT_SECONDS if solver == "ilp" and limits.seconds is None else limits.seconds
        self.solver, self.goal, self._limits = solver, limits.goal, limits
        self.budget = Budget(seconds, limits.evaluations, progress)
        self._tuners = [self._tuner(own) for own in back_ends(evaluator)]
        self._trials: dict[str, list[Trial]] = {}
        try:
            self._search()
        except KeyboardInterrupt:
            if all(trial.step.fits == "no" for trials in self._trials.values() for trial in trials):
                raise
            self.budget.conclude("interrupted")
        self.winner = winner = self._kept(self._best_of(("split",) if solver == "split" else self._trials))
        self.evaluator, self.best = winner.evaluator if winner else evaluator, winner and _found(winner)

    @property
    def proof(self) -> Proof:
        return quick_proof(self.evaluator, self.goal)

    @property
    def evaluations(self) -> int:
        return self.budget.by_phase[self.solver]

    @property
    def why_none(self) -> str:
        if not Surveyor(self._tuners[0], self.goal).hosts:
            return "each node has a GPU that lacks bf16, and verl cannot choose among a node's GPUs"
        return _NO_PLAN_OF_ITS_KIND.get(self.solver, "no number of GPUs that verl can take divides the batch")

    @property
    def baselines(self) -> dict[str, float | None]:
        """The step time of each baseline that ran to its end; None if it has no plan that fits."""
        ran = (name for name in BASELINES if name in self.budget.completed)
        found = {name: self._best_of((name, "uniform") if name == "grouped" else (name,)) for name in ran}
        return {
            name: own.step.seconds if own and own.step.fits != "no" else None for name, own in found.items()
        }

    @staticmethod
    def fits(cluster: Cluster, workload: Workload) -> bool:
        """Whether a plan is quickly found, on the pools with the most memory."""
        for evaluator in () if any(foreign_workload(workload)) else back_ends(Evaluator(cluster, workload)):
            surveyor = Surveyor(tuner := Tuner(evaluator), Goal())
            for groups in surveyor.roomiest():
                if (trial := tuner.quick({"trainer": groups})) and trial.step.fits == "yes":
                    return True
        return False

    def _search(self) -> None:
        searches = self.solver in ("hybrid", "ilp")
        for name in BASELINES if searches else dict.fromkeys(("uniform", self.solver)):
            with self.budget.phase(name, 0.25 if searches else 0.5):
                self._phase(name)
        for name in dict.fromkeys(("hybrid", self.solver)) if searches else ():
            with self.budget.phase(name):
                self._phase(name)
        self.budget.converged = True

    def _phase(self, name: str) -> None:
        """The back ends take turns, so that neither is left out when time is short."""
        trials = self._trials.setdefault(name, [])
        tuners = (
            [self._tuner(own.evaluator, even=True) for own in self._tuners]
            if name == "uniform"
            else self._tuners
        )
        queues = {tuner: self._placements(name, tuner) for tuner in tuners}
        while queues and not self.budget.out_of_evaluations:
            tuner = next(iter(queues))
            if placement := next(queue := queues.pop(tuner), None):
                queues[tuner] = queue
                self._record(trials, tuner.quick(placement))
        for trial in sorted(trials, key=self._score)[:_POLISHED]:
            tuner = next(tuner for tuner in tuners if tuner.evaluator is trial.evaluator)
            self._record(trials, tuner.thorough(trial.placement), counts=False)

    def _record(self, trials: list[Trial], trial: Trial | None, counts: bool = True) -> None:
        if counts:
            self.budget.count_evaluation()
        if trial := trial and self._runnable(trial):
            trials.append(trial)
            self.budget.offer(trial.step)
        self._check_time()

    def _tuner(self, evaluator: Evaluator, even: bool = False) -> Tuner:
        return Tuner(evaluator, even=even)

    def _check_time(self) -> None:
        self.budget.check_time()

    def _runnable(self, trial: Trial) -> Trial | None:
        return None if broken_rules(trial.launch) else trial

    def _placements(self, name: str, tuner: Tuner) -> Iterator[Placement]:
        def beaten(floor: float) -> bool:
            best = self._best_of((name,) if name in BASELINES else self._trials)
            return bool(best and not any(self._score(best)[:3]) and self.goal.value(best.step) <= floor)

        if name not in BASELINES and (earlier := self._earlier(tuner)):
            yield earlier
        yield from proposals(name, tuner, self.goal, beaten)

    def _earlier(self, tuner: Tuner) -> Placement | None:
        """The pools of the plan to start from, if all of their GPUs are still there."""
        with suppress(InputError, KeyError):
            if earlier := self._limits.earlier:
                placement = placement_of(
                    earlier.model_copy(update={"cluster": tuner.evaluator.topology.cluster})
                )
                return placement if ranks_of(tuner.evaluator.topology, placement) else None
        return None

    def _kept(self, best: Trial | None) -> Trial | None:
        """The earlier pools, unless others are better by enough to be worth a move."""
        stay = (tuner.thorough(own) for tuner in self._tuners if (own := self._earlier(tuner)))
        kept = min(filter(None, (t and self._runnable(t) for t in stay)), key=self._score, default=None)
        if not (kept and best):
            return kept or best
        (*rank, value, _), (*best_rank, least, _) = self._score(kept), self._score(best)
        return kept if (rank, value) <= (best_rank, (1 + WORTH_MOVING) * least) else best

    def _best_of(self, phases: Iterable[str]) -> Trial | None:
        return min(
            (t for phase in phases for t in self._trials.get(phase, ())), key=self._score, default=None
        )

    def _score(self, trial: Trial) -> tuple[float, ...]:
        return self.goal.score(trial.step)


def _found(trial: Trial) -> Found:
    evaluator = trial.evaluator
    arranged = arrange(evaluator, trial.launch, ranks_of(evaluator.topology, trial.placement))
    return Found.of_tasks(evaluator, tasks_of(evaluator, arranged))
