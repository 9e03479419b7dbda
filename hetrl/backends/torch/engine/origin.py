"""A model's architecture, and where its first weights come from."""

import copy
import re
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property

from transformers import PreTrainedConfig

from hetrl.backends.torch.engine.experts import backbone
from hetrl.backends.torch.engine.slices import Split, Weight

TABLE = "model.embed_tokens.weight"
SCORE, SCORE_BIAS = "score.weight", "score.bias"


@dataclass(frozen=True)
class Origin:
    config: PreTrainedConfig
    location: str | None  # a folder or a hub id; None for random weights
    scores: bool  # its head gives one number a token, as a critic's or a reward model's does

    @property
    def head_dim(self) -> int:
        config = self.config
        return int(getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads)

    @property
    def tied(self) -> bool:
        return bool(self.config.tie_word_embeddings) and not self.scores

    @cached_property
    def weights(self) -> list[Weight]:
        return list(self._weights())

    def _weights(self) -> Iterator[Weight]:
        config = self.config
        layers, hidden = config.num_hidden_layers, config.hidden_size
        yield Weight(TABLE, (config.vocab_size, hidden), -1, Split.ROWS, tied=self.tied)
        for layer, module in enumerate(backbone(copy.deepcopy(config)).layers):
            for name, parameter in module.named_parameters():
                grain = self.head_dim if name.startswith(("self_attn.k_proj", "self_attn.v_proj")) else 1
                yield Weight(
                    f"model.layers.{layer}.{name}", tuple(parameter.shape), layer, self._split(name), grain
                )
        yield Weight("model.norm.weight", (hidden,), layers, Split.COPIES)
        if self.scores:
            yield Weight(SCORE, (1, hidden), layers, Split.COPIES)
            yield Weight(SCORE_BIAS, (1,), layers, Split.COPIES)
        elif not self.tied:
            yield Weight("lm_head.weight", (config.vocab_size, hidden), layers, Split.ROWS)

    def _split(self, name: str) -> Split:
        """As the model's own tensor parallel plan has it. An expert is cut like a dense block."""
        module, _, kind = re.sub(r"experts\.\d+\.", "", name).rpartition(".")
        match (self.config.base_model_tp_plan or {}).get(f"layers.*.{module}"):
            case "colwise":
                return Split.ROWS
            case "rowwise":
                return Split.COLUMNS if kind == "weight" else Split.FIRST
        return Split.PARTIAL if module.startswith(("self_attn", "mlp")) else Split.COPIES
