"""The CPU as one of verl's platforms. To Ray it is still a GPU, so pools are made as on real ones."""

from contextlib import nullcontext

import torch
from verl.plugin.platform.platform_cuda import PlatformCUDA


def _nothing(*_, **__):
    pass


def _no_bytes(*_):
    return 0


class _DeviceModule:
    """torch.cpu, with what verl also expects of torch.cuda."""

    empty_cache = set_device = reset_peak_memory_stats = staticmethod(_nothing)
    memory_allocated = memory_reserved = staticmethod(_no_bytes)
    max_memory_allocated = max_memory_reserved = staticmethod(_no_bytes)
    set_rng_state = staticmethod(torch.set_rng_state)

    def __getattr__(self, name):
        return getattr(torch.cpu, name)

    def get_device_name(self):
        return "CPU"

    def mem_get_info(self):
        return 0, 0


class PlatformCPU(PlatformCUDA):
    device_name = "cpu"
    device_module = _DeviceModule()
    set_device = synchronize = set_allocator_settings = empty_cache = _nothing

    def is_available(self):
        return True

    def current_device(self):
        return "cpu"  # verl passes it to Tensor.to, where a number would mean a GPU

    def communication_backend_name(self):
        return "gloo"

    def is_ipc_supported(self):
        return False  # so weights reach vLLM through shared memory

    def nvtx_range(self, _):
        return nullcontext()
