"""The search for a user's own launch: the same job and mode, on a better layout, with few changes."""

from collections.abc import Iterator, Mapping
from functools import cached_property

from hetrl.backends.verl.arranging import ranks_of
from hetrl.backends.verl.changes import (
    Changes,
    can_become,
    changes_to,
    edited_words,
    on_engine,
    pinning_changes,
)
from hetrl.backends.verl.checking import as_launched, checked_evaluator, not_starting
from hetrl.backends.verl.gpu_rules import broken_gpu_rules
from hetrl.backends.verl.launch import UNSET_CONTEXT, Launch, Server
from hetrl.backends.verl.reading import Reading
from hetrl.backends.verl.saving import saved_launch
from hetrl.backends.verl.search.dispatch import Report
from hetrl.backends.verl.search.keeping import check_plannable, launch_pins, learns_alike
from hetrl.backends.verl.search.outcome import VerlOutcome
from hetrl.backends.verl.search.tuner import Trial, Tuner, trial_of
from hetrl.cost.evaluator import Evaluator
from hetrl.cost.fullest import fullest
from hetrl.errors import NoFitError
from hetrl.solver.outcome import Limits
from hetrl.solver.solve import Solver
from hetrl.spec.cluster import Cluster
from hetrl.spec.plan import Estimate, SavedLaunch, TaskPlan
from hetrl.spec.workload import Engine, Task
from hetrl.verl.placement import Placement

WORTH_CHANGING = 0.02  # a launch that works stays as it is, unless a plan is better by this share
_WORTH_A_KEY = 0.01  # the share of the best plan that is given up, in all, to keep the launch's own choices
_SEARCH_SHARE = 0.6  # of a time limit; the rest is for undoing needless changes, and for writing the plan

_CUT = ("tensor", "layers", "sequence", "expert", "expert_tensor", "shard")
_ROLE_CHOICES = (
    ("optimizer_on_cpu", "weights_on_cpu"),
    ("offloads_weights", "offloads_optimizer"),
    ("distributed_optimizer",),
    ("recompute",),
    ("training", "scoring"),
    ("scoring",),
)
_SERVER_CHOICES = (
    ("tensor", "max_sequences"),
    ("max_sequences",),
    ("memory_share",),
    ("sleeps",),
    ("context",),
)


class LaunchOutcome(VerlOutcome):
    def __init__(
        self,
        cluster: Cluster,
        reading: Reading,
        engine: Engine | None,
        solver: Solver,
        limits: Limits,
        progress: Report,
    ) -> None:
        """Raises `NoFitError` if no layout is found with which the launch starts and fits."""
        self._reading, workload = reading, reading.launch.workload
        check_plannable(reading, engine)
        own = checked_evaluator(cluster, reading)
        wanted = (
            own
            if engine in (None, workload.engine)
            else Evaluator(cluster, workload.model_copy(update={"engine": engine}))
        )
        if problems := on_engine(
            reading, workload.engine if engine == "verl" else wanted.workload.engine
        ).notes.refused:
            raise not_starting(reading, problems)
        failure = ""
        try:
            self._before: Trial | None = as_launched(own, reading)
        except NoFitError as error:
            self._before, failure = None, f"{error}\n"
        self._works = bool(self._before and self._before.step.fits != "no" and not reading.notes.refused)
        self._may_stay = self._works and engine in (None, "verl", workload.engine)
        super().__init__(wanted, solver, limits, progress)
        if not self.winner:
            raise NoFitError(
                f"{failure}No layout was found with which it starts on {wanted.workload.engine}."
            )
        if self.winner.step.fits == "no":
            closest = fullest(self.evaluator.topology, self.winner.step)
            remedy = "Add GPUs or host memory, or lower the launch's caps on lengths."
            raise NoFitError(
                f"No layout of this launch was found that fits. In the closest, {closest}.\n{remedy}"
            )

    def saved(self, tasks: Mapping[Task, TaskPlan]) -> SavedLaunch:
        reading, winner, before = self._reading, self.winner, self._before
        assert winner
        seconds = before.step.seconds if before and self._works else None
        return saved_launch(reading, self._changes, winner.placement, self.evaluator.workload, tasks, seconds)

    def notes_beside(self, estimate: Estimate) -> dict[str, tuple[str, ...]]:
        """An estimate's warnings and assumptions, with those on the launch as it now is."""
        reading, winner = self._reading, self.winner
        assert winner
        words = edited_words(reading.arguments.words, self._changes)
        as_it_was = reading.with_words(reading.arguments.words).notes.warnings
        warnings = [
            each for each in reading.notes.warnings if each not in as_it_was
        ]  # on its script and models
        warnings += reading.with_words(words).notes.warnings
        if reading.settings.peek("trainer.resume_from_path") and winner.launch.pools != reading.launch.pools:
            warnings.append(
                "It resumes from a checkpoint, which verl may load only on as many GPUs as saved it."
            )
        return {
            "warnings": (*estimate.warnings, *warnings),
            "assumptions": (*reading.notes.assumptions, *estimate.assumptions),
        }

    @cached_property
    def _changes(self) -> Changes:
        assert self.winner
        if self.winner is self._before:
            return {}
        changes = changes_to(self._reading, self.winner.launch)
        assert changes is not None  # since only such trials are kept
        return changes | pinning_changes(self._reading, self.winner.placement)

    def _search(self) -> None:
        with self.budget.hurried(_SEARCH_SHARE):
            super()._search()

    def _tuner(self, evaluator: Evaluator, even: bool = False) -> Tuner:
        return Tuner(evaluator, launch_pins(self._reading, evaluator.workload.engine), even)

    def _check_time(self) -> None:
        """A launch that works is a first plan already."""
        self.budget.check_deadline() if self._may_stay else self.budget.check_time()

    def _placements(self, name: str, tuner: Tuner) -> Iterator[Placement]:
        if name == self.solver and self._before:
            yield self._before.placement
        apart = "rollout" in self._reading.launch.pools
        yield from (own for own in super()._placements(name, tuner) if ("rollout" in own) == apart)

    def _runnable(self, trial: Trial) -> Trial | None:
        launch, own = trial.launch, self._reading.launch
        # An engine runs what its cache holds, so a lower limit gains nothing, and slows shorter responses.
        most = max(launch.rollout.max_sequences, own.rollout.max_sequences)
        launch = launch._replace(rollout=launch.rollout._replace(max_sequences=most))
        if "rollout" in launch.pools:  # where it never sleeps, whatever it is told
            launch = launch._replace(rollout=launch.rollout._replace(sleeps=own.rollout.sleeps))
        if not learns_alike(self._reading, launch):
            return None
        ranks = ranks_of(trial.evaluator.topology, trial.placement)
        runs = can_become(self._reading, launch) and not broken_gpu_rules(trial.evaluator, launch, ranks)
        return trial._replace(launch=launch) if runs else None

    def _kept(self, best: Trial | None) -> Trial | None:
        best, before = super()._kept(best), self._before
        if best and best.step.fits != "no":
            best = self._least_changed(best)
        if not (before and self._may_stay):
            return best
        if not best or not self.goal.allows(best.step):
            return before
        share = self.goal.value(best.step) / (self.goal.value(before.step) or 1)
        safer = best.step.score[0] < before.step.score[0] and share <= 1
        return best if share < 1 - WORTH_CHANGING or safer or not self.goal.allows(before.step) else before

    def _least_changed(self, best: Trial) -> Trial:
        """Each of the launch's own choices comes back, where that costs next to nothing."""
        *rank, value, _ = self._score(best)
        for step in range(len(list(_reverted(best.launch, self._reading.launch)))):
            if self.budget.out_of_time:
                break
            launch = list(_reverted(best.launch, self._reading.launch))[step]
            if launch == best.launch or not can_become(self._reading, launch):
                continue
            trial = self._runnable(trial_of(best.evaluator, launch, best.placement))
            if trial and self._score(trial)[:-1] <= (*rank, value * (1 + _WORTH_A_KEY)):
                best = trial
        return best


def _reverted(launch: Launch, own: Launch) -> Iterator[Launch]:
    """The launch with one kind of choice at a time as it is in `own`."""

    def roles(names: list[str], fields: tuple[str, ...]) -> Launch:
        changed = {
            name: role._replace(**{field: getattr(own.roles[name], field) for field in fields})
            for name, role in launch.roles.items()
            if name in names
        }
        return launch._replace(roles=launch.roles | changed)

    def server(new: Server, old: Server, fields: tuple[str, ...]) -> Server:
        if fields == ("context",) and old.context == UNSET_CONTEXT and new[:2] != old[:2]:
            return new  # a context that is not known fitted only as the engine was
        return new._replace(**{field: getattr(old, field) for field in fields})

    everyone: list[str] = list(launch.roles)
    yield launch._replace(roles=own.roles)
    yield roles(everyone, _CUT)
    yield roles(everyone, ("training", "scoring"))
    yield from (roles([name], fields) for fields in _ROLE_CHOICES for name in everyone)
    for fields in (Server._fields, *_SERVER_CHOICES):
        yield launch._replace(rollout=server(launch.rollout, own.rollout, fields))
        if launch.reward and own.reward:
            yield launch._replace(reward=server(launch.reward, own.reward, fields))
