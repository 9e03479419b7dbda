"""The Ray actor on one GPU. It imports PyTorch late, so that to ask where it is costs little."""

from __future__ import annotations

import os
import socket
from collections.abc import Callable
from importlib.metadata import version
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import psutil
import ray

from hetrl.solver.cores import usable_cores

if TYPE_CHECKING:
    from hetrl.backends.torch.engine.job import Job
    from hetrl.backends.torch.engine.worker import Worker


class Landing(NamedTuple):
    node_id: str
    gpu_id: str
    host_name: str
    cores: int
    version: str


def land() -> Landing:
    """Where this actor is. It also gives gloo Ray's interface, or gloo would look its host name up."""
    address = ray.util.get_node_ip_address()
    for interface, addresses in psutil.net_if_addrs().items():
        if any(each.address == address for each in addresses):
            os.environ.setdefault("GLOO_SOCKET_IFNAME", interface)
    node_id, gpus = ray.get_runtime_context().get_node_id(), ",".join(map(str, ray.get_gpu_ids()))
    return Landing(node_id, gpus, socket.gethostname(), usable_cores(), version("hetrl"))


class Host:
    worker: Worker

    def landing(self) -> Landing:
        return land()

    def sees(self, path: Path) -> bool:
        return path.exists()

    def prepare(self, threads: int, gpu: str | None) -> bool:
        """Whether it has CUDA. `gpu` is the one to use in place of that which Ray gave."""
        os.environ["CUDA_DEVICE_ORDER"] = "PCI_BUS_ID"  # as plans count them
        if gpu is not None:
            os.environ["CUDA_VISIBLE_DEVICES"] = gpu
        import torch

        import hetrl.backends.torch.engine.worker  # noqa: F401 - so that the wait for it is not taken for a failure to meet

        torch.set_num_threads(threads)
        return torch.cuda.is_available()

    def join(self, job: Job, rank: int, device: str, rendezvous: Path) -> None:
        from hetrl.backends.torch.engine.world import World

        self._job, self._world = job, World(job, rank, device, rendezvous)

    def load(self, checkpoint: Path | None, steps_done: int) -> None:
        from hetrl.backends.torch.engine.worker import Worker

        self.worker = Worker(self._job, self._world, checkpoint, steps_done)

    def call(self, action: str | Callable[..., Any], *arguments: object) -> Any:
        """A method of the worker by its name, or a function of the worker."""
        return (
            getattr(self.worker, action)(*arguments)
            if isinstance(action, str)
            else action(self.worker, *arguments)
        )
