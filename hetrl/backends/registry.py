"""Each engine's backend. No other module chooses by an engine's name."""

from hetrl.backends.base import Backend
from hetrl.backends.torch.backend import TorchBackend
from hetrl.backends.verl.backend import EitherVerlBackend, VerlBackend, needs_expert_parallelism
from hetrl.cost.evaluator import Evaluator
from hetrl.spec.cluster import Cluster
from hetrl.spec.engines import Engine
from hetrl.spec.foreign import foreign_needs
from hetrl.spec.load import load_training
from hetrl.spec.workload import Workload

BACKENDS: dict[Engine, Backend] = {
    "torch": TorchBackend(),
    "verl": EitherVerlBackend(),
    "verl-fsdp": VerlBackend(),
    "verl-megatron": VerlBackend(megatron=True),
}


def backend_of(workload: Workload) -> Backend:
    return BACKENDS[workload.engine]


def evaluator_for(cluster: Cluster, workload: Workload) -> Evaluator:
    return backend_of(workload).evaluator(cluster, workload)


def other_engine(workload: Workload) -> tuple[Engine, str] | None:
    """Where a workload names no engine and the default cannot run it: one that can, and why."""
    if "engine" in workload.model_fields_set:
        return None
    reasons, actor = list(foreign_needs(workload)), workload.models["rollout"]
    if needs_expert_parallelism(actor):
        reasons.append(f"{actor.name} needs expert parallelism, which the {workload.engine} engine lacks")
    if not reasons:
        return None
    from hetrl.backends.verl.learning import foreign_workload  # which most plans never need

    note = f"This plan is for verl, since the workload names no engine and {reasons[0]}."
    has_adamw = load_training(workload).optimizer == "adamw"
    return None if any(foreign_workload(workload)) or not has_adamw else ("verl", note)
