"""What verl loads, in each of its processes. Importing it patches verl."""

import os
from functools import partial, partialmethod

import torch
from verl.plugin.platform import platform_manager
from verl.utils import device
from wrapt import when_imported, wrap_function_wrapper

from verl_on_cpu.config import adapt_config
from verl_on_cpu.platform import PlatformCPU
from verl_on_cpu.rendezvous import file_store

os.environ.update(
    # vLLM would report its use, and find its own address by a socket towards a public DNS server.
    DO_NOT_TRACK="1",
    VLLM_NO_USAGE_STATS="1",
    VLLM_HOST_IP="127.0.0.1",
    GLOO_SOCKET_IFNAME="lo",
    USE_HUB_KERNELS="NO",  # transformers would download them, and fails on the meta device
    VERL_ENGINE_DEVICE="cuda",  # the device that the FSDP engine is registered for
    VLLM_CPU_OMP_THREADS_BIND="nobind",  # or each engine takes the same cores for itself
    VLLM_ENABLE_V1_MULTIPROCESSING="0",  # or an engine's only worker gets another process
    TQ_NUM_THREADS="1",  # or the queue warns, in each call, of having more threads than cores
    TORCH_COMPILE_DISABLE="1",  # for vLLM's workers, which compile their log-probabilities even when eager
)

platform_manager._current_platform = PlatformCPU()  # verl has already fallen back to NVIDIA's
device.auto_set_device = adapt_config  # each of verl's entry points calls it first


def _init_gloo(init, _, arguments, keywords):
    """verl names gloo once for the host and once for the device, which PyTorch refuses."""
    if "cpu:gloo" in keywords.get("backend", ""):
        keywords |= {"backend": "gloo", "store": file_store(os.environ["MASTER_PORT"])}
    return init(*arguments, **keywords)


wrap_function_wrapper(torch.distributed, "init_process_group", _init_gloo)


@when_imported("verl.workers.engine.fsdp.transformer_impl")
def _offload_unpinned(module):
    """Only an accelerator's runtime can pin memory."""
    policy = partial(module.CPUOffloadPolicy, pin_memory=False)
    module.CPUOffloadPolicy = lambda **_: policy()


@when_imported("verl.utils.model")
def _load_critic_with_sdpa(module):
    """verl asks for FlashAttention for a critic, whatever its config says."""

    def load(local_path, torch_dtype, model_config, trust_remote_code):
        from transformers import AutoModelForTokenClassification

        return AutoModelForTokenClassification.from_pretrained(
            local_path, dtype=torch_dtype, config=model_config, trust_remote_code=trust_remote_code
        )

    module.load_valuehead_model = load


@when_imported("verl.trainer.ppo.v1.replay_buffer")
def _poll_sooner(module):
    """The trainer looks for finished responses every 2 s, which is most of a tiny model's step."""
    module.ReplayBuffer.__init__ = partialmethod(module.ReplayBuffer.__init__, poll_interval=0.1)


@when_imported("verl.checkpoint_engine")
def _register_gloo(module):
    from verl_on_cpu.checkpoint_engine import GlooCheckpointEngine

    module.CheckpointEngineRegistry.register("nccl")(GlooCheckpointEngine)


@when_imported("vllm.v1.engine.async_llm")
def _pause_as_in_verls_vllm(module):
    """verl is written for vLLM 0.24, which needs another PyTorch. 0.32 has dropped this argument."""
    pause = module.AsyncLLM.pause_generation

    def pause_generation(engine, wait_for_inflight_requests=False, **rest):
        return pause(engine, **{"mode": "wait" if wait_for_inflight_requests else "abort"} | rest)

    module.AsyncLLM.pause_generation = pause_generation


@when_imported("verl.workers.rollout.vllm_rollout.bucketed_weight_transfer")
def _sockets_by_node(module):
    """Nodes of one machine share /tmp, where each names its sockets by its own ranks."""

    def init(original, _, arguments, keywords):
        own = f"{keywords['zmq_handle']}.{os.environ['RAY_RAYLET_PID']}"
        return original(*arguments, **keywords | {"zmq_handle": own})

    for end in ("Sender", "Receiver"):
        wrap_function_wrapper(module, f"BucketedWeight{end}.__init__", init)
