"""A KV cache that is updated in place. transformers' DynamicCache copies itself for every token."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor
from transformers import DynamicCache, DynamicLayer, PreTrainedConfig

_SPARE_TOKENS = 64  # so that it is copied once in this many tokens, and holds little more than it needs


def new_cache(config: PreTrainedConfig) -> DynamicCache:
    """Create an empty cache. Sliding-window layers keep transformers' implementation."""
    cache = DynamicCache(config=config)
    cache.layers = [_Layer() if type(layer) is DynamicLayer else layer for layer in cache.layers]
    return cache


class _Layer(DynamicLayer):
    """Its `keys` and `values` are views of the part of `_buffers` that is filled."""

    _buffers: Sequence[Tensor] = ()

    def update(self, key_states: Tensor, value_states: Tensor, *_: Any, **__: Any) -> tuple[Tensor, Tensor]:
        start, states = self.get_seq_length(), (key_states, value_states)
        end = start + key_states.shape[2]
        if not self._buffers or end > self._buffers[0].shape[2]:
            larger = [new.new_empty(*new.shape[:2], end + _SPARE_TOKENS, new.shape[3]) for new in states]
            for buffer, old in zip(larger, self._buffers, strict=False):
                buffer[:, :, :start] = old[:, :, :start]
            self._buffers, self.device, self.is_initialized = larger, key_states.device, True
        for buffer, new in zip(self._buffers, states, strict=True):
            buffer[:, :, start:end] = new
        return self._filled(end)

    def batch_select_indices(self, indices: Tensor) -> None:
        self._buffers = [buffer[indices] for buffer in self._buffers]
        self._filled(self.get_seq_length())

    def _filled(self, length: int) -> tuple[Tensor, Tensor]:
        self.keys, self.values = keys, values = [buffer[:, :, :length] for buffer in self._buffers]
        return keys, values
