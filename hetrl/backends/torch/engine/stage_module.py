"""A rank's TP shard of a pipeline stage: a smaller transformers model, with all-reduces as hooks."""

import copy
import re
from collections.abc import Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import embedding, linear
from torch.utils.checkpoint import checkpoint
from transformers import PreTrainedConfig

from hetrl.backends.torch.engine.collectives import Group, copy_to_tp_region, reduce_from_tp_region
from hetrl.backends.torch.engine.model_definition import ModelDefinition, backbone
from hetrl.backends.torch.engine.parallel_state import ParallelState
from hetrl.backends.torch.engine.recomputed import make_lean
from hetrl.backends.torch.engine.weight_shards import tensor_slice

_PER_LAYER = ("layer_types", "no_rope_layers")


class StageModule(nn.Module):
    """Built on the meta device; `allocate` gives it memory."""

    def __init__(
        self,
        definition: ModelDefinition,
        parallel: ParallelState,
        group: Group,
        attention: str,
        dtype: torch.dtype,
    ) -> None:
        super().__init__()
        self.parallel, self.group, self._definition = parallel, group, definition
        self.vocabulary = tensor_slice(definition.config.vocab_size, parallel)
        config = _stage_config(definition, parallel)
        self.model = backbone(config, definition.lora_rank, attn_implementation=attention, dtype=dtype)
        with torch.device("meta"):
            if parallel.is_last_stage and definition.scores:
                self.score = nn.Linear(config.hidden_size, 1, dtype=dtype)
            elif parallel.is_last_stage and not definition.tied:
                self.lm_head = nn.Linear(config.hidden_size, len(self.vocabulary), bias=False, dtype=dtype)
        if not (parallel.is_first_stage or (parallel.is_last_stage and definition.tied)):
            self.model.embed_tokens = None
        if not parallel.is_last_stage:
            self.model.norm = nn.Identity()
        make_lean(self.model)
        for layer in self.model.layers if group else ():
            self._add_tp_hooks(layer)

    def allocate(self, device: torch.device, weights_device: torch.device) -> None:
        self.to_empty(device=weights_device)
        self.model.rotary_emb = type(self.model.rotary_emb)(self.model.config).to(device)

    def recompute_layers(self) -> None:
        for layer in self.model.layers:
            layer.forward = partial(checkpoint, layer.forward, use_reentrant=False, preserve_rng_state=False)

    def named_weights(self) -> Iterator[tuple[str, nn.Parameter]]:
        """The parameters, under their names in the unsharded model."""
        for name, parameter in self.named_parameters():
            yield re.sub(r"(?<=layers\.)\d+", lambda n: str(self.parallel.layers[int(n[0])]), name), parameter

    def forward(self, inputs: Tensor, rows: Tensor, **arguments: Any) -> Tensor:
        """Return hidden states, or on the last stage the head's output for the tokens at `rows`."""
        embedded = self._embedded(inputs) if self.parallel.is_first_stage else inputs
        hidden: Tensor = self.model(inputs_embeds=embedded, **arguments).last_hidden_state
        if not self.parallel.is_last_stage:
            return hidden
        hidden = hidden.flatten(0, 1).index_select(0, rows)
        if self._definition.scores:
            return linear(hidden.float(), self.score.weight.float(), self.score.bias.float())
        head = self.model.embed_tokens if self._definition.tied else self.lm_head
        return linear(copy_to_tp_region(hidden, self.group), head.weight)

    def _embedded(self, tokens: Tensor) -> Tensor:
        vocabulary, padding = self.vocabulary, self._definition.config.pad_token_id
        padding = padding - vocabulary.start if padding is not None and padding in vocabulary else None
        if not self.group:
            return embedding(tokens, self.model.embed_tokens.weight, padding)
        indexes = (tokens - vocabulary.start).clamp(0, len(vocabulary) - 1)
        in_shard = indexes + vocabulary.start == tokens
        return reduce_from_tp_region(
            embedding(indexes, self.model.embed_tokens.weight, padding) * in_shard[..., None], self.group
        )

    def _add_tp_hooks(self, layer: Any) -> None:
        group = self.group
        for norm in (layer.input_layernorm, layer.post_attention_layernorm):
            norm.register_forward_hook(lambda _, __, output: copy_to_tp_region(output, group))
        for block in (layer.self_attn.o_proj, layer.mlp):
            block.register_forward_hook(lambda _, __, output: reduce_from_tp_region(output, group))
        for name, module in layer.named_modules():
            if name.endswith(("o_proj", "down_proj")) and not self.parallel.is_tp_leader:
                module.bias = None


def _stage_config(definition: ModelDefinition, parallel: ParallelState) -> PreTrainedConfig:
    config, layers = copy.deepcopy(definition.config), parallel.layers
    config.head_dim, config.num_hidden_layers = definition.head_dim, len(layers)
    for key in ("num_attention_heads", "num_key_value_heads", "intermediate_size", "vocab_size"):
        setattr(config, key, len(tensor_slice(getattr(config, key), parallel)))
    for key in _PER_LAYER:
        if getattr(config, key, None):
            setattr(config, key, getattr(config, key)[layers.start : layers.stop])
    if hasattr(config, "moe_intermediate_size"):
        config.moe_intermediate_size = len(tensor_slice(config.moe_intermediate_size, parallel))
        dense = (n in config.mlp_only_layers or (n + 1) % config.decoder_sparse_step for n in layers)
        config.mlp_only_layers = [place for place, is_dense in enumerate(dense) if is_dense]
        config.decoder_sparse_step, config.output_router_logits = 1, False
    config.pad_token_id = config.bos_token_id = config.eos_token_id = None
    config.attention_dropout, config.use_cache = 0.0, False
    return config
