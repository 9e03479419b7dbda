"""This rank's device and its torch.distributed process groups."""

from datetime import timedelta
from pathlib import Path

import torch
import torch.distributed as dist
from torch._C._distributed_c10d import FileStore

from hetrl.backends.torch.engine.parallel_state import Ranks
from hetrl.backends.torch.engine.training_job import TrainingJob

# A rank may wait for as long as another task runs. It is the launcher that notices a failure.
_TIMEOUT = timedelta(days=7)


class World:
    def __init__(self, job: TrainingJob, rank: int, device: str, rendezvous: Path) -> None:
        """Block until every rank has joined through `rendezvous`, a file that must not exist yet."""
        self.rank, self.topology = rank, job.topology
        self.device = torch.device("cuda:0" if device == "cuda" else device)
        if self.device.type == "cuda":
            torch.cuda.set_device(self.device)
        backend = "nccl" if self.device.type == "cuda" else "gloo"
        store = FileStore(str(rendezvous), len(job.gpus))  # a TCPStore would look its peers up in DNS
        dist.init_process_group(backend, store=store, rank=rank, world_size=len(job.gpus), timeout=_TIMEOUT)
        # NCCL lets some ranks send among themselves only after all have taken part in something.
        dist.all_reduce(torch.zeros(1, device=self.device))

        # NCCL keeps a pair's messages in order, so a pipeline needs a group for each direction.
        self.forward_group = dist.new_group(timeout=_TIMEOUT)
        self.backward_group = dist.new_group(timeout=_TIMEOUT)
        self.cpu_group = dist.new_group(backend="gloo", timeout=_TIMEOUT)
        self.task_cpu_groups = {
            task: dist.new_group(sorted(states), backend="gloo", timeout=_TIMEOUT)
            for task, states in job.task_ranks.items()
        }
        wanted: set[Ranks] = set()
        for task, states in job.task_ranks.items():
            for parallel in states.values():
                wanted |= {ranks for ranks in (parallel.tp_ranks, parallel.sp_ranks) if len(ranks) > 1}
                if parallel.replica.sharding == "full":
                    wanted.add(parallel.shard_group)
                elif job.plan.tasks[task].weights_on_cpu:
                    wanted.add((parallel.rank,))
        self.groups: dict[Ranks, dist.ProcessGroup] = {
            ranks: dist.new_group(ranks, timeout=_TIMEOUT) for ranks in sorted(wanted)
        }

    def group(self, ranks: Ranks) -> dist.ProcessGroup | None:
        """The process group of `ranks`, or None for a single rank."""
        return self.groups[ranks] if len(ranks) > 1 else None

    def barrier(self, group: dist.ProcessGroup) -> None:
        self.synchronize()
        if group.size() > 1:
            dist.barrier(group)

    def synchronize(self) -> None:
        """Wait for the GPU's queued kernels."""
        if self.device.type == "cuda":
            torch.cuda.synchronize()
