"""verl, with vLLM for rollout and FSDP or Megatron for training. Most plans are spared its imports."""

import math
from collections.abc import Iterable
from contextlib import suppress

from hetrl.backends.base import Backend, ResolvedPlan
from hetrl.backends.verl.software import WITH_FSDP, WITH_MEGATRON, verl_evaluator
from hetrl.completion import is_complete
from hetrl.cost.evaluator import Evaluator
from hetrl.cost.software import Software
from hetrl.errors import InputError
from hetrl.solver.budget import Budget
from hetrl.solver.problem import FREE_SOLVERS, Options, SearchResult
from hetrl.solver.space import Space
from hetrl.spec.cluster import Cluster
from hetrl.spec.engines import Engine
from hetrl.spec.model import Model
from hetrl.spec.plan import Plan
from hetrl.spec.workload import Workload

_MEGATRON_GAIN = 0.1  # it is harder to install and to debug than FSDP, and no better predicted
_MOST_UNDIVIDED_EXPERTS = 1e11  # parameters


def needs_expert_parallelism(model: Model) -> bool:
    """Every published RL step of such a model has it. FSDP would gather all experts for each micro-batch."""
    return model.routed_layer_parameters * model.layers > _MOST_UNDIVIDED_EXPERTS


class VerlBackend(Backend):
    compared_with, runs_on_verl = "torch", True

    def __init__(self, megatron: bool = False) -> None:
        self._megatron = megatron

    def software(self, cluster: Cluster) -> Software:
        return WITH_MEGATRON if self._megatron else WITH_FSDP

    def refusals(self, workload: Workload) -> Iterable[InputError]:
        from hetrl.backends.verl.learning import foreign_workload

        return foreign_workload(workload)

    def spaces(self, evaluator: Evaluator, budget: Budget) -> Iterable[Space]:
        from hetrl.backends.verl.search.space import VerlSpace, stage_limits

        return (VerlSpace(evaluator, budget, most, {}) for most in stage_limits(evaluator))

    def resolve(self, evaluator: Evaluator, plan: Plan) -> ResolvedPlan:
        from hetrl.backends.verl.expressing import express

        given = dict(plan.tasks)
        if plan.launch:
            return ResolvedPlan(evaluator, given)
        try:
            found = express(plan)
        except InputError as error:
            return ResolvedPlan(evaluator, given, (f"`hetrl export` would refuse this plan: {error}.",))
        settled = is_complete(given) and given["rollout"].memory_share is not None
        return ResolvedPlan(found.evaluator, given if settled else found.tasks)

    def reuse(self, evaluator: Evaluator, earlier: Plan) -> ResolvedPlan | None:
        """verl cannot run on a part of a pool, so all of its GPUs must be there."""
        from hetrl.backends.verl.expressing import express

        topology, engine = evaluator.topology, earlier.workload.engine
        gpus = (gpu for task in earlier.tasks.values() for replica in task.replicas for gpu in replica.gpus)
        if evaluator.workload.engine in ("verl", engine) and all(gpu in topology.index for gpu in gpus):
            workload = evaluator.workload.model_copy(update={"engine": engine})
            with suppress(InputError):
                found = express(Plan(cluster=topology.cluster, workload=workload, tasks=earlier.tasks))
                return ResolvedPlan(found.evaluator, found.tasks)
        return None

    def check_runnable(self, plan: Plan) -> None:
        """Its export says what verl cannot run."""


class EitherVerlBackend(VerlBackend):
    """FSDP, unless Megatron is clearly better, or the actor needs its expert parallelism."""

    def search(self, evaluator: Evaluator, options: Options, budget: Budget) -> SearchResult:
        if evaluator.workload.engine != "verl":
            return super().search(evaluator, options, budget)

        def on(engine: Engine, options: Options, share: float) -> SearchResult:
            workload = evaluator.workload.model_copy(update={"engine": engine})
            own = verl_evaluator(evaluator.topology.cluster, workload, bool(evaluator.software.delta_bytes))
            with budget.time_slice(share):
                return self.search(own, options, budget)

        if needs_expert_parallelism(evaluator.workload.models["rollout"]):
            megatron = on("verl-megatron", options, 0.8)
            if megatron.best and options.goal.allows(megatron.best.step):
                return megatron
            fsdp = on("verl-fsdp", options, 1.0)
        else:
            fsdp, megatron = on("verl-fsdp", options, 0.4), on("verl-megatron", options, 1.0)
        if options.evaluations and _is_clearly_better(megatron, fsdp):
            # The choice must not turn on how far FSDP's search had come, or a longer one could undo a gain.
            unlimited = on("verl-fsdp", options._replace(solver="hybrid", evaluations=None), 1.0)
            if options.solver in FREE_SOLVERS and not _is_clearly_better(megatron, unlimited):
                return fsdp if fsdp.best and options.goal.allows(fsdp.best.step) else unlimited
        return megatron if _is_clearly_better(megatron, fsdp) else fsdp


def _is_clearly_better(megatron: SearchResult, fsdp: SearchResult) -> bool:
    """Losses are logarithms."""
    if not (megatron.best and fsdp.best):
        return bool(megatron.best)
    return fsdp.best.loss - megatron.best.loss >= math.log1p(_MEGATRON_GAIN)
