"""Notices that a run's steps or nodes are no longer those that it was planned for, and plans again."""

from collections.abc import Sequence
from statistics import median
from typing import NamedTuple

from hetrl import planner
from hetrl.errors import HetRLError
from hetrl.launcher.recovery import released, replanned, returned_nodes
from hetrl.nodes.listing import live_nodes
from hetrl.profiler.log_comparison import compare_with_records
from hetrl.report.text import seconds
from hetrl.spec.cluster import Cluster
from hetrl.spec.metrics import StepRecord, placement_digest
from hetrl.spec.plan import Plan
from hetrl.spec.workload import Lengths

_WINDOW = 3  # steps, whose median stands for them
_DRIFT = 1.4  # well over what steps of one job vary by
_LEAST_GAIN = 0.15  # as a calibrated prediction may be off by
_CAUTION = 2  # times over that a restart must be repaid


class Switch(NamedTuple):
    plan: Plan
    reason: str


class DriftWatch:
    def __init__(
        self, plan: Plan, given: Cluster, earlier: Sequence[StepRecord], restart_seconds: float
    ) -> None:
        """`given` is the cluster that the run began with, and `earlier` are its records so far."""
        self._given, self._returned = given, set[str]()
        self._plan, self._restart_seconds, digest = plan, restart_seconds, placement_digest(plan.tasks)
        self._first = [own for own in earlier if own.placement == digest and not own.warm_up][:_WINDOW]
        self._recent: list[StepRecord] = []
        self._examined: float | None = None  # the step's time at the last search
        # Responses may have lengthened before the first steps were over, or never have been as planned.
        self._length = plan.workload.response.mean

    def add(self, record: StepRecord) -> None:
        if len(self._first) < _WINDOW and not record.warm_up:
            self._first.append(record)
        elif not record.warm_up:
            self._recent = [*self._recent[1 - _WINDOW :], record]

    def better_plan(self, steps_left: int) -> Switch | None:
        """One that would repay its restart. A plan for the lowest price stays: speed is not its aim."""
        if len(self._recent) < _WINDOW or (self._plan.search and self._plan.search.objective == "cost"):
            return None
        first, now = (median(own.step_seconds for own in part) for part in (self._first, self._recent))
        before, least = self._examined or first, _CAUTION * self._restart_seconds
        returned = returned_nodes(self._plan, self._given, nodes := live_nodes()) - self._returned
        length = median(own.response_tokens_mean for own in self._recent)
        if returned:
            news = f"The cluster has {', '.join(sorted(returned))} again"
        elif _differ(now, before):
            news = f"Steps have gone from {seconds(first)} to {seconds(now)}"
        elif _differ(length, self._length):
            news = f"Responses have {length:,.0f} tokens, not {self._plan.workload.response.mean:,.0f}"
        else:
            return None
        if now * steps_left < least:
            return None
        self._examined, self._length, self._returned = now, length, self._returned | returned
        try:
            kept = planner.evaluate(self._as_it_runs())
            found = replanned(kept, self._given, released(self._plan, nodes))
        except HetRLError:
            return None
        assert kept.estimate
        assert found.estimate
        gain = 1 - found.estimate.step_seconds / kept.estimate.step_seconds
        if gain < _LEAST_GAIN or gain * now * steps_left < least:
            return None
        reason = (
            f"{news}. Another plan is predicted to take "
            f"{seconds((1 - gain) * now)}, which repays a restart of {seconds(self._restart_seconds)}. "
            "Switching to it."
        )
        return Switch(found, reason)

    def _as_it_runs(self) -> Plan:
        """With the cluster corrected, and the mean lengths as they now are. The caps stay, as they bind."""
        given, (cluster, logged, tasks) = self._plan.workload, compare_with_records(self._plan, self._recent)
        lengths = {
            f"{part}_tokens": Lengths(mean=min(getattr(logged, part).mean, cap), max=cap)
            for part, cap in (("prompt", given.prompt.max), ("response", given.response.max))
        }
        return Plan(cluster=cluster, workload=given.model_copy(update=lengths), tasks=tasks)


def _differ(one: float, other: float) -> bool:
    return max(one, other) >= _DRIFT * min(one, other)
