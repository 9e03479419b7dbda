"""An iteration of prime-rl's trainer. Its benchmark makes each row of a batch one document."""

from hetrl.catalog.gpus import find_gpu
from hetrl.cost.software import COMPILED, Software
from rows.case import Case, Peak, completed
from rows.facts import Facts
from rows.layouts import SPARE, bare_workload, cluster, offline_workload, replicas, task
from rows.table import Row

# As its source has them: FSDP2 keeps even frozen weights in fp32, and the loss takes the logits in chunks.
_CHOICES = {"offload": False, "fused_logits": True}
_FROZEN_BITS = 32


def trainer_case(row: Row, facts: Facts) -> Case:
    count, rank = row.count("gpu_count"), row.count("lora_rank", 0)
    sequences = count * row.count("micro_batches_per_gpu")
    workload = bare_workload(row, facts, sequences, 1, row.count("sequence_tokens") - 1)
    workload |= {"engine": "verl-fsdp", "lora": {"rank": rank} if rank else None}
    layers = [offline_workload(workload).models["actor_train"].layers]
    nodes, gpus = cluster(row, facts, [find_gpu(row["gpu_stated"]).name] * count, min(count, 8))
    stack = COMPILED._replace(
        older_attention=row["attention"] == "flash_attention_2",
        offloads_activations=row["activations"] == "Offload",
    )
    trainer = replicas(gpus, 1, layers, sequences, micro_batch=1, recompute=True, sharding="full")
    tasks = {
        "rollout": task(replicas([SPARE], 1, layers, sequences)),
        "actor_train": task(trainer, weight_bits=_FROZEN_BITS if rank else None, **_CHOICES),
    }
    plan = completed({"cluster": nodes, "workload": workload, "tasks": tasks}, software := Software(stack))
    peak = Peak(row.needed("peak_gib"), by_allocator=True)
    return Case(row, software, [plan], ("actor_train",), row.needed("iteration_s"), peak=peak)
