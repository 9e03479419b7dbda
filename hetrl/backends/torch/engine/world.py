"""This rank's device and its torch.distributed process groups."""

from collections.abc import Iterable, Sequence
from datetime import timedelta
from itertools import pairwise
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch._C._distributed_c10d import FileStore

from hetrl.backends.torch.engine.collectives import socket_options
from hetrl.backends.torch.engine.parallel_state import Ranks
from hetrl.backends.torch.engine.progress import Progress
from hetrl.backends.torch.engine.training_job import TrainingJob, WorkerHost

# A rank may wait for as long as another task runs. It is the launcher that notices a stall, by `Progress`.
_TIMEOUT = timedelta(days=7)


class World:
    def __init__(
        self,
        job: TrainingJob,
        rank: int,
        device: str,
        rendezvous: Path,
        hosts: Sequence[WorkerHost],
        progress: Progress,
    ) -> None:
        """Block until every rank has joined through `rendezvous`, a file that must not exist yet."""
        self.rank, self.topology, self.hosts, self.progress = rank, job.topology, hosts, progress
        self.rendezvous = rendezvous
        self.device = torch.device("cuda:0" if device == "cuda" else device)
        if self.device.type == "cuda":
            torch.cuda.set_device(self.device)
            # cuDNN's attention builds a graph for each new shape, and every sequence has one.
            torch.backends.cuda.enable_cudnn_sdp(False)
        everyone = tuple(range(len(job.gpus)))
        self._uses_nccl = self.device.type == "cuda" and bool(job.torch_tasks)  # vLLM has its own
        dist.init_process_group(
            "nccl" if self._uses_nccl else "gloo",
            store=FileStore(str(rendezvous), len(everyone)),  # a TCPStore would look its peers up in DNS
            rank=rank,
            world_size=len(everyone),
            timeout=_TIMEOUT,
            pg_options=self._options(everyone),
        )
        # NCCL lets some ranks send among themselves only after all have taken part in something.
        dist.all_reduce(torch.zeros(1, device=self.device if self._uses_nccl else "cpu"))

        self.cpu_group = dist.new_group(backend="gloo", timeout=_TIMEOUT)
        self.task_cpu_groups = {
            task: dist.new_group(sorted(states), backend="gloo", timeout=_TIMEOUT)
            for task, states in job.task_ranks.items()
        }
        engines = {own.replica_ranks for own in job.task_ranks.get("rollout", {}).values()}
        self.engine_cpu_groups = {
            ranks: dist.new_group(ranks, backend="gloo", timeout=_TIMEOUT) for ranks in sorted(engines)
        }
        self._fabrics = self.topology.fabrics([host.rdma for host in hosts]) if job.torch_tasks else []
        wanted, hops = set(self._fabrics), set[tuple[int, int]]()
        for task in job.torch_tasks:
            for parallel in job.task_ranks[task].values():
                wanted |= {ranks for ranks in (parallel.tp_ranks, parallel.sp_ranks) if len(ranks) > 1}
                if parallel.replica.sharding == "full":
                    wanted.add(parallel.shard_group)
                elif job.plan.tasks[task].weights_on_cpu:
                    wanted.add((parallel.rank,))
                hops |= {*pairwise(parallel.pp_ranks), *pairwise(parallel.pp_ranks[::-1])}
        self.groups = {ranks: self._connected(ranks) for ranks in sorted(wanted)}
        # NCCL keeps a group's messages in order, so a pipeline needs one for each direction of a hop.
        self.hop_groups = {hop: self._connected_hop(*hop) for hop in sorted(hops)}

    def group(self, ranks: Ranks) -> dist.ProcessGroup | None:
        """The process group of `ranks`, or None for a single rank."""
        return self.groups[ranks] if len(ranks) > 1 else None

    def fabric_group(self, peer: int) -> dist.ProcessGroup | None:
        """The group that reaches `peer` over RDMA, or None where the default one is as good."""
        shared = (ranks for ranks in self._fabrics if peer in ranks and self.rank in ranks)
        return next(map(self.groups.__getitem__, shared), None)

    def needs_sockets(self, ranks: Iterable[int]) -> bool:
        """Whether some of them have an RDMA network that does not join them all."""
        places = {(self.topology.region_of[rank], self.hosts[rank].rdma) for rank in ranks}
        return len(places) > 1 and any(rdma for _, rdma in places)

    def barrier(self, group: dist.ProcessGroup) -> None:
        self.synchronize()
        if group.size() > 1:
            dist.barrier(group)

    def synchronize(self) -> None:
        """Wait for the GPU's queued kernels."""
        if self.device.type == "cuda":
            torch.cuda.synchronize()

    def empty_cache(self) -> None:
        """Give freed blocks back to the GPU. The next task's have other sizes, or are in another process."""
        if self.device.type == "cuda":
            torch.cuda.ipc_collect()
            torch.cuda.empty_cache()

    def _options(self, ranks: Ranks) -> Any:
        return socket_options() if self._uses_nccl and self.needs_sockets(ranks) else None

    def _connected(self, ranks: Ranks) -> dist.ProcessGroup:
        """NCCL connects on first use, and blocks until its peers do. Here all do so in one order."""
        group: dist.ProcessGroup = dist.new_group(ranks, _TIMEOUT, pg_options=self._options(ranks))
        if self.rank in ranks:
            dist.all_reduce(torch.zeros(1, device=self.device), group=group)
            self.synchronize()
        self.progress.tick()
        return group

    def _connected_hop(self, source: int, target: int) -> dist.ProcessGroup:
        """Sending has a communicator of its own, so no collective would connect it."""
        ranks = source, target
        group: dist.ProcessGroup = dist.new_group(ranks, _TIMEOUT, pg_options=self._options(ranks))
        if self.rank == source:
            dist.send(torch.zeros(1, device=self.device), target, group)
        elif self.rank == target:
            dist.recv(torch.zeros(1, device=self.device), source, group)
        self.synchronize()
        self.progress.tick()
        return group
