"""Point-to-point transfers between pipeline stages. Only the TP leader sends, so one copy crosses a link."""

from collections import deque
from collections.abc import Iterable, Iterator, Sequence

import torch
import torch.distributed as dist
from torch import Tensor

from hetrl.backends.torch.engine.parallel_state import ParallelState
from hetrl.backends.torch.engine.world import World

FORWARDS, BACKWARDS = 1, -1
_IN_FLIGHT = 2


class PipelineP2P:
    def __init__(self, world: World, parallel: ParallelState, hidden: int, dtype: torch.dtype) -> None:
        self._world, self._parallel, self._hidden, self._dtype = world, parallel, hidden, dtype
        self._groups = {FORWARDS: world.forward_group, BACKWARDS: world.backward_group}
        self._sending: dict[int, deque[dist.Work | None]] = {FORWARDS: deque(), BACKWARDS: deque()}

    def send(self, tensor: Tensor, direction: int) -> None:
        if self._parallel.is_tp_leader:
            target = self._parallel.pp_ranks[self._parallel.stage + direction]
            self._sending[direction].append(
                dist.isend(tensor.detach().contiguous(), target, self._groups[direction])
            )
            self._drain(direction, _IN_FLIGHT)

    def incoming(self, shapes: Iterable[Sequence[int]], direction: int) -> Iterator[Tensor]:
        """Receive hidden states for tokens of these shapes. On CPU, the next receive is posted early.

        NCCL's receive is a spinning kernel, so two stages that posted early could block each other.
        """
        ahead = int(self._world.device.type == "cpu")
        source = self._parallel.pp_ranks[self._parallel.stage - direction]
        pending = deque[tuple[Tensor, dist.Work | None]]()
        for shape in shapes:
            tensor = torch.empty(*shape, self._hidden, dtype=self._dtype, device=self._world.device)
            pending.append(
                (
                    tensor,
                    dist.irecv(tensor, source, self._groups[direction])
                    if self._parallel.is_tp_leader
                    else None,
                )
            )
            if len(pending) > ahead:
                yield self._arrived(*pending.popleft())
        while pending:
            yield self._arrived(*pending.popleft())

    def send_tokens(self, tensor: Tensor) -> None:
        """Send sampled tokens from the last stage to all others. One message per stage may be in flight."""
        *others, last = self._parallel.pp_ranks
        if self._parallel.rank == last:
            for other in others:
                self._sending[BACKWARDS].append(dist.isend(tensor, other, self._groups[BACKWARDS]))
            self._drain(BACKWARDS, len(others) * len(self._parallel.pp_ranks))

    def receive_tokens(self, tensor: Tensor) -> Tensor:
        """Return the tokens that the last stage sampled, on every rank of the replica."""
        if self._parallel.is_tp_leader and not self._parallel.is_last_stage:
            dist.recv(tensor, self._parallel.pp_ranks[-1], self._groups[BACKWARDS])
        return self._arrived(tensor, None)

    def flush(self) -> None:
        for direction in self._sending:
            self._drain(direction, 0)

    def _drain(self, direction: int, left: int) -> None:
        while len(self._sending[direction]) > left:
            if work := self._sending[direction].popleft():
                work.wait()

    def _arrived(self, tensor: Tensor, work: dist.Work | None) -> Tensor:
        if work:
            work.wait()
        if group := self._world.group(self._parallel.tp_ranks):
            dist.broadcast(tensor, self._parallel.tp_ranks[0], group)
        return tensor
