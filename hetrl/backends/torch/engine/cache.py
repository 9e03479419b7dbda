"""A KV cache that is written in place. That of transformers copies all of itself for every new token."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor
from transformers import DynamicCache, DynamicLayer, PreTrainedConfig

_SPARE_TOKENS = 64  # so that it is copied once in this many tokens, and holds little more than it needs


def new_cache(config: PreTrainedConfig) -> DynamicCache:
    """Layers with a sliding window are left as they are."""
    cache = DynamicCache(config=config)
    cache.layers = [_Layer() if type(layer) is DynamicLayer else layer for layer in cache.layers]
    return cache


class _Layer(DynamicLayer):
    """Its `keys` and `values` are views of the part of `_rooms` that is filled."""

    _rooms: Sequence[Tensor] = ()

    def update(self, key_states: Tensor, value_states: Tensor, *_: Any, **__: Any) -> tuple[Tensor, Tensor]:
        start, states = self.get_seq_length(), (key_states, value_states)
        end = start + key_states.shape[2]
        if not self._rooms or end > self._rooms[0].shape[2]:
            larger = [new.new_empty(*new.shape[:2], end + _SPARE_TOKENS, new.shape[3]) for new in states]
            for room, old in zip(larger, self._rooms, strict=False):
                room[:, :, :start] = old[:, :, :start]
            self._rooms, self.device, self.is_initialized = larger, key_states.device, True
        for room, new in zip(self._rooms, states, strict=True):
            room[:, :, start:end] = new
        return self._filled(end)

    def batch_select_indices(self, indices: Tensor) -> None:
        self._rooms = [room[indices] for room in self._rooms]
        self._filled(self.get_seq_length())

    def _filled(self, length: int) -> tuple[Tensor, Tensor]:
        self.keys, self.values = keys, values = [room[:, :, :length] for room in self._rooms]
        return keys, values
