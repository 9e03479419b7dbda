"""This process among the others."""

from datetime import timedelta
from pathlib import Path

import torch
import torch.distributed as dist
from torch._C._distributed_c10d import FileStore

from hetrl.backends.torch.engine.job import Job
from hetrl.backends.torch.engine.roles import Ranks

# A rank may wait for as long as another task runs. It is the launcher that notices a failure.
_PATIENCE = timedelta(days=7)


class World:
    def __init__(self, job: Job, rank: int, device: str, rendezvous: Path) -> None:
        """Returns once every rank has come to the same `rendezvous`, a file that did not exist."""
        self.rank, self.network = rank, job.network
        self.device = torch.device("cuda:0" if device == "cuda" else device)
        if self.device.type == "cuda":
            torch.cuda.set_device(self.device)
        backend = "nccl" if self.device.type == "cuda" else "gloo"
        store = FileStore(str(rendezvous), len(job.gpus))  # a TCPStore would look its peers up in DNS
        dist.init_process_group(backend, store=store, rank=rank, world_size=len(job.gpus), timeout=_PATIENCE)
        # NCCL lets some ranks send among themselves only after all have taken part in something.
        dist.all_reduce(torch.zeros(1, device=self.device))

        # NCCL keeps a pair's messages in order, so a pipeline needs a group for each direction.
        self.forwards, self.backwards = dist.new_group(timeout=_PATIENCE), dist.new_group(timeout=_PATIENCE)
        self.host = dist.new_group(backend="gloo", timeout=_PATIENCE)
        self.task_hosts = {
            task: dist.new_group(sorted(roles), backend="gloo", timeout=_PATIENCE)
            for task, roles in job.roles.items()
        }
        wanted: set[Ranks] = set()
        for task, roles in job.roles.items():
            for role in roles.values():
                wanted |= {ranks for ranks in (role.tensor_group, role.sequence_group) if len(ranks) > 1}
                if role.replica.sharding == "full":
                    wanted.add(role.shard_group)
                elif job.plan.tasks[task].weights_on_cpu:
                    wanted.add((role.rank,))
        self.groups: dict[Ranks, dist.ProcessGroup] = {
            ranks: dist.new_group(ranks, timeout=_PATIENCE) for ranks in sorted(wanted)
        }

    def group(self, ranks: Ranks) -> dist.ProcessGroup | None:
        """None for a rank alone."""
        return self.groups[ranks] if len(ranks) > 1 else None

    def meet(self, group: dist.ProcessGroup) -> None:
        self.settle()
        if group.size() > 1:
            dist.barrier(group)

    def settle(self) -> None:
        """Waits for the device to do what it has been told."""
        if self.device.type == "cuda":
            torch.cuda.synchronize()
