"""Stands in for verl's `nccl` checkpoint engine, which sends weights to a rollout pool of its own."""

import io
import secrets

import torch
from torch.distributed import ProcessGroupGloo
from verl.checkpoint_engine.base import CheckpointEngine

from verl_on_cpu.rendezvous import file_store


class GlooCheckpointEngine(CheckpointEngine):
    """The trainer's first rank broadcasts the whole model in one message, which suits a small one."""

    def __init__(self, **_):
        self._group = None

    def prepare(self):
        return secrets.token_hex(8)

    @classmethod
    def build_topology(cls, actor_wg_world_size, rollout_world_size, metadata):
        def arguments(ranks):
            size = 1 + rollout_world_size
            return {"rank": ranks, "size": [size] * len(ranks), "name": [metadata[0]] * len(ranks)}

        trainers = [0] + [None] * (actor_wg_world_size - 1)
        return arguments(trainers), arguments([1 + index for index in range(rollout_world_size)])

    def init_process_group(self, rank, size, name):
        if rank is not None and self._group is None:
            self._group = ProcessGroupGloo(file_store(name), rank, size)

    def finalize(self):
        pass

    async def send_weights(self, weights, global_steps=None):
        tensors = dict(weights)  # on every rank, since they gather each tensor together
        if self._group is not None:
            torch.save(tensors, file := io.BytesIO())
            message = torch.frombuffer(file.getbuffer(), dtype=torch.uint8)
            self._broadcast(torch.tensor(len(message)))
            self._broadcast(message)

    async def receive_weights(self, global_steps=None):
        size = self._broadcast(torch.tensor(0))
        message = self._broadcast(torch.empty(int(size), dtype=torch.uint8))
        for name, tensor in torch.load(io.BytesIO(message.numpy())).items():
            yield name, tensor

    def _broadcast(self, tensor):
        self._group.broadcast(tensor, 0).wait()
        return tensor
