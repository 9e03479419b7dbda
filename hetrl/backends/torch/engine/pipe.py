"""Activations between the stages of a replica. One copy crosses a link."""

from collections import deque
from collections.abc import Iterable, Iterator, Sequence

import torch
import torch.distributed as dist
from torch import Tensor

from hetrl.backends.torch.engine.roles import Role
from hetrl.backends.torch.engine.world import World

FORWARDS, BACKWARDS = 1, -1
_IN_FLIGHT = 2


class Pipe:
    def __init__(self, world: World, role: Role, hidden: int, dtype: torch.dtype) -> None:
        self._world, self._role, self._hidden, self._dtype = world, role, hidden, dtype
        self._groups = {FORWARDS: world.forwards, BACKWARDS: world.backwards}
        self._sending: dict[int, deque[dist.Work | None]] = {FORWARDS: deque(), BACKWARDS: deque()}

    def send(self, tensor: Tensor, way: int) -> None:
        if self._role.leads:
            target = self._role.pipeline[self._role.stage + way]
            self._sending[way].append(dist.isend(tensor.detach().contiguous(), target, self._groups[way]))
            self._drain(way, _IN_FLIGHT)

    def incoming(self, shapes: Iterable[Sequence[int]], way: int) -> Iterator[Tensor]:
        """The hidden states of tokens of these shapes. On CPU, the next is asked for as each is given.

        NCCL's receive is a kernel that spins, so two stages that asked ahead could block each other's work.
        """
        ahead = int(self._world.device.type == "cpu")
        source, asked = self._role.pipeline[self._role.stage - way], deque[tuple[Tensor, dist.Work | None]]()
        for shape in shapes:
            tensor = torch.empty(*shape, self._hidden, dtype=self._dtype, device=self._world.device)
            asked.append(
                (tensor, dist.irecv(tensor, source, self._groups[way]) if self._role.leads else None)
            )
            if len(asked) > ahead:
                yield self._arrived(*asked.popleft())
        while asked:
            yield self._arrived(*asked.popleft())

    def announce(self, tensor: Tensor) -> None:
        """From the last stage to every other. One for each stage may be on its way."""
        *others, last = self._role.pipeline
        if self._role.rank == last:
            for other in others:
                self._sending[BACKWARDS].append(dist.isend(tensor, other, self._groups[BACKWARDS]))
            self._drain(BACKWARDS, len(others) * len(self._role.pipeline))

    def announced(self, tensor: Tensor) -> Tensor:
        """What the last stage's leader has in `tensor`, on every rank of the replica."""
        if self._role.leads and not self._role.last:
            dist.recv(tensor, self._role.pipeline[-1], self._groups[BACKWARDS])
        return self._arrived(tensor, None)

    def flush(self) -> None:
        for way in self._sending:
            self._drain(way, 0)

    def _drain(self, way: int, left: int) -> None:
        while len(self._sending[way]) > left:
            if work := self._sending[way].popleft():
                work.wait()

    def _arrived(self, tensor: Tensor, work: dist.Work | None) -> Tensor:
        if work:
            work.wait()
        if group := self._world.group(self._role.tensor_group):
            dist.broadcast(tensor, self._role.tensor_group[0], group)
        return tensor
