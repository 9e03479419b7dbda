"""One rank's part in a rollout replica. Its first rank leads, and the others do as they are told."""

import json
from collections.abc import Callable, Mapping
from typing import Any

import torch
import torch.distributed as dist

from hetrl.backends.torch.engine.batch import Episode, Prompt, Request
from hetrl.backends.torch.engine.conversations import Conversations
from hetrl.backends.torch.engine.cpu_rollout import CpuRollout
from hetrl.backends.torch.engine.training_job import TrainingJob
from hetrl.backends.torch.engine.vllm.rollout import VllmRollout
from hetrl.backends.torch.engine.world import World

_IDLE_SECONDS = 0.02  # for which it waits for a tool or a reward, while nothing decodes


class Rollout:
    def __init__(self, job: TrainingJob, world: World, engine: CpuRollout | VllmRollout) -> None:
        self._world, self.engine = world, engine
        self._ranks = job.task_ranks["rollout"][world.rank].replica_ranks
        self.leads, self._decoding = world.rank == self._ranks[0], 0
        self.conversations = Conversations(job) if self.leads else None
        self.actions: dict[str, Callable[..., Any]] = {
            "advance": lambda requests: engine.advance([Request(*own) for own in requests])
        }

    def generate(self, prompts: Mapping[int, Prompt], weights_step: int) -> dict[int, Episode]:
        """To the end. Every rank calls it, and the first gets the episodes."""
        episodes: dict[int, Episode] = {}
        if self.conversations is None:
            self.follow()
            return episodes
        self.conversations.add(prompts, weights_step)
        while self.conversations:
            episodes |= self.advance()
        self.dismiss()
        return episodes

    def advance(self) -> dict[int, Episode]:
        """A moment's work on the conversations. Returns the episodes that it has completed."""
        assert self.conversations is not None
        requests = self.conversations.take_requests()
        self._decoding += len(requests)
        if self._decoding:
            # vLLM drives its own workers.
            is_vllm = isinstance(self.engine, VllmRollout)
            turns = self.engine.advance(requests) if is_vllm else self.everyone("advance", requests)
            self._decoding -= len(turns)
            self.conversations.hear(turns)
            self._world.progress.tick()
        if episodes := self.conversations.take_episodes(0 if self._decoding else _IDLE_SECONDS):
            self._world.progress.tick()
        return episodes

    def everyone(self, action: str, *arguments: object) -> Any:
        """Have every rank take one of `actions`."""
        self._broadcast([action, *arguments])
        return self.actions[action](*arguments)

    def follow(self) -> None:
        while order := self._broadcast([]):
            self.actions[order[0]](*order[1:])

    def dismiss(self) -> None:
        self._broadcast([])

    def _broadcast(self, order: list[Any]) -> list[Any]:
        """As JSON and no pickle, since gloo's sockets take no token."""
        if len(self._ranks) == 1:
            return order
        group, data = self._world.engine_cpu_groups[self._ranks], bytearray(json.dumps(order).encode())
        dist.broadcast(size := torch.tensor([len(data)]), self._ranks[0], group)
        data = data if self.leads else bytearray(int(size))
        dist.broadcast(torch.frombuffer(data, dtype=torch.uint8), self._ranks[0], group)
        return list(json.loads(data))
