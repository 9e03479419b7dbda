"""The Ray actor on one GPU. It imports PyTorch late, so that asking for its location is cheap."""

from __future__ import annotations

import os
import socket
import tempfile
from collections.abc import Callable, Mapping, Sequence
from importlib.metadata import version
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import psutil
import ray

from hetrl.backends.torch.engine.progress import Progress, log_ends, log_file
from hetrl.launcher.environment import adopt_environment
from hetrl.nodes.cores import usable_cores
from hetrl.nodes.fabric import rdma_kind

if TYPE_CHECKING:
    from hetrl.backends.torch.engine.gpu_worker import GpuWorker
    from hetrl.backends.torch.engine.model_definition import ModelDefinition
    from hetrl.backends.torch.engine.replica_worker import ReplicaWorker
    from hetrl.backends.torch.engine.training_job import TrainingJob, WorkerHost
    from hetrl.backends.torch.engine.weight_copy import Update

THREADS = 64
"""Others answer while the first is stuck in a collective, and hand out weights while it trains."""


class ActorLocation(NamedTuple):
    node_id: str
    gpu_id: str
    host_name: str
    cores: int
    version: str
    address: str
    rdma: str


def locate_actor() -> ActorLocation:
    """Report this actor's node and GPU. Also point gloo and NCCL at Ray's interface.

    gloo would look its host up in DNS, and NCCL may pick an interface that its peers cannot reach.
    """
    address = ray.util.get_node_ip_address()
    for interface, addresses in psutil.net_if_addrs().items():
        if any(each.address == address for each in addresses):
            os.environ.setdefault("GLOO_SOCKET_IFNAME", interface)
            os.environ.setdefault("NCCL_SOCKET_IFNAME", f"={interface}")
    node_id, gpus = ray.get_runtime_context().get_node_id(), ",".join(map(str, ray.get_gpu_ids()))
    return ActorLocation(
        node_id, gpus, socket.gethostname(), usable_cores(), version("hetrl"), address, rdma_kind()
    )


class GpuActor:
    worker: GpuWorker | ReplicaWorker

    def __init__(self, environment: Mapping[str, str]) -> None:
        adopt_environment(environment)
        self._progress = Progress()

    def location(self) -> ActorLocation:
        return locate_actor()

    def progress(self) -> Progress:
        return self._progress

    def prepare(self, threads: int, gpu: str, is_local: bool) -> bool:
        """Import PyTorch on this GPU, and return whether it has CUDA."""
        locate_actor()
        os.environ.update(CUDA_DEVICE_ORDER="PCI_BUS_ID", CUDA_VISIBLE_DEVICES=gpu)  # as plans count them
        if is_local:  # where nothing may listen beyond loopback
            os.environ.update(NCCL_NET="Socket", NCCL_SOCKET_IFNAME="=lo")
        # vLLM cannot sleep with expandable segments, and containers forbid what sharing them takes.
        for name in {"PYTORCH_ALLOC_CONF", "PYTORCH_CUDA_ALLOC_CONF"} & os.environ.keys():
            os.environ[name] = os.environ[name].replace(
                "expandable_segments:True", "expandable_segments:False"
            )
        import torch

        import hetrl.backends.torch.engine.gpu_worker  # noqa: F401 - slow, so done before the rendezvous is timed

        torch.set_num_threads(threads)
        return torch.cuda.is_available()

    def download(self, definitions: Sequence[ModelDefinition]) -> None:
        from hetrl.backends.torch.engine.weight_loader import weights_folder

        for definition in definitions:
            weights_folder(definition)

    def own_folder(self) -> Path:
        """Among Ray's files on this node."""
        return Path(tempfile.mkdtemp(prefix="hetrl-", dir=ray.get_runtime_context().get_temp_dir()))

    def logs(self, folder: Path) -> dict[tuple[int, str], str]:
        return log_ends(folder)

    def join(
        self, job: TrainingJob, rank: int, device: str, rendezvous: Path, hosts: Sequence[WorkerHost]
    ) -> None:
        from hetrl.backends.torch.engine.world import World

        os.environ.setdefault("NCCL_DEBUG", "WARN")
        os.environ.setdefault("NCCL_DEBUG_FILE", str(log_file(rendezvous, rank, "nccl")))
        self._progress = Progress()
        self._job, self._world = job, World(job, rank, device, rendezvous, hosts, self._progress)

    def load(self, checkpoint: Path | None, steps_done: int) -> None:
        from hetrl.backends.torch.engine.gpu_worker import GpuWorker
        from hetrl.backends.torch.engine.replica_worker import ReplicaWorker

        job, world = self._job, self._world
        self.worker = (
            GpuWorker(job, world, checkpoint, steps_done)
            if job.replica is None
            else ReplicaWorker(job, world)
        )

    def updates(self, held: Mapping[int, int], version: int) -> dict[int, Update]:
        """As a `WeightMirror` gives them."""
        found: dict[int, Update] = self.call(lambda worker: worker.publisher.updates(held, version))
        return found

    def call(self, action: str | Callable[..., Any], *arguments: object) -> Any:
        """Call a method of the worker by name, or a function with the worker as its first argument."""
        return (
            getattr(self.worker, action)(*arguments)
            if isinstance(action, str)
            else action(self.worker, *arguments)
        )
