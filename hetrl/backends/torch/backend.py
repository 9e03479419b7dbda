"""HetRL's own engine, in plain PyTorch with vLLM. It runs any plan that a solver makes."""

from hetrl.backends.base import Backend
from hetrl.cost.constants import STAGE_LAUNCHES, STAGE_LAUNCHES_ON_CPU
from hetrl.cost.software import TRANSFORMERS, Software
from hetrl.errors import InputError
from hetrl.spec.cluster import Cluster
from hetrl.spec.foreign import foreign_choices, foreign_needs
from hetrl.spec.plan import Plan

_SOFTWARE = Software(
    TRANSFORMERS._replace(fp32_gradients=True),
    native=True,
    delta_bytes=2,
    streams_weights=True,
    unmeasured="torch",
)


class TorchBackend(Backend):
    def software(self, cluster: Cluster) -> Software:
        """GPUs generate with vLLM, and CPUs with the engine's own model, which launches every layer."""
        if not any(kind.layer_ms or kind.cpu for kind in cluster.gpu_types.values()):
            return _SOFTWARE
        gpus = {gpu for machine in cluster.machines for gpu in machine.gpus}
        timed, on_cpu = any(gpu.layer_ms for gpu in gpus), all(gpu.cpu for gpu in gpus)
        launches = STAGE_LAUNCHES_ON_CPU if on_cpu else STAGE_LAUNCHES
        return _SOFTWARE._replace(
            cuda_graphs=not (timed and on_cpu), stage_launches=timed * launches, on_cpu=on_cpu
        )

    def check_runnable(self, plan: Plan) -> None:
        for problem in (*foreign_needs(plan.workload), *foreign_choices(plan)):
            raise InputError(problem)
