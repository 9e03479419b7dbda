"""What one replica's engine is started with. Nothing here needs vLLM."""

import json
import math
import os
from collections.abc import Sequence
from itertools import groupby
from typing import Any, NamedTuple, Self

from hetrl.backends.torch.engine.parallel_state import ParallelState
from hetrl.backends.torch.engine.training_job import DTYPE_NAMES, TrainingJob

_VARIABLE = "HETRL_VLLM_WORKER"
_SPARE_TOKENS = 3 * 128  # in the largest blocks: one is never used, and a sequence may straddle two more

_ENVIRONMENT = {
    "VLLM_NO_USAGE_STATS": "1",
    "DO_NOT_TRACK": "1",
    "HF_HUB_OFFLINE": "1",  # its weights come from the trainer
    "VLLM_ENABLE_V1_MULTIPROCESSING": "0",
}
# By default it binds cores that the other workers need, and compiles its sampler for minutes.
_ON_CPU = {"VLLM_CPU_OMP_THREADS_BIND": "nobind", "TORCH_COMPILE_DISABLE": "1"}


class WorkerSettings(NamedTuple):
    """For vLLM's workers. They go in the environment, since vLLM logs its own and keys caches on them."""

    rendezvous: str
    key: str  # that each shows to its GPU's worker
    ranks: Sequence[int]  # of those workers, by vLLM's own rank
    kv_cache_bytes: Sequence[int]  # the same

    @classmethod
    def from_environment(cls) -> Self:
        return cls(*json.loads(os.environ[_VARIABLE]))


def gpus_per_node(nodes: Sequence[str]) -> int:
    """vLLM wants nodes of one size, so a node with more of a replica's GPUs counts as several."""
    return math.gcd(*(len(list(run)) for _, run in groupby(nodes)))


def environment(settings: WorkerSettings, parallel: ParallelState, device: str) -> dict[str, str]:
    layers = ",".join(str(stage.layers) for stage in parallel.replica.stages)
    own = {_VARIABLE: json.dumps(settings), "VLLM_PP_LAYER_PARTITION": layers}
    return _ENVIRONMENT | own | (_ON_CPU if device == "cpu" else {})


def kv_cache_bytes(job: TrainingJob, parallel: ParallelState) -> list[int]:
    """For each of the replica's GPUs. When the cache is full vLLM preempts, so it never needs more."""
    tokens, cost = job.max_tokens("rollout", parallel.replica) + _SPARE_TOKENS, job.costs["rollout"]
    return [
        math.ceil(stage.layers * cost.cache_bytes(len(stage.gpus), tokens))
        for stage in parallel.replica.stages
        for _ in stage.gpus
    ]


def engine_arguments(job: TrainingJob, parallel: ParallelState, device: str, sleeps: bool) -> dict[str, Any]:
    workload, live = job.plan.workload, job.live_sequences(parallel.replica)
    longest = job.costs["rollout"].longest
    arguments = {
        "dtype": DTYPE_NAMES[job.precision],
        "tensor_parallel_size": len(parallel.tp_ranks),
        "pipeline_parallel_size": len(parallel.pp_ranks),
        "distributed_executor_backend": "mp" if len(parallel.replica_ranks) > 1 else "uni",
        "worker_cls": f"{__package__}.worker.Worker",
        "weight_transfer_config": {"backend": "hetrl"},
        "load_format": "dummy",
        "max_model_len": longest,
        "max_num_seqs": live,
        "max_num_batched_tokens": workload.prompt.max + live,
        "kv_cache_memory_bytes": max(kv_cache_bytes(job, parallel)),
        "gpu_memory_utilization": 0.05,  # with the cache's size given, only what must be free at the start
        "enable_prefix_caching": True,
        "skip_tokenizer_init": True,
        "generation_config": "vllm",
        "logprobs_mode": "processed_logprobs",  # with the temperature
        "disable_log_stats": True,
    }
    if "sliding_attention" in (getattr(job.setup.definitions["actor"].config, "layer_types", None) or ()):
        # vLLM's own Qwen has no window for only some layers, and its hybrid cache pads uneven stages.
        arguments |= {"model_impl": "transformers", "disable_hybrid_kv_cache_manager": True}
    if device == "cuda":
        return arguments | {"enable_sleep_mode": sleeps}
    # On a CPU, a request with a seed fails if its prefill is cut into chunks.
    whole = {"enable_chunked_prefill": False, "max_num_batched_tokens": longest + live}
    return arguments | whole | {"enforce_eager": True}


def model_config(job: TrainingJob) -> dict[str, Any]:
    """The actor's `config.json`. One given by its keys names no class, and may have few positions."""
    from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

    config, longest = job.setup.definitions["actor"].config, job.costs["rollout"].longest
    keys = config.to_dict()
    keys["architectures"] = [MODEL_FOR_CAUSAL_LM_MAPPING_NAMES[config.model_type]]
    if keys["rope_parameters"].get("rope_type") == "default":  # where it only sizes a table
        keys["max_position_embeddings"] = max(longest, config.max_position_embeddings)
    return keys
