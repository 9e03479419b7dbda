"""What verl does differently from other engines, as far as that bears on time and memory."""

from hetrl.cost.evaluator import Evaluator
from hetrl.cost.software import MEGATRON, TRANSFORMERS, Software
from hetrl.spec.cluster import Cluster
from hetrl.spec.workload import Workload

WITH_FSDP = Software(
    TRANSFORMERS._replace(older_attention=True, fp32_scatter=True),
    driver=True,
    in_turn=True,
    shares_weights=True,
    reward_workers=8,  # its default `reward.num_workers`
    weight_sender=True,
    sends_adapters=False,  # its checkpoint engines carry only the base, and FP8 is made from what arrives
    delta_bytes=6,  # an int32 position and the value
    delta_warning=(
        "Delta sync (checkpoint_engine.backend=delta_sharded) needs vLLM 0.29 to 0.31, and verl installs "
        "0.24; upgrade that, or send full weights with nccl. HetRL has not run it."
    ),
)
WITH_MEGATRON = WITH_FSDP._replace(trainer=MEGATRON)


def verl_evaluator(cluster: Cluster, workload: Workload, deltas: bool = True) -> Evaluator:
    software = WITH_MEGATRON if workload.engine == "verl-megatron" else WITH_FSDP
    return Evaluator(cluster, workload, software if deltas else software._replace(delta_bytes=0))


def uses_megatron(evaluator: Evaluator) -> bool:
    return evaluator.software.trainer is MEGATRON
