"""What the engines that run a job do differently from one another."""

from typing import NamedTuple

from hetrl.cost.constants import STAGE_LAUNCHES, STAGE_LAUNCHES_ON_CPU
from hetrl.spec.cluster import Cluster
from hetrl.spec.workload import Engine


class Trainer(NamedTuple):
    """An engine for forward passes and training."""

    kernels: str  # which `activation_passes` it has
    splits_residuals: bool = False  # tensor parallelism divides norms and residuals too
    fp32_gradients: bool = False
    stores_scores: bool = False  # attention is not fused, so it writes every score, masked or not
    blocking_sends: bool = False  # a stage waits while its activations travel
    overlaps_exchange: bool = False  # tensor parallel traffic runs behind the products, in pieces
    tf32: bool = False  # fp32 products run on tensor cores, where there are any


TRANSFORMERS = Trainer("transformers")
COMPILED = Trainer("fused", splits_residuals=True)
MEGATRON = Trainer("fused", splits_residuals=True, fp32_gradients=True)
MEGATRON_2021 = Trainer(
    "megatron_2021", fp32_gradients=True, stores_scores=True, blocking_sends=True, tf32=True
)


class Software(NamedTuple):
    trainer: Trainer = TRANSFORMERS
    generator: str = "vllm_in_rl"  # which `decode_layer_seconds` and `sampling_seconds` it has
    cuda_graphs: bool = True  # in decoding
    stage_launches: float = 0.0  # what a call to a stage takes on the host, counted in layers
    on_cpu: bool = False  # which does in turn what a GPU and its host do at once
    pads: bool = False  # every sequence is scored and trained at the longest length
    driver: bool = False  # batches pass through one process
    in_turn: bool = False  # tasks never run side by side, apart from an async rollout
    shares_weights: bool = False  # a model is scored with its trainer's own weights, not with a copy


_VERL = Software(driver=True, in_turn=True, shares_weights=True)
ENGINES: dict[Engine, Software] = {
    "torch": Software(),
    "verl": _VERL,
    "verl-fsdp": _VERL,
    "verl-megatron": _VERL._replace(trainer=MEGATRON),
}


def software_on(cluster: Cluster, engine: Engine) -> Software:
    """The torch engine decodes with no CUDA graphs. What that costs is known only where it was profiled."""
    if engine != "torch" or not any(kind.layer_ms or kind.cpu for kind in cluster.gpu_types.values()):
        return ENGINES[engine]
    gpus = {gpu for machine in cluster.machines for gpu in machine.gpus}
    timed, on_cpu = any(gpu.layer_ms for gpu in gpus), all(gpu.cpu for gpu in gpus)
    launches = STAGE_LAUNCHES_ON_CPU if on_cpu else STAGE_LAUNCHES
    return ENGINES[engine]._replace(cuda_graphs=not timed, stage_launches=timed * launches, on_cpu=on_cpu)
