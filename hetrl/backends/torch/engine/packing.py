"""Sequence packing: a micro-batch as one unpadded row, with attention confined to each sequence."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.functional import scaled_dot_product_attention
from transformers import AttentionInterface

from hetrl.backends.torch.engine.batch import Mask, Tokens
from hetrl.backends.torch.engine.collectives import all_to_all

ATTENTION = "hetrl_packed"
_ALIGNMENT = 16  # of a mask's rows, or CUDA's attention would copy it


class Packing:
    """A packed micro-batch. With sequence parallelism, each rank of `group` has an equal slice of it."""

    def __init__(
        self,
        sequences: Sequence[Tokens],
        scored: Sequence[Mask],
        group: dist.ProcessGroup | None,
        device: torch.device,
    ) -> None:
        """`scored` says which of the last tokens of each are predicted."""
        sp_size, sp_rank = (group.size(), group.rank()) if group else (1, 0)
        lengths = [len(tokens) - 1 for tokens in sequences]
        if filler := -sum(lengths) % sp_size if lengths else sp_size:
            sequences, lengths = [*sequences, np.zeros(filler + 1, np.int32)], [*lengths, filler]
            scored = [*scored, np.zeros(0, bool)]
        positions = np.concatenate([np.arange(length) for length in lengths])
        chosen = np.concatenate(
            [np.pad(own, (n - len(own), 0)) for own, n in zip(scored, lengths, strict=True)]
        )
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
        self.lengths, self._masks = lengths, dict[int, Tensor]()

    def window_mask(self, window: int, like: Tensor) -> Tensor:
        """Attention keeps its mask, so all layers and sequences share a corner of this one."""
        if window not in self._masks:
            size = _ALIGNMENT * math.ceil(max(self.lengths) / _ALIGNMENT)
            hidden = like.new_full((size, size), -math.inf)
            self._masks[window] = hidden.triu(1) + hidden.tril(-window)
        return self._masks[window]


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
    """Each sequence by itself, on views, so that the backward pass keeps no copy of a query, key or value."""
    inputs = [each[0].transpose(0, 1) for each in (query, key, value)]  # tokens, heads, values
    if packing.group:
        inputs = [_all_tokens(each, packing.group) for each in inputs]
    # KV heads take the batch's place, and each is shared by a stride of 0. Only some kernels have GQA.
    grouped = [each.unflatten(1, (inputs[1].shape[1], -1)).permute(1, 2, 0, 3) for each in inputs]
    sequences, outputs = (each.expand_as(grouped[0]).split(packing.lengths, 2) for each in grouped), []
    for length, q, k, v in zip(packing.lengths, *sequences, strict=True):
        mask = None
        if sliding_window and sliding_window < length:
            mask = packing.window_mask(sliding_window, q)[:length, :length]
            if not q.requires_grad:  # CUDA's kernel may then read the mask's wrong row (PyTorch's #191937)
                k, v = k.contiguous(), v.contiguous()
        outputs.append(scaled_dot_product_attention(q, k, v, mask, is_causal=mask is None, scale=scaling))
    output = torch.cat(outputs, 2).permute(2, 0, 1, 3).flatten(1, 2)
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
