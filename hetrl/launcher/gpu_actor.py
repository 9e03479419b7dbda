"""The Ray actor on one GPU. It imports PyTorch late, so that asking for its location is cheap."""

from __future__ import annotations

import os
import socket
from collections.abc import Callable
from importlib.metadata import version
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import psutil
import ray

from hetrl.nodes.cores import usable_cores

if TYPE_CHECKING:
    from hetrl.backends.torch.engine.gpu_worker import GpuWorker
    from hetrl.backends.torch.engine.training_job import TrainingJob


class ActorLocation(NamedTuple):
    node_id: str
    gpu_id: str
    host_name: str
    cores: int
    version: str


def locate_actor() -> ActorLocation:
    """Report this actor's node and GPU. Also point gloo at Ray's interface, to avoid a DNS lookup."""
    address = ray.util.get_node_ip_address()
    for interface, addresses in psutil.net_if_addrs().items():
        if any(each.address == address for each in addresses):
            os.environ.setdefault("GLOO_SOCKET_IFNAME", interface)
    node_id, gpus = ray.get_runtime_context().get_node_id(), ",".join(map(str, ray.get_gpu_ids()))
    return ActorLocation(node_id, gpus, socket.gethostname(), usable_cores(), version("hetrl"))


class GpuActor:
    worker: GpuWorker

    def location(self) -> ActorLocation:
        return locate_actor()

    def sees(self, path: Path) -> bool:
        return path.exists()

    def prepare(self, threads: int, gpu: str | None) -> bool:
        """Import PyTorch, and return whether it has CUDA. `gpu` overrides the one that Ray assigned."""
        os.environ["CUDA_DEVICE_ORDER"] = "PCI_BUS_ID"  # as plans count them
        if gpu is not None:
            os.environ["CUDA_VISIBLE_DEVICES"] = gpu
        import torch

        import hetrl.backends.torch.engine.gpu_worker  # noqa: F401 - slow, so done before the rendezvous is timed

        torch.set_num_threads(threads)
        return torch.cuda.is_available()

    def join(self, job: TrainingJob, rank: int, device: str, rendezvous: Path) -> None:
        from hetrl.backends.torch.engine.world import World

        self._job, self._world = job, World(job, rank, device, rendezvous)

    def load(self, checkpoint: Path | None, steps_done: int) -> None:
        from hetrl.backends.torch.engine.gpu_worker import GpuWorker

        self.worker = GpuWorker(self._job, self._world, checkpoint, steps_done)

    def call(self, action: str | Callable[..., Any], *arguments: object) -> Any:
        """Call a method of the worker by name, or a function with the worker as its first argument."""
        return (
            getattr(self.worker, action)(*arguments)
            if isinstance(action, str)
            else action(self.worker, *arguments)
        )
