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
        self._sending: dict[int, deque[dist.Work | None]] = {FORWARDS: deque(), BACKWARDS: deque()}

    def send(self, tensor: Tensor, direction: int) -> None:
        if self._parallel.is_tp_leader:
            target = self._parallel.pp_ranks[self._parallel.stage + direction]
            group = self._world.hop_groups[self._parallel.rank, target]
            self._sending[direction].append(dist.isend(tensor.detach().contiguous(), target, group))
            self._drain(direction, _IN_FLIGHT)

    def incoming(self, shapes: Iterable[Sequence[int]], direction: int) -> Iterator[Tensor]:
        """Receive hidden states for tokens of these shapes. Forwards, it receives while it computes.

        NCCL's receive spins until its sender sends, and loading a kernel waits for all that run. So two
        stages that each received ahead from the other could deadlock, and gradients are waited for.
        """
        parallel, pending = self._parallel, deque[tuple[Tensor, dist.Work | None]]()
        for shape in shapes:
            tensor = torch.empty(*shape, self._hidden, dtype=self._dtype, device=self._world.device)
            hop = parallel.pp_ranks[parallel.stage - direction], parallel.rank
            work = dist.irecv(tensor, hop[0], self._world.hop_groups[hop]) if parallel.is_tp_leader else None
            pending.append((tensor, work))
            if len(pending) > (direction == FORWARDS):
                yield self._arrived(*pending.popleft())
        while pending:
            yield self._arrived(*pending.popleft())

    def send_tokens(self, tensor: Tensor) -> None:
        """Send sampled tokens from the last stage to all others. One message per stage may be in flight."""
        *others, last = self._parallel.pp_ranks
        if self._parallel.rank == last:
            self._sending[BACKWARDS].extend(dist.isend(tensor, other) for other in others)
            self._drain(BACKWARDS, len(others) * len(self._parallel.pp_ranks))

    def receive_tokens(self, tensor: Tensor) -> Tensor:
        """Return the tokens that the last stage sampled, on every rank of the replica."""
        if self._parallel.is_tp_leader and not self._parallel.is_last_stage:
            dist.recv(tensor, self._parallel.pp_ranks[-1])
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
