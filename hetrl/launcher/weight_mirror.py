"""The Ray actor that keeps a rollout node's copy of the weights, and passes them on. It needs no PyTorch."""

import math
import time
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import ray
from ray.exceptions import RayError, RayTaskError

from hetrl.backends.torch.engine.weight_copy import FROZEN, SharedCopy, Update, WeightCopy
from hetrl.errors import RunError

LANES = 8
"""Of transfers at once, so that one is hashed while another travels, and one TCP stream limits none."""

_LANE_VALUES = 2**24


class WeightMirror:
    def __init__(self, sizes: Mapping[int, int], value_bytes: int, stall_seconds: float) -> None:
        self._sizes, self._copy = sizes, WeightCopy(sizes, value_bytes)
        self._lanes, self._stall_seconds = ThreadPoolExecutor(LANES), stall_seconds
        self._waiting_since: float | None = None  # with nothing arriving

    def shared(self) -> SharedCopy:
        return self._copy.shared

    def updates(self, held: Mapping[int, int], version: int) -> dict[int, Update]:
        return self._copy.updates(held, version)

    def follow(self, sources: Sequence[tuple[Any, list[int]]], version: int) -> bool:
        """Fetch pieces from each actor. Returns whether it now has exactly that version of all of them.

        A source may be lost, or not have it yet, or have a later one by now. The next call goes on from here.
        """
        fetches, self._waiting_since = [], self._waiting_since or time.monotonic()
        for source, pieces in sources:
            lanes = min(LANES, math.ceil(sum(self._sizes[piece] for piece in pieces) / _LANE_VALUES))
            fetches += [
                self._lanes.submit(self._fetch, source, pieces[n::lanes], version) for n in range(lanes)
            ]
        for fetch in fetches:
            fetch.result()
        if all(self._copy.version_of(piece) in (version, FROZEN) for piece in self._sizes):
            self._waiting_since = None
        elif time.monotonic() - self._waiting_since > self._stall_seconds:
            raise RunError(
                f"no weights have reached it for {self._stall_seconds:g} s; "
                "open all TCP ports between the nodes, or raise training.stall_timeout_seconds"
            )
        return self._waiting_since is None

    def _fetch(self, source: Any, pieces: Sequence[int], version: int) -> None:
        while held := self._copy.wanted(pieces, version):
            try:
                updates = ray.get(source.updates.remote(held, version), timeout=self._stall_seconds)
            except RayError as error:
                if not isinstance(error, RayTaskError):
                    return
                raise
            if not updates:
                return
            for piece, update in updates.items():
                self._copy.apply(piece, update)
            self._waiting_since = time.monotonic()
