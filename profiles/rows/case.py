"""A measured row as plans, which the solvers' own evaluator costs."""

import copy
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from statistics import fmean
from typing import NamedTuple

import numpy as np

from hetrl.completion import complete
from hetrl.cost.constants import GIB
from hetrl.cost.evaluator import EvaluatedPlan, Evaluator
from hetrl.cost.fitted import FITTED, Constants
from hetrl.cost.plan_tasks import evaluate_tasks
from hetrl.cost.residency import peaks
from hetrl.cost.software import Software
from hetrl.profiler.calibration import Timer, predicted_seconds
from hetrl.spec.cluster import Cluster
from hetrl.spec.load import load_plan
from hetrl.spec.plan import Plan, Stage
from rows.layouts import Json, live_sequences
from rows.table import Row


class Peak(NamedTuple):
    """Of the trainer's fullest GPU, as measured."""

    gib: float
    by_allocator: bool  # whose figure leaves the runtime's reserve out


@dataclass(frozen=True)
class Case:
    row: Row
    software: Software
    plans: Sequence[Plan]  # the prediction is their mean
    scored: Timer
    seconds: float  # measured, of `scored`
    timers: Mapping[Timer, float] = field(default_factory=dict)  # all that was measured, if there is more
    peak: Peak | None = None
    in_transit: bool = False  # only the weights' time on the network was measured

    def predicted(self, steps: Sequence[EvaluatedPlan]) -> float:
        return (
            fmean(step.in_transit for step in steps) if self.in_transit else mean_seconds(steps, self.scored)
        )

    def steps(self, constants: Constants = FITTED, cluster: Cluster | None = None) -> list[EvaluatedPlan]:
        first = self.plans[0]
        evaluator = Evaluator(cluster or first.cluster, first.workload, self.software, constants)
        return [evaluate_tasks(evaluator, plan.tasks) for plan in self.plans]

    def peak_gib(self, steps: Sequence[EvaluatedPlan]) -> float:
        found = []
        for step in steps:
            trainer = step.layouts["actor_train"]
            gpus = peaks(trainer.topology, {"actor_train": trainer}, ()).gpus
            unseen = trainer.topology.reserve if self.peak and self.peak.by_allocator else 0.0
            found.append(float(np.max(gpus - unseen)) / GIB)
        return fmean(found)


def mean_seconds(steps: Sequence[EvaluatedPlan], timer: Timer) -> float:
    return fmean(predicted_seconds(step, timer) for step in steps)


def completed(typed: Json, software: Software, memory_share: float | None = None) -> Plan:
    """With the choices that the row does not state made as `hetrl evaluate` makes them."""
    plan = _load(typed)
    evaluator, tasks = Evaluator(plan.cluster, plan.workload, software), dict(plan.tasks)
    if memory_share:
        live = live_sequences(evaluator, tasks["rollout"], memory_share)
        capped = (r.model_copy(update={"micro_batch": live}) for r in tasks["rollout"].replicas)
        tasks["rollout"] = tasks["rollout"].model_copy(update={"replicas": tuple(capped)})
    return plan.model_copy(update={"tasks": complete(evaluator, tasks)[0]})


def _load(typed: Json) -> Plan:
    """Some runs have a stage with no layer. The evaluator can cost that, but no plan file may say it."""
    replicas = typed["tasks"]["actor_train"]["replicas"]
    if all(stage["layers"] for stage in replicas[0]["stages"]):
        return load_plan(typed)
    legal = copy.deepcopy(typed)
    for replica in legal["tasks"]["actor_train"]["replicas"]:
        replica["stages"] = [stage for stage in replica["stages"] if stage["layers"]]
    plan = load_plan(legal)
    trainer = plan.tasks["actor_train"]
    whole = tuple(
        checked.model_copy(
            update={"stages": tuple(Stage.model_construct(**stage) for stage in replica["stages"])}
        )
        for checked, replica in zip(trainer.replicas, replicas, strict=True)
    )
    tasks = {**plan.tasks, "actor_train": trainer.model_copy(update={"replicas": whole})}
    return plan.model_copy(update={"tasks": tasks})
