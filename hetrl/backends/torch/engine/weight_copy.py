"""A copy of the actor's weights in host memory, which follows the trainer's by deltas. It needs only NumPy.

It is made of flat pieces, each with its own version, and every update is checked against the trainer's hash.
"""

import hashlib
import os
import weakref
import zlib
from collections import deque
from collections.abc import Callable, Iterable, Mapping
from itertools import accumulate
from threading import Condition, Lock
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from hetrl.cost.constants import MOST_CHANGED_SHARE
from hetrl.errors import RunError

Bits = NDArray[np.unsignedinteger[Any]]
"""Weights, as whole numbers of their own width."""

MISSING, FROZEN = -1, 2**62  # versions: of a piece that has not arrived, and of one that never changes

_MESSAGE_BYTES = 2**24
_PATIENCE_SECONDS = 1
# A piece keeps its last deltas up to this share of its size. A new node needs them, since its first pieces
# grow old while its last are on their way.
_KEPT_SHARE, _MOST_KEPT = 0.25, 64


class Update(NamedTuple):
    """Brings one piece to a version, with its whole values or with each delta since the receiver's."""

    version: int
    digest: bytes
    whole: bytes = b""
    deltas: tuple[bytes, ...] = ()

    @property
    def size(self) -> int:
        return len(self.digest) + len(self.whole) + sum(map(len, self.deltas))


class SharedCopy(NamedTuple):
    """How another process of the same node reads a copy."""

    path: str
    places: Mapping[int, slice]
    dtype: str

    def open(self) -> dict[int, Bits]:
        memory = np.memmap(self.path, self.dtype, "r+")
        return {piece: np.asarray(memory[place]) for piece, place in self.places.items()}


def encode_delta(old: Bits, new: Bits) -> bytes | None:
    """The gaps between the values that differ, and the bits that do. None if too many differ."""
    differs = old != new
    if np.count_nonzero(differs) > MOST_CHANGED_SHARE * len(new):
        return None
    changed = np.flatnonzero(differs)
    table = np.stack([np.diff(changed, prepend=0), old[changed] ^ new[changed]], 1).astype("<u4")
    return zlib.compress(table.view(np.uint8).T.tobytes(), 1)  # byte by byte, since the high ones are zero


def apply_delta(values: Bits, delta: bytes) -> None:
    gaps, bits = np.frombuffer(zlib.decompress(delta), np.uint8).reshape(8, -1).T.copy().view("<u4").T
    values[gaps.cumsum()] ^= bits.astype(values.dtype)


def digest_of(values: Bits) -> bytes:
    return hashlib.sha256(values.data).digest()


class _Piece:
    def __init__(self, values: Bits) -> None:
        self.values, self.version, self.digest, self.lock = values, MISSING, b"", Lock()
        self.deltas = deque[bytes](maxlen=_MOST_KEPT)  # the last leads to `version`


class WeightCopy:
    """The trainer's is written with `put`, and any other with `apply`. Any thread may call either."""

    def __init__(self, sizes: Mapping[int, int], value_bytes: int) -> None:
        # A file with no name: it goes with its process, and no limit on /dev/shm applies.
        weakref.finalize(self, os.close, file := os.memfd_create("hetrl-weights"))
        os.truncate(file, value_bytes * max(1, sum(sizes.values())))
        ends = dict(zip(sizes, accumulate(sizes.values()), strict=True))
        places = {piece: slice(end - sizes[piece], end) for piece, end in ends.items()}
        self.shared = SharedCopy(f"/proc/{os.getpid()}/fd/{file}", places, f"u{value_bytes}")
        self._pieces = {piece: _Piece(values) for piece, values in self.shared.open().items()}
        self._changed = Condition()

    def version_of(self, piece: int) -> int:
        return self._pieces[piece].version

    def put(self, piece: int, values: Bits, version: int, as_delta: bool) -> int:
        """Returns the bytes that bring a copy of the last version to this one."""
        own = self._pieces[piece]
        delta = (
            encode_delta(own.values, values) if as_delta and MISSING < own.version == version - 1 else None
        )
        with own.lock:
            own.values[:] = values
            self._advance(own, update := Update(version, digest_of(values), deltas=(delta,) if delta else ()))
        return update.size + (0 if delta else values.nbytes)

    def apply(self, piece: int, update: Update) -> None:
        """A piece that a delta leaves wrong counts as missing, and so is fetched whole."""
        with (own := self._pieces[piece]).lock:
            if update.whole:
                own.values[:] = np.frombuffer(update.whole, own.values.dtype)
            for delta in update.deltas:
                apply_delta(own.values, delta)
            is_right = digest_of(own.values) == update.digest
            self._advance(own, update if is_right else Update(MISSING, b""))
        if update.whole and not is_right:
            raise RunError(
                "weights differ from the trainer's as soon as they arrive; check the hosts' memory"
            )

    def update(self, piece: int, held: int, version: int) -> Update | None:
        """For a copy that holds one version and wants another, or any later one."""
        with (own := self._pieces[piece]).lock:
            if own.version < max(version, held + 1):
                return None
            if held > MISSING and (behind := own.version - held) <= len(own.deltas):
                return Update(own.version, own.digest, deltas=tuple(own.deltas)[-behind:])
            return Update(own.version, own.digest, own.values.tobytes())

    def updates(self, held: Mapping[int, int], version: int) -> dict[int, Update]:
        """Some of them. It waits a moment for the first, which may still be on its way here."""
        with self._changed:
            self._changed.wait_for(
                lambda: any(self.version_of(piece) >= max(version, own + 1) for piece, own in held.items()),
                _PATIENCE_SECONDS,
            )
        return one_message(held, lambda piece: self.update(piece, held[piece], version))

    def wanted(self, pieces: Iterable[int], version: int) -> dict[int, int]:
        """What to ask `updates` for, until all of these pieces have that version or a later one.

        Those that have arrived come first. Over a slow link they would else outlive the deltas that are kept.
        """
        held = {piece: own for piece in pieces if (own := self.version_of(piece)) != FROZEN}
        is_behind = min(held.values(), default=version) < version
        return dict(sorted(held.items(), key=lambda entry: entry[1] == MISSING)) if is_behind else {}

    def _advance(self, own: _Piece, update: Update) -> None:
        own.version, own.digest = update.version, update.digest
        own.deltas.extend(update.deltas) if update.deltas else own.deltas.clear()
        while len(own.deltas) > 1 and sum(map(len, own.deltas)) > _KEPT_SHARE * own.values.nbytes:
            own.deltas.popleft()
        with self._changed:
            self._changed.notify_all()


def one_message(pieces: Mapping[int, int], update: Callable[[int], Update | None]) -> dict[int, Update]:
    found, size = {}, 0
    for piece in pieces:
        if size < _MESSAGE_BYTES and (own := update(piece)):
            found[piece], size = own, size + own.size
    return found
