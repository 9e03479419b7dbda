"""Sequence packing: a micro-batch as one unpadded row, with attention confined to each sequence."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.functional import scaled_dot_product_attention
from transformers import AttentionInterface

from hetrl.backends.torch.engine.batch import Tokens
from hetrl.backends.torch.engine.collectives import all_to_all

ATTENTION = "hetrl_packed"
# Attention pads the sequences of a band to its longest. It takes those of this share of that, or near it.
_BAND_SHARE, _BAND_SLACK = 0.75, 32


class Packing:
    """A packed micro-batch. With sequence parallelism, each rank of `group` has an equal slice of it."""

    def __init__(
        self,
        sequences: Sequence[Tokens],
        scored: Sequence[int],
        group: dist.ProcessGroup | None,
        device: torch.device,
    ) -> None:
        """`sequences` come longest first. The last `scored` tokens of each are predicted."""
        sp_size, sp_rank = (group.size(), group.rank()) if group else (1, 0)
        lengths = [len(tokens) - 1 for tokens in sequences]
        if filler := -sum(lengths) % sp_size if lengths else sp_size:
            sequences, lengths = [*sequences, np.zeros(filler + 1, np.int32)], [*lengths, filler]
            scored = [*scored, 0]
        positions = np.concatenate([np.arange(length) for length in lengths])
        chosen = positions >= np.repeat(np.subtract(lengths, scored), lengths)
        own = slice(len(positions) * sp_rank // sp_size, len(positions) * (sp_rank + 1) // sp_size)

        def tensor(values: Any) -> Tensor:
            return torch.as_tensor(values, dtype=torch.long, device=device)

        self.group = group
        self.tokens = tensor(np.concatenate([tokens[:-1] for tokens in sequences])[None, own])
        self.positions = tensor(positions[None, own])
        self.rows = tensor(np.flatnonzero(chosen[own]))
        self.targets = tensor(np.concatenate([tokens[1:] for tokens in sequences])[own][chosen[own]])
        self.outputs = slice(int(chosen[: own.start].sum()), int(chosen[: own.stop].sum()))
        """Which of the micro-batch's predictions this rank makes."""
        self.bands = [(tensor(index), tensor(real)) for index, real in _bands(lengths)]


def _bands(lengths: Sequence[int]) -> Iterator[tuple[Any, Any]]:
    """Group sequences of similar length. Yield each group's gather indexes, and which are not padding."""
    starts, first = np.cumsum([0, *lengths]), 0
    for end in range(1, len(lengths) + 1):
        if end == len(lengths) or lengths[end] < _BAND_SHARE * lengths[first] - _BAND_SLACK:
            own = np.array(lengths[first:end])[:, None]
            columns = np.arange(own.max())
            yield starts[first:end, None] + np.minimum(columns, own - 1), np.flatnonzero(columns < own)
            first = end


def _attend(
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: None,
    *,
    packing: Packing,
    scaling: float,
    sliding_window: int | None = None,
    **unused: object,
) -> tuple[Tensor, None]:
    """Padding follows a sequence's tokens, so causal attention never sees it."""
    inputs = [each[0].transpose(0, 1) for each in (query, key, value)]  # tokens, heads, values
    if packing.group:
        inputs = [_all_tokens(each, packing.group) for each in inputs]
    heads, outputs = inputs[0].shape[1], []
    for index, real in packing.bands:
        tables = [each.index_select(0, index.ravel()).unflatten(0, index.shape) for each in inputs]
        q, k, v = (_with_heads(table, heads).transpose(1, 2) for table in tables)
        mask = None
        if sliding_window and sliding_window < index.shape[1]:
            mask = q.new_ones(index.shape[1:] * 2, dtype=torch.bool).tril().triu(1 - sliding_window)
        output = scaled_dot_product_attention(q, k, v, mask, is_causal=mask is None, scale=scaling)
        outputs.append(output.transpose(1, 2).flatten(0, 1).index_select(0, real))
    output = torch.cat(outputs) if len(outputs) > 1 else outputs[0]
    if packing.group:
        output = all_to_all(output.unflatten(0, (packing.group.size(), -1)), packing.group)
        output = output.transpose(0, 1).flatten(1, 2)
    return output[None], None


def _all_tokens(tensor: Tensor, group: dist.ProcessGroup) -> Tensor:
    """Ulysses all-to-all: from sharding by tokens to sharding by heads."""
    by_rank = _with_heads(tensor, group.size()).unflatten(1, (group.size(), -1)).transpose(0, 1)
    return all_to_all(by_rank, group).flatten(0, 1)


def _with_heads(tensor: Tensor, least: int) -> Tensor:
    return tensor.repeat_interleave(least // tensor.shape[-2], -2) if tensor.shape[-2] < least else tensor


AttentionInterface.register(ATTENTION, _attend)
