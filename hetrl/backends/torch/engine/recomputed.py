"""Norms and gates that keep only their inputs for the backward pass, which works the rest out again.

transformers' own keep each intermediate, some in fp32, which adds half to a layer's activations.
"""

from collections.abc import Callable
from functools import partial
from types import MethodType
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import rms_norm


def make_lean(model: nn.Module) -> None:
    for module in model.modules():
        if type(module).__name__.endswith("RMSNorm"):
            module.forward = MethodType(_norm, module)
        elif hasattr(module, "gate_proj"):
            module.forward = MethodType(gated_mlp, module)


def gated_mlp(mlp: Any, hidden: Tensor, *scales: Tensor) -> Tensor:
    """An expert scales by each token's share before its last matrix, so that its output need not be kept."""
    gated = _recomputed(partial(_gate, mlp.act_fn), mlp.gate_proj(hidden), mlp.up_proj(hidden), *scales)
    output: Tensor = mlp.down_proj(gated)
    return output


def _gate(
    activation: Callable[[Tensor], Tensor], gate: Tensor, up: Tensor, scale: Tensor | None = None
) -> Tensor:
    return activation(gate) * up if scale is None else activation(gate) * up * scale


def _norm(norm: Any, hidden: Tensor) -> Tensor:
    def normed(values: Tensor, weight: Tensor) -> Tensor:
        return rms_norm(values, weight.shape, weight, norm.variance_epsilon)

    return _recomputed(normed, hidden, norm.weight)


def _recomputed(function: Callable[..., Tensor], *inputs: Tensor) -> Tensor:
    output: Tensor = _Recomputed.apply(function, *inputs) if torch.is_grad_enabled() else function(*inputs)
    return output


class _Recomputed(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, function: Callable[..., Tensor], *inputs: Tensor) -> Tensor:
        ctx.function = function
        ctx.save_for_backward(*inputs)
        return function(*inputs)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        inputs = [tensor.detach().requires_grad_() for tensor in ctx.saved_tensors]
        with torch.enable_grad():
            output = ctx.function(*inputs)
        return None, *torch.autograd.grad(output, inputs, gradient)
