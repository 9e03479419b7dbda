"""The engine on one device, in this process and with no Ray."""

import gc
import os
import socket
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any, TypeVar

import torch.distributed as dist

import hetrl
from hetrl.backends.torch.engine.gpu_worker import GpuWorker
from hetrl.backends.torch.engine.progress import Progress
from hetrl.backends.torch.engine.training_job import TrainingJob, WorkerHost
from hetrl.backends.torch.engine.world import World
from hetrl.spec.load import load_cluster, load_workload

WorkerT = TypeVar("WorkerT", bound=GpuWorker)


def plan_on(cluster: Any, workload: Any, choices: Mapping[str, Mapping[str, Any]]) -> hetrl.Plan:
    """Every task on the cluster's first GPU. A task's `choices` may have its one `replica`'s."""
    job, gpu, tasks = load_workload(workload), f"{load_cluster(cluster).machines[0].name}:0", {}
    for name, model in job.models.items():
        own = dict(choices.get(name, {}))
        replica = {"sequences": job.sequences, "stages": [{"gpus": [gpu], "layers": model.layers}]}
        tasks[name] = {"replicas": [replica | own.pop("replica", {})]} | own
    return hetrl.evaluate({"cluster": cluster, "workload": workload, "tasks": tasks})


@contextmanager
def only_worker(job: TrainingJob, device: str, kind: type[WorkerT]) -> Iterator[WorkerT]:
    loopback, gpu = socket.if_indextoname(1), os.environ.get("CUDA_VISIBLE_DEVICES", "0").partition(",")[0]
    os.environ.update(GLOO_SOCKET_IFNAME=loopback, NCCL_SOCKET_IFNAME=f"={loopback}")
    with tempfile.TemporaryDirectory() as folder:
        world = World(
            job, 0, device, Path(folder, "rendezvous"), [WorkerHost("127.0.0.1", gpu, "")], Progress()
        )
        try:
            yield (worker := kind(job, world))
            vars(worker).clear()
        except Exception as error:
            for log in Path(folder).glob("*.log"):
                error.add_note(log.read_text(errors="replace"))
            raise
        finally:
            dist.destroy_process_group()
            gc.collect()
            world.empty_cache()
