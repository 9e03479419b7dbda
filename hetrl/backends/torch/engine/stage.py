"""A rank's slice of a pipeline stage. It is a smaller transformers model, with sums where the slices meet."""

import copy
import re
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import embedding, linear
from transformers import PreTrainedConfig

from hetrl.backends.torch.engine.collectives import Group, shared, summed
from hetrl.backends.torch.engine.experts import backbone
from hetrl.backends.torch.engine.origin import Origin
from hetrl.backends.torch.engine.roles import Role
from hetrl.backends.torch.engine.slices import tensor_slice

_PER_LAYER = ("layer_types", "no_rope_layers")


class Stage(nn.Module):
    """It is built with no memory for its weights."""

    def __init__(self, origin: Origin, role: Role, group: Group, attention: str, dtype: torch.dtype) -> None:
        super().__init__()
        self.role, self.group, self._origin = role, group, origin
        self.vocabulary = tensor_slice(origin.config.vocab_size, role)
        config = _narrowed(origin, role)
        self.model = backbone(config, attn_implementation=attention, dtype=dtype)
        with torch.device("meta"):
            if role.last and origin.scores:
                self.score = nn.Linear(config.hidden_size, 1, dtype=dtype)
            elif role.last and not origin.tied:
                self.lm_head = nn.Linear(config.hidden_size, len(self.vocabulary), bias=False, dtype=dtype)
        if not (role.first or (role.last and origin.tied)):
            self.model.embed_tokens = None
        if not role.last:
            self.model.norm = nn.Identity()
        for layer in self.model.layers if group else ():
            self._join_slices(layer)

    def allocate(self, device: torch.device, weights_device: torch.device) -> None:
        self.to_empty(device=weights_device)
        self.model.rotary_emb = type(self.model.rotary_emb)(self.model.config).to(device)

    def named_weights(self) -> Iterator[tuple[str, nn.Parameter]]:
        """By their names in the whole model."""
        for name, parameter in self.named_parameters():
            yield re.sub(r"(?<=layers\.)\d+", lambda n: str(self.role.layers[int(n[0])]), name), parameter

    def forward(self, inputs: Tensor, rows: Tensor, **arguments: Any) -> Tensor:
        """From tokens or hidden states, to hidden states or the head's output at `rows` of the tokens."""
        embedded = self._embedded(inputs) if self.role.first else inputs
        hidden: Tensor = self.model(inputs_embeds=embedded, **arguments).last_hidden_state
        if not self.role.last:
            return hidden
        hidden = hidden.flatten(0, 1).index_select(0, rows)
        if self._origin.scores:
            return linear(hidden.float(), self.score.weight.float(), self.score.bias.float())
        head = self.model.embed_tokens if self._origin.tied else self.lm_head
        return linear(shared(hidden, self.group), head.weight)

    def _embedded(self, tokens: Tensor) -> Tensor:
        vocabulary, padding = self.vocabulary, self._origin.config.pad_token_id
        padding = padding - vocabulary.start if padding is not None and padding in vocabulary else None
        if not self.group:
            return embedding(tokens, self.model.embed_tokens.weight, padding)
        places = (tokens - vocabulary.start).clamp(0, len(vocabulary) - 1)
        here = places + vocabulary.start == tokens
        return summed(
            embedding(places, self.model.embed_tokens.weight, padding) * here[..., None], self.group
        )

    def _join_slices(self, layer: Any) -> None:
        group = self.group
        for norm in (layer.input_layernorm, layer.post_attention_layernorm):
            norm.register_forward_hook(lambda _, __, output: shared(output, group))
        for block in (layer.self_attn.o_proj, layer.mlp):
            block.register_forward_hook(lambda _, __, output: summed(output, group))
        for name, module in layer.named_modules():
            if name.endswith(("o_proj", "down_proj")) and not self.role.leads:
                module.bias = None


def _narrowed(origin: Origin, role: Role) -> PreTrainedConfig:
    config, layers = copy.deepcopy(origin.config), role.layers
    config.head_dim, config.num_hidden_layers = origin.head_dim, len(layers)
    for key in ("num_attention_heads", "num_key_value_heads", "intermediate_size", "vocab_size"):
        setattr(config, key, len(tensor_slice(getattr(config, key), role)))
    for key in _PER_LAYER:
        if getattr(config, key, None):
            setattr(config, key, getattr(config, key)[layers.start : layers.stop])
    if hasattr(config, "moe_intermediate_size"):
        config.moe_intermediate_size = len(tensor_slice(config.moe_intermediate_size, role))
        dense = (n in config.mlp_only_layers or (n + 1) % config.decoder_sparse_step for n in layers)
        config.mlp_only_layers = [place for place, is_dense in enumerate(dense) if is_dense]
        config.decoder_sparse_step, config.output_router_logits = 1, False
    config.pad_token_id = config.bos_token_id = config.eos_token_id = None
    config.attention_dropout, config.use_cache = 0.0, False
    return config
