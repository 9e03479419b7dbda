"""The order in which runs get their GPUs. Two that started at once would each take some, and fail."""

from collections.abc import Iterable
from itertools import takewhile

from hetrl.spec.wording import counted

_SHOWN_NODES = 4


class GpuQueue:
    """A run may start once no earlier unfinished one has any of its GPUs, so none waits for ever."""

    def __init__(self) -> None:
        self._claims: dict[str, tuple[str, frozenset[str]]] = {}

    def join(self, run_id: str, ray_cluster: str, gpus: Iterable[str]) -> None:
        self._claims[run_id] = ray_cluster, frozenset(gpus)

    def leave(self, run_id: str) -> None:
        self._claims.pop(run_id, None)

    def waits_for(self, run_id: str) -> str | None:
        return self.would_wait_for(*self._claims[run_id], run_id) if run_id in self._claims else None

    def would_wait_for(self, ray_cluster: str, gpus: Iterable[str], before: str | None = None) -> str | None:
        """What a run at the back, or in the place of `before`, would wait for."""
        wanted, earlier = frozenset(gpus), takewhile(lambda own: own[0] != before, self._claims.items())
        ahead = [
            own for own, (there, held) in earlier if there == ray_cluster and not wanted.isdisjoint(held)
        ]
        if not ahead:
            return None
        taken = wanted & self._claims[ahead[0]][1]
        nodes = sorted({gpu.partition(":")[0] for gpu in taken})
        where = ", ".join(nodes[:_SHOWN_NODES]) + " and more" * (len(nodes) > _SHOWN_NODES)
        more = f", and then for {counted(len(ahead) - 1, 'more run')}" if ahead[1:] else ""
        return (
            f"it waits for {counted(len(taken), 'GPU')} on {where} until the run {ahead[0]} has ended{more}"
        )
