"""Each task's output, from its replicas straight to the ranks that read it.

It travels on threads of its own, so a rank relays it while it runs some other task.
"""

import pickle
from collections.abc import Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

import torch
import torch.distributed as dist

from hetrl.backends.torch.engine.job import Job
from hetrl.backends.torch.engine.network import Hop
from hetrl.backends.torch.engine.world import World
from hetrl.spec.workload import NEEDS, TASKS, Task

Output = Mapping[int, Any]
"""Something for each of some sequences."""


class Mail:
    def __init__(self, job: Job, world: World) -> None:
        self._world, self._threads = world, ThreadPoolExecutor(len(job.roles))
        self._ways: dict[Task, list[tuple[int, list[Hop]]]] = {}
        self._own: dict[Task, Future[Output]] = {}
        self._arriving: dict[Task, Future[list[Any]]] = {}
        for task, roles in job.roles.items():
            readers = sorted(
                {rank for other in job.roles if task in NEEDS[other] for rank in job.roles[other]}
            )
            speakers = [role.rank for role in roles.values() if role.speaks]
            self._ways[task] = [
                (speaker, world.network.spread([speaker], readers, turn))
                for turn, speaker in enumerate(speakers)
                if readers and world.rank in (speaker, *readers)
            ]

    def expect(self, task: Task) -> None:
        """Every rank must call this before each run of the task."""
        self._own[task] = Future()
        self._arriving[task] = self._threads.submit(self._carry, task, self._own[task])

    def post(self, task: Task, output: Output) -> None:
        self._own[task].set_result(output)

    def collect(self, task: Task) -> list[Any]:
        """By sequence. It is whole only on a rank of a task that needs it."""
        return self._arriving[task].result()

    def _carry(self, task: Task, own: Future[Output]) -> list[Any]:
        rank, group, tag = self._world.rank, self._world.host, TASKS.index(task)
        found: dict[int, Any] = {}
        sending = []
        for speaker, hops in self._ways[task]:
            targets = [hop.target for hop in hops if hop.source == rank]
            if speaker == rank:
                found |= own.result()
                data = bytearray(pickle.dumps(own.result()) if targets else b" ")
            else:
                (source,), size = [hop.source for hop in hops if hop.target == rank], torch.zeros(1).long()
                dist.recv(size, source, group, tag)
                data = bytearray(int(size))
                dist.recv(torch.frombuffer(data, dtype=torch.uint8), source, group, tag)
                found |= pickle.loads(data)
            for target in targets:
                for part in (torch.tensor([len(data)]), torch.frombuffer(data, dtype=torch.uint8)):
                    sending.append(dist.isend(part, target, group, tag))
        for work in filter(None, sending):
            work.wait()
        return [found[index] for index in sorted(found)]
