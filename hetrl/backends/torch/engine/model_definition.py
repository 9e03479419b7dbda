"""A model's config, its tensors and the location of its weights.

Experts are separate modules, as checkpoints name them, where transformers fuses them.
"""

import copy
import re
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch
from torch import Tensor, nn
from transformers import AutoModel, PreTrainedConfig

from hetrl.backends.torch.engine.adapters import add_adapters, is_adapter
from hetrl.backends.torch.engine.recomputed import gated_mlp
from hetrl.backends.torch.engine.weight_shards import Split, Weight

EMBEDDING = "model.embed_tokens.weight"
SCORE, SCORE_BIAS = "score.weight", "score.bias"


def backbone(config: PreTrainedConfig, lora_rank: int, **options: Any) -> Any:
    """Build a model without its head, on the meta device."""
    with torch.device("meta"):
        model = AutoModel.from_config(config, **options)
        for layer in model.layers:
            if hasattr(layer.mlp, "experts"):
                layer.mlp.experts = _experts(config).to(model.dtype)
    if lora_rank:
        add_adapters(model.layers, lora_rank)
    return model


def _experts(config: Any) -> nn.Module:
    from transformers.models.qwen3_moe.modeling_qwen3_moe import Qwen3MoeMLP

    return _Experts(Qwen3MoeMLP(config, config.moe_intermediate_size) for _ in range(config.num_experts))


class _Experts(nn.ModuleList):
    def forward(self, tokens: Tensor, chosen: Tensor, shares: Tensor) -> Tensor:
        order = chosen.ravel().argsort(stable=True)
        counts = torch.bincount(chosen.ravel(), minlength=len(self)).tolist()
        inputs = tokens.index_select(0, order // chosen.shape[1]).split(counts)
        scales = shares.to(tokens.dtype).reshape(-1, 1).index_select(0, order).split(counts)
        # In training even one with no token runs, since FSDP needs the same gradients from every rank.
        outputs = [
            gated_mlp(expert, own, scale)
            for expert, own, scale in zip(self, inputs, scales, strict=True)
            if len(own) or self.training
        ]
        by_token: Tensor = torch.cat(outputs).index_select(0, order.argsort()).unflatten(0, chosen.shape)
        return by_token.sum(1)


@dataclass(frozen=True)
class ModelDefinition:
    config: PreTrainedConfig
    location: str | None  # a folder or a hub id; None for random weights
    scores: bool  # its head gives one number a token, as a critic's or a reward model's does
    revision: str | None = None  # the commit of a hub model
    lora_rank: int = 0

    @property
    def head_dim(self) -> int:
        config = self.config
        return int(getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads)

    @property
    def tied(self) -> bool:
        return bool(self.config.tie_word_embeddings) and not self.scores

    @cached_property
    def weights(self) -> list[Weight]:
        return [w._replace(frozen=bool(self.lora_rank) and not is_adapter(w.name)) for w in self._weights()]

    @cached_property
    def trained_weights(self) -> list[Weight]:
        return [weight for weight in self.weights if not weight.frozen]

    def _weights(self) -> Iterator[Weight]:
        config = self.config
        layers, hidden = config.num_hidden_layers, config.hidden_size
        yield Weight(EMBEDDING, (config.vocab_size, hidden), -1, Split.ROWS, tied=self.tied)
        for layer, module in enumerate(backbone(copy.deepcopy(config), self.lora_rank).layers):
            for name, parameter in module.named_parameters():
                granularity = (
                    self.head_dim if name.startswith(("self_attn.k_proj", "self_attn.v_proj")) else 1
                )
                yield Weight(
                    f"model.layers.{layer}.{name}",
                    tuple(parameter.shape),
                    layer,
                    self._split(name),
                    granularity,
                )
        yield Weight("model.norm.weight", (hidden,), layers, Split.COPIES)
        if self.scores:
            yield Weight(SCORE, (1, hidden), layers, Split.COPIES)
            yield Weight(SCORE_BIAS, (1,), layers, Split.COPIES)
        elif not self.tied:
            yield Weight("lm_head.weight", (config.vocab_size, hidden), layers, Split.ROWS)

    def _split(self, name: str) -> Split:
        """Follow the model's `base_model_tp_plan`. An expert is split like a dense MLP."""
        module, _, kind = re.sub(r"experts\.\d+\.", "", name).rpartition(".")
        module, _, kind = module.rpartition(".") if is_adapter(name) else (module, "", kind)
        match (self.config.base_model_tp_plan or {}).get(f"layers.*.{module}"), kind:
            case ("colwise", "lora_A") | ("rowwise", "lora_B"):  # on the side that is not split
                return Split.PARTIAL
            case "colwise", _:
                return Split.ROWS
            case "rowwise", _:
                return Split.FIRST if kind == "bias" else Split.COLUMNS
        return Split.PARTIAL if module.startswith(("self_attn", "mlp")) else Split.COPIES
