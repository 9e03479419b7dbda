"""vLLM's worker for one GPU, with the plan's cache and with weights that come from HetRL's worker there."""

import os
import time
from multiprocessing.connection import Connection
from threading import Thread
from typing import Any

import torch
import torch.distributed as dist
from torch._C._distributed_c10d import FileStore
from vllm import _custom_ops
from vllm.distributed.weight_transfer import WeightTransferEngineFactory
from vllm.distributed.weight_transfer.ipc_engine import IPCWeightTransferEngine
from vllm.platforms import current_platform

from hetrl.backends.torch.engine.vllm import handover
from hetrl.backends.torch.engine.vllm.settings import WorkerSettings

if current_platform.is_cpu():
    from vllm.v1.worker.cpu_worker import CPUWorker as PlatformWorker

    _custom_ops._supports_onednn = False  # it repacks weights, and then leaves a tied head stale
else:
    from vllm.v1.worker.gpu_worker import Worker as PlatformWorker


class HandoverEngine(IPCWeightTransferEngine):  # type: ignore[misc]
    """It inherits how an update starts and finishes, which differs between vLLM's releases."""

    connection: Connection

    def start_weight_update(self) -> None:
        for module in self.model.modules() if current_platform.is_cpu() else ():
            if getattr(module, "moe_kernel", None):  # only a new one packs the experts as a CPU needs them
                module.moe_kernel = None
        super().start_weight_update()

    @torch.no_grad()
    def update_weights(self, update_info: object) -> None:
        try:
            for tensors in handover.received_layers(self.connection, self.device, self.model_config.dtype):
                self.model.load_weights(list(tensors.items()))
                del tensors
        except BaseException:
            self.connection.close()  # or the sender would wait for ever
            raise


WeightTransferEngineFactory.register_engine("hetrl", HandoverEngine)


class Worker(PlatformWorker):  # type: ignore[misc]
    def init_device(self) -> None:
        Thread(target=_exit_with, args=[os.getppid()], daemon=True).start()
        self._settings = settings = WorkerSettings.from_environment()
        self.cache_config.kv_cache_memory_bytes = settings.kv_cache_bytes[self.rank]
        # Across nodes vLLM would use a TCPStore, which needs a free port and looks its peers up in DNS.
        size = len(settings.ranks)
        store = FileStore(settings.rendezvous, size)
        dist.init_process_group(current_platform.dist_backend, store=store, rank=self.rank, world_size=size)
        if current_platform.is_cpu():  # vLLM takes this for a node's workers, and it counts NUMA nodes
            current_platform.device_count = lambda: self.parallel_config.local_world_size
        super().init_device()

    def load_model(self, **options: Any) -> None:
        super().load_model(**options)
        key, rank = self._settings.key, self._settings.ranks[self.rank]
        self.weight_transfer_engine.connection = handover.connect(key, rank)
        if current_platform.is_cpu() and self.parallel_config.pipeline_parallel_size > 1:
            runner = self.model_runner  # whose warm-up would make these, but is skipped
            runner.intermediate_tensors = runner.model.make_empty_intermediate_tensors(
                batch_size=runner.max_num_tokens, dtype=self.model_config.dtype, device=self.device
            )


def _exit_with(parent: int) -> None:
    """One that is stuck in a collective would not notice, and would hold its GPU."""
    while os.getppid() == parent:
        time.sleep(1)
    os._exit(1)
