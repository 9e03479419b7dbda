"""The keys that are changed in every launch. None is about pools, parallelism, batches or what is learnt."""

from omegaconf import OmegaConf

_ACTOR = "actor_rollout_ref"
_FP32 = {"param_dtype": "fp32", "reduce_dtype": "fp32", "buffer_dtype": "fp32"}  # bf16 is far slower
_FSDP = {
    f"{_ACTOR}.actor": "fsdp_config",
    f"{_ACTOR}.ref": "fsdp_config",
    "critic": "fsdp",
}
_KV_CACHE_BYTES = 256 * 2**20
_SETTINGS = {
    "trainer.device": "cpu",
    f"{_ACTOR}.model.override_config.attn_implementation": "sdpa",
    "critic.model.override_config.attn_implementation": "sdpa",
    # Each of these is a process that imports PyTorch, and there are eight of each by default.
    "data.dataloader_num_workers": 0,
    "reward.num_workers": 1,
    "transfer_queue.backend.SimpleStorage.num_data_storage_units": 1,
    f"{_ACTOR}.rollout.agent.num_workers": 1,
}


def adapt_config(config):
    settings = dict(_SETTINGS)
    for role, engine in _FSDP.items():
        if OmegaConf.select(config, f"{role}.strategy") in ("fsdp", "fsdp2"):
            settings[f"{role}.strategy"] = "fsdp2"  # FSDP 1 needs an accelerator
            settings[f"{role}.{engine}.mixed_precision"] = _FP32
            settings[f"{role}.{engine}.use_torch_compile"] = False
    for section in (f"{_ACTOR}.rollout", "reward.reward_model.rollout"):
        server = _server(OmegaConf.select(config, section))
        settings |= {f"{section}.{key}": value for key, value in server.items()}
    if not config.actor_rollout_ref.rollout.max_model_len:  # the small cache may not hold a whole context
        longest = config.data.max_prompt_length + config.data.max_response_length
        settings[f"{_ACTOR}.rollout.max_model_len"] = longest
    for key, value in settings.items():
        OmegaConf.update(config, key, value, force_add=True)


def _server(section):
    alone = section.tensor_model_parallel_size == 1
    return {
        "dtype": "float32",
        "enforce_eager": True,
        "free_cache_engine": False,
        "enable_sleep_mode": False,
        "engine_kwargs.vllm.kv_cache_memory_bytes": _KV_CACHE_BYTES,
        "engine_kwargs.vllm.distributed_executor_backend": "uni" if alone else "mp",
    }
