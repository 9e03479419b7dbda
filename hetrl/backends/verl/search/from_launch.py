"""The search for a user's own launch: the same job and mode, on a better layout, with few changes."""

import math
from collections.abc import Iterator, Sequence
from contextlib import suppress
from functools import cached_property

from hetrl.backends.base import WORTH_MOVING
from hetrl.backends.verl.arranging import EvaluatedLaunch, evaluate_launch, ranks_of
from hetrl.backends.verl.backend import EitherVerlBackend
from hetrl.backends.verl.changes import (
    Changes,
    can_become,
    changes_to,
    edited_words,
    on_engine,
    pinning_changes,
)
from hetrl.backends.verl.checking import as_launched, checked_evaluator, not_starting
from hetrl.backends.verl.keeping import check_plannable, launch_pins, may_send_deltas
from hetrl.backends.verl.ranks import placement_of
from hetrl.backends.verl.reading import ParsedLaunch
from hetrl.backends.verl.reverting import reverted, runnable
from hetrl.backends.verl.saving import saved_launch
from hetrl.backends.verl.search.space import VerlSpace, stage_limits
from hetrl.backends.verl.search.tuner import Tuner
from hetrl.backends.verl.software import verl_evaluator
from hetrl.cost.evaluator import Evaluator
from hetrl.cost.peak_memory import highest_peak
from hetrl.errors import InputError, NoFitError
from hetrl.solver.budget import Budget
from hetrl.solver.goal import Bound, Goal
from hetrl.solver.problem import Options, SearchResult
from hetrl.solver.space import Solution, Unit
from hetrl.spec.cluster import Cluster
from hetrl.spec.engines import Engine
from hetrl.spec.plan import Plan
from hetrl.spec.workload import Workload

WORTH_CHANGING = 0.02  # a launch that works stays as it is, unless a plan is better by this share
_WORTH_A_KEY = 0.01  # the share of the best plan that is given up, in all, to keep the launch's own choices
_SEARCH_SHARE = 0.6  # of a time limit; the rest is for undoing needless changes, and for writing the plan


class LaunchSpace(VerlSpace):
    """The plans that a launch can become by changes to its layout alone."""

    def __init__(self, evaluator: Evaluator, budget: Budget, max_stages: int, parsed: ParsedLaunch) -> None:
        self._parsed = parsed
        super().__init__(evaluator, budget, max_stages, launch_pins(parsed, evaluator.workload.engine))

    @cached_property
    def groupings(self) -> Sequence[tuple[Unit, ...]]:
        apart = "rollout" in self._parsed.launch.pools
        return [units for units in super().groupings if ("rollout" not in units[-1]) == apart]

    def accepts(self, solution: Solution) -> bool:
        return bool(runnable(self._parsed, self.launch_of(solution)))

    def bound(self, value: float, violation: float, goal: Goal) -> Bound:
        found = super().bound(value, violation, goal)
        return found._replace(holds_for=f"{found.holds_for}, and that the launch can become")


class LaunchPlanner(EitherVerlBackend):
    def __init__(self, cluster: Cluster, parsed: ParsedLaunch, engine: Engine | None) -> None:
        """Raises `NoFitError` if the launch would not start on any layout."""
        self._parsed, workload = parsed, parsed.launch.workload
        check_plannable(parsed, engine)
        own = checked_evaluator(cluster, parsed)
        self.wanted = self.evaluator(
            cluster, workload.model_copy(update={"engine": engine or workload.engine})
        )
        if problems := on_engine(
            parsed, workload.engine if engine in (None, "verl") else engine
        ).notes.refused:
            raise not_starting(parsed, problems)
        self._before, self._failure, self._changes = None, "", Changes()
        try:
            self._before = as_launched(own, parsed)
        except NoFitError as error:
            self._failure = f"{error}\n"
        self._works = bool(self._before and self._before.step.fits != "no" and not parsed.notes.refused)
        self._may_stay = self._works and engine in (None, "verl", workload.engine)

    def evaluator(self, cluster: Cluster, workload: Workload) -> Evaluator:
        return verl_evaluator(cluster, workload, may_send_deltas(self._parsed))

    def spaces(self, evaluator: Evaluator, budget: Budget) -> Iterator[LaunchSpace]:
        return (LaunchSpace(evaluator, budget, most, self._parsed) for most in stage_limits(evaluator))

    def best_launch(self, options: Options, budget: Budget) -> tuple[SearchResult, EvaluatedLaunch]:
        """Raises `NoFitError` if no layout is found with which the launch starts and fits."""
        with budget.time_slice(_SEARCH_SHARE):
            result = self.search(self.wanted, options, budget)
        best, goal = self._prefer_existing_pools(result, options), options.goal
        if best and best.step.fits != "no":
            best = self._least_changed(best, goal, budget)
        if self._before and self._may_stay and not (best and _is_worth_it(best, self._before, goal)):
            best = self._before
        if budget.interrupted and (not best or best.step.fits == "no"):
            raise KeyboardInterrupt
        if not best:
            engine = self.wanted.workload.engine
            raise NoFitError(f"{self._failure}No layout was found with which it starts on {engine}.")
        if best.step.fits == "no":
            closest = highest_peak(best.evaluator.topology, best.step)
            remedy = "Add GPUs or host memory, or lower the launch's caps on lengths."
            raise NoFitError(
                f"No layout of this launch was found that fits. In the closest, {closest}.\n{remedy}"
            )
        self._changes = Changes()
        return result, best if best is self._before else self._as_changed(best)

    def launch_of(self, result: SearchResult) -> EvaluatedLaunch:
        """Just as the search found it, though that may have been on a part of the cluster."""
        assert result.best
        assert isinstance(result.best.space, VerlSpace)
        found = runnable(self._parsed, result.best.space.launch_of(result.best))
        assert found
        workload = found.launch.workload.model_copy(update={"constraints": None})
        whole = self.evaluator(self.wanted.topology.cluster, workload)
        return self._as_changed(
            evaluate_launch(whole, found.launch._replace(workload=workload), found.placement)
        )

    def _as_changed(self, best: EvaluatedLaunch) -> EvaluatedLaunch:
        """Settle the changes. They may remove a setting that is not modelled, and so narrow the error."""
        parsed, workload = self._parsed, best.launch.workload
        self._changes = (changes_to(parsed, best.launch) or {}) | pinning_changes(parsed, best.placement)
        changed = parsed.with_words(edited_words(parsed.arguments.words, self._changes)).launch.workload
        if changed.unmodelled == workload.unmodelled:
            return best
        workload = workload.model_copy(update={"unmodelled": changed.unmodelled})
        evaluator = verl_evaluator(best.evaluator.topology.cluster, workload)
        return evaluate_launch(evaluator, best.launch._replace(workload=workload), best.placement)

    def with_launch(self, plan: Plan, best: EvaluatedLaunch) -> Plan:
        """With the launch as it now is, and the notes on that."""
        parsed, changes, estimate = self._parsed, self._changes, plan.estimate
        assert estimate
        as_it_was = parsed.with_words(parsed.arguments.words).notes.warnings
        # Those on its script and its models stay.
        warnings = [each for each in parsed.notes.warnings if each not in as_it_was]
        warnings += parsed.with_words(edited_words(parsed.arguments.words, changes)).notes.warnings
        if parsed.settings.peek("trainer.resume_from_path") and best.launch.pools != parsed.launch.pools:
            warnings.append(
                "It resumes from a checkpoint, which verl may load only on as many GPUs as saved it."
            )
        notes = {
            "warnings": tuple(dict.fromkeys([*estimate.warnings, *warnings])),
            "assumptions": (*parsed.notes.assumptions, *estimate.assumptions),
        }
        seconds = self._before.step.seconds if self._before and self._works else None
        launch = saved_launch(parsed, changes, best.placement, plan.workload, plan.tasks, seconds)
        return plan.model_copy(update={"estimate": estimate.model_copy(update=notes), "launch": launch})

    def _prefer_existing_pools(self, result: SearchResult, options: Options) -> EvaluatedLaunch | None:
        """The search's launch, unless the launch's own pools or an earlier plan's are about as good."""
        evaluator, parsed, best = result.evaluator, self._parsed, None
        if result.best and isinstance(result.best.space, VerlSpace):
            best = runnable(parsed, result.best.space.launch_of(result.best))
        placements = [self._before.placement] if self._before else []
        with suppress(InputError, KeyError):
            if options.earlier and ranks_of(evaluator.topology, placement := placement_of(options.earlier)):
                placements.append(placement)
        for own in placements:
            tuned = Tuner(evaluator, launch_pins(parsed, evaluator.workload.engine)).best(own)
            losses = [options.goal.loss_of(each.step) if each else math.inf for each in (tuned, best)]
            if tuned and losses[0] <= losses[1] + WORTH_MOVING:
                best = runnable(parsed, tuned) or best
        return best

    def _least_changed(self, best: EvaluatedLaunch, goal: Goal, budget: Budget) -> EvaluatedLaunch:
        """Each of the launch's own choices comes back, where that costs next to nothing."""
        most, own = goal.loss_of(best.step) + math.log1p(_WORTH_A_KEY), self._parsed.launch
        for place in range(len(list(reverted(best.launch, own)))):
            if budget.is_spent:
                break
            launch = list(reverted(best.launch, own))[place]
            if launch != best.launch and can_become(self._parsed, launch):
                trial = runnable(self._parsed, evaluate_launch(best.evaluator, launch, best.placement))
                best = trial if trial and goal.loss_of(trial.step) <= most else best
        return best


def _is_worth_it(new: EvaluatedLaunch, old: EvaluatedLaunch, goal: Goal) -> bool:
    share = goal.value(new.step) / (goal.value(old.step) or 1)
    safer = new.step.violation < old.step.violation and share <= 1
    return goal.allows(new.step) and (share < 1 - WORTH_CHANGING or safer or not goal.allows(old.step))
