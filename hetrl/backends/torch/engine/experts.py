"""Experts as separate blocks, as checkpoints name them. Those of transformers are fused."""

from typing import Any

import torch
from torch import Tensor, nn
from transformers import AutoModel, PreTrainedConfig


def backbone(config: PreTrainedConfig, **options: Any) -> Any:
    """A model without its head, and with no memory for its weights."""
    with torch.device("meta"):
        model = AutoModel.from_config(config, **options)
        for layer in model.layers:
            if hasattr(layer.mlp, "experts"):
                layer.mlp.experts = _experts(config).to(model.dtype)
    return model


def _experts(config: Any) -> nn.Module:
    from transformers.models.qwen3_moe.modeling_qwen3_moe import Qwen3MoeMLP

    return _Experts(Qwen3MoeMLP(config, config.moe_intermediate_size) for _ in range(config.num_experts))


class _Experts(nn.ModuleList):
    def forward(self, tokens: Tensor, chosen: Tensor, shares: Tensor) -> Tensor:
        order = chosen.ravel().argsort(stable=True)
        counts = torch.bincount(chosen.ravel(), minlength=len(self)).tolist()
        inputs = tokens.index_select(0, order // chosen.shape[1]).split(counts)
        # In training even one with no token runs, since FSDP needs the same gradients from every rank.
        outputs = [expert(own) for expert, own in zip(self, inputs, strict=True) if len(own) or self.training]
        by_token: Tensor = torch.cat(outputs).index_select(0, order.argsort()).unflatten(0, chosen.shape)
        return (by_token * shares[..., None]).sum(1)
