"""A rendezvous through Ray's own key-value store, so that a profile needs no shared folder and no DNS."""

import time
from collections.abc import Sequence
from datetime import timedelta

from ray.experimental.internal_kv import _internal_kv_del, _internal_kv_get, _internal_kv_put
from torch._C._distributed_c10d import Store

from hetrl.profiler.live.prober_pool import Rendezvous

_NAMESPACE = "hetrl-profile"
_POLL_SECONDS = 0.02


class RayStore(Store):
    """A torch.distributed store with just the methods that gloo and NCCL use to exchange addresses."""

    def __init__(self, rendezvous: Rendezvous) -> None:
        super().__init__()
        self._rendezvous, self._written = rendezvous, set[str]()

    def __del__(self) -> None:
        for key in self._written:
            _internal_kv_del(key, namespace=_NAMESPACE)

    def set(self, key: str, value: str | bytes) -> None:
        self._written.add(self._full(key))
        _internal_kv_put(self._full(key), value, namespace=_NAMESPACE)

    def get(self, key: str) -> bytes:
        self.wait([key])
        return self._find(key)

    def check(self, keys: Sequence[str]) -> bool:
        return all(self._find(key) is not None for key in keys)

    def wait(self, keys: Sequence[str], timeout: timedelta | None = None) -> None:
        deadline = time.monotonic() + self._rendezvous.seconds
        while not self.check(keys):
            if time.monotonic() > deadline:
                raise TimeoutError(f"the other ranks did not join in {self._rendezvous.seconds:g} s")
            time.sleep(_POLL_SECONDS)

    def _find(self, key: str) -> bytes:
        found: bytes = _internal_kv_get(self._full(key), namespace=_NAMESPACE)
        return found

    def _full(self, key: str) -> str:
        return f"{self._rendezvous.name}/{key}"
