"""What verl does differently from other engines, as far as that bears on time and memory."""

from hetrl.cost.evaluator import Evaluator
from hetrl.cost.software import MEGATRON, TRANSFORMERS, Software
from hetrl.spec.cluster import Cluster
from hetrl.spec.workload import Workload

WITH_FSDP = Software(
    TRANSFORMERS._replace(older_attention=True),
    driver=True,
    in_turn=True,
    shares_weights=True,
    reward_workers=8,  # its default `reward.num_workers`
    weight_sender=True,
    delta_bytes=6,  # an int32 position and the value
)
WITH_MEGATRON = WITH_FSDP._replace(trainer=MEGATRON)


def verl_evaluator(cluster: Cluster, workload: Workload) -> Evaluator:
    return Evaluator(cluster, workload, WITH_MEGATRON if workload.engine == "verl-megatron" else WITH_FSDP)


def uses_megatron(evaluator: Evaluator) -> bool:
    return evaluator.software.trainer is MEGATRON
