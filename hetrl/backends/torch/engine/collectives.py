"""Differentiable collectives for tensor and sequence parallelism. A group of None means one rank."""

import os
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

Group = dist.ProcessGroup | None

_CHUNK_VALUES = 2**24  # logits are widened to fp32 this many at a time


def socket_options() -> Any:
    """For a NCCL group that no one RDMA network joins. NCCL would use each rank's own, and fail or hang."""
    # The variable would override the option. Other groups find the best network themselves.
    os.environ.pop("NCCL_NET", None)
    options: Any = dist.ProcessGroupNCCL.Options()
    options.config.net_name = "Socket"
    return options


def copy_to_tp_region(tensor: Tensor, group: Group) -> Tensor:
    """Identity in the forward pass, and all-reduce in the backward pass."""
    result: Tensor = _Sum.apply(tensor, group, False) if group and tensor.requires_grad else tensor
    return result


def reduce_from_tp_region(tensor: Tensor, group: Group) -> Tensor:
    result: Tensor = _Sum.apply(tensor, group, True) if group else tensor
    return result


def all_to_all(tensor: Tensor, group: dist.ProcessGroup) -> Tensor:
    """Send row j of rank i to row i of rank j."""
    result: Tensor = _AllToAll.apply(tensor, group)
    return result


def all_gather(tensor: Tensor, group: dist.ProcessGroup) -> list[Tensor]:
    parts = [torch.empty_like(tensor) for _ in range(group.size())]
    dist.all_gather(parts, tensor.contiguous(), group)
    return parts


def log_probabilities(logits: Tensor, targets: Tensor, temperature: float, group: Group) -> Tensor:
    """Vocabulary-parallel log-probabilities. `targets` are relative to this rank's vocabulary shard."""
    result: Tensor = _LogProbabilities.apply(logits, targets, temperature, group)
    return result


class _Sum(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tensor: Tensor, group: Group, forwards: bool) -> Tensor:
        ctx.group = None if forwards else group
        return _all_reduced(tensor, group) if forwards else tensor

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        return _all_reduced(gradient, ctx.group) if ctx.group else gradient, None, None


def _all_reduced(tensor: Tensor, group: Group) -> Tensor:
    total = tensor.clone(memory_format=torch.contiguous_format)
    dist.all_reduce(total, group=group)
    return total


class _AllToAll(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tensor: Tensor, group: Group) -> Tensor:
        ctx.group, result = group, tensor.new_empty(tensor.shape)
        dist.all_to_all_single(result, tensor.contiguous(), group=group)
        return result

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return all_to_all(gradient, ctx.group), None


class _LogProbabilities(torch.autograd.Function):
    """It keeps only the logits for the backward pass, where autograd would keep two fp32 copies more."""

    @staticmethod
    def forward(ctx: Any, logits: Tensor, targets: Tensor, temperature: float, group: Group) -> Tensor:
        ctx.rows, ctx.temperature = max(1, _CHUNK_VALUES // logits.shape[1]), temperature
        totals = torch.cat([(chunk.float() / temperature).logsumexp(1) for chunk in logits.split(ctx.rows)])
        indexes = targets.clamp(0, logits.shape[1] - 1)[:, None]
        in_shard = indexes == targets[:, None]
        picked = (logits.gather(1, indexes).float() / temperature * in_shard)[:, 0]
        if group:
            all_ranks = torch.stack(all_gather(torch.stack([totals, picked]), group))
            totals, picked = all_ranks[:, 0].logsumexp(0), all_ranks[:, 1].sum(0)
        ctx.save_for_backward(logits, totals[:, None], indexes, in_shard)
        return picked - totals

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None, None]:
        result = torch.empty_like(ctx.saved_tensors[0])
        columns = (result, gradient[:, None] / ctx.temperature, *ctx.saved_tensors)
        for out, scale, logits, totals, indexes, in_shard in zip(
            *(c.split(ctx.rows) for c in columns), strict=True
        ):
            gradients = (logits.float() / ctx.temperature).sub_(totals).exp_().mul_(-scale)
            out.copy_(gradients.scatter_add_(1, indexes, scale * in_shard))
        return result, None, None, None
