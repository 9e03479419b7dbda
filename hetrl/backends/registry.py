"""Each engine's backend. No other module chooses by an engine's name."""

from hetrl.backends.base import Backend
from hetrl.backends.torch.backend import TorchBackend
from hetrl.backends.verl.backend import EitherVerlBackend, VerlBackend
from hetrl.cost.evaluator import Evaluator
from hetrl.spec.cluster import Cluster
from hetrl.spec.engines import Engine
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
