"""Sends each task's output from its replicas directly to the ranks that consume it.

Transfers run on background threads, so a rank can relay one while it runs another task.
"""

from collections.abc import Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from safetensors.numpy import load, save

from hetrl.backends.torch.engine.batch import batch_arrays, batch_of
from hetrl.backends.torch.engine.rank_topology import Hop
from hetrl.backends.torch.engine.training_job import TrainingJob
from hetrl.backends.torch.engine.world import World
from hetrl.spec.workload import NEEDS, TASKS, Task

Output = Mapping[int, Any]
"""A task's results, by the index of the sequence."""


def encode_output(task: Task, output: Output) -> bytes:
    """Plain arrays and no pickle, since gloo's sockets take no token."""
    arrays, values = {}, list(output.values())
    if values and task == "rollout":
        arrays = batch_arrays(values)
    elif values:
        arrays = {"values": np.concatenate(values), "ends": np.cumsum([len(each) for each in values])}
    return save(arrays | {"indexes": np.array(list(output), np.int64)})


def decode_output(task: Task, data: bytes) -> Output:
    arrays = load(data)
    if not (indexes := arrays["indexes"].tolist()):
        return {}
    values = batch_of(arrays) if task == "rollout" else np.split(arrays["values"], arrays["ends"][:-1])
    return dict(zip(indexes, values, strict=True))


class OutputTransfer:
    def __init__(self, job: TrainingJob, world: World) -> None:
        self._world, self._threads = world, ThreadPoolExecutor(len(job.task_ranks))
        self._broadcasts: dict[Task, list[tuple[int, list[Hop]]]] = {}
        self._own: dict[Task, Future[Output]] = {}
        self._arriving: dict[Task, Future[list[Any]]] = {}
        for task in job.task_ranks:
            readers = sorted(
                {rank for other in job.task_ranks if task in NEEDS[other] for rank in job.task_ranks[other]}
            )
            self._broadcasts[task] = [
                (sender, world.topology.broadcast_tree([sender], readers, turn))
                for turn, sender in enumerate(job.output_ranks(task))
                if readers and world.rank in (sender, *readers)
            ]

    def prepare(self, task: Task) -> None:
        """Start the task's transfer thread. Every rank must call this before each run of the task."""
        self._own[task] = Future()
        self._arriving[task] = self._threads.submit(self._relay, task, self._own[task])

    def send(self, task: Task, output: Output) -> None:
        self._own[task].set_result(output)

    def receive(self, task: Task) -> list[Any]:
        """Wait for the task's output, in sequence order. It is complete only on ranks that consume it."""
        return self._arriving[task].result()

    def _relay(self, task: Task, own: Future[Output]) -> list[Any]:
        rank, group, tag = self._world.rank, self._world.cpu_group, TASKS.index(task)
        found: dict[int, Any] = {}
        sending = []
        for sender, hops in self._broadcasts[task]:
            targets = [hop.target for hop in hops if hop.source == rank]
            if sender == rank:
                found |= own.result()
                data = bytearray(encode_output(task, own.result()) if targets else b" ")
            else:
                (source,), size = [hop.source for hop in hops if hop.target == rank], torch.zeros(1).long()
                dist.recv(size, source, group, tag)
                data = bytearray(int(size))
                dist.recv(torch.frombuffer(data, dtype=torch.uint8), source, group, tag)
                found |= decode_output(task, bytes(data))
            for target in targets:
                for part in (torch.tensor([len(data)]), torch.frombuffer(data, dtype=torch.uint8)):
                    sending.append(dist.isend(part, target, group, tag))
        for work in filter(None, sending):
            work.wait()
        return [found[index] for index in sorted(found)]
