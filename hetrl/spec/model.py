"""The shape of a language model: all that its time and memory depend on."""

from dataclasses import dataclass, field

BF16_BYTES = 2


@dataclass(frozen=True)
class Model:
    """A decoder-only transformer. A vision or audio tower beside it is not counted."""

    name: str
    layers: int
    hidden: int
    heads: int
    kv_heads: int
    head_dim: int  # of a query or a key
    value_dim: int
    vocab: int
    tied: bool  # the vocabulary projection is the token table
    layer_parameters: tuple[int, ...]  # all the parameters of each layer
    active_layer_parameters: float  # mean per layer that one token uses
    routed_layer_parameters: float  # mean per layer in routed experts; 0 if dense
    experts: int  # routed experts in a layer that has them; 0 if dense
    experts_per_token: int
    ffn_width: float  # mean width that one token passes through, active and shared experts summed
    gated: bool  # the feed-forward block has three matrices, not two
    embedding_parameters: int  # token and position tables
    kv_values_per_layer: int  # cached values per token
    latent: bool  # the cache is one compressed vector, which tensor parallelism cannot split
    window: int | None  # tokens that a sliding-window layer attends to
    windowed_layers: int
    final_parameters: int = 0  # after the last layer, other than the head's matrix: a norm, a bias
    scores: int = 0  # outputs of the head that a reward model has in place of the vocabulary projection
    qk_norm: bool = field(default=False, compare=False)  # queries and keys are normed
    context: int | None = field(default=None, compare=False)  # max_position_embeddings, if it is known
    model_type: str = field(default="llama", compare=False)  # which code runs it; no part of its shape

    @property
    def parameters(self) -> int:
        """Every parameter, with tied ones counted once."""
        return sum(self.layer_parameters) + self._outer_parameters

    @property
    def active_parameters(self) -> int:
        """The parameters, less those of the experts that a token is not routed to."""
        return round(self.active_layer_parameters * self.layers) + self._outer_parameters

    @property
    def kv_bytes_per_token(self) -> int:
        """The cache of one token in bf16, before a sliding window drops any of it."""
        return BF16_BYTES * self.kv_values_per_layer * self.layers

    @property
    def _outer_parameters(self) -> int:
        head_rows = self.scores or (0 if self.tied else self.vocab)
        return self.embedding_parameters + self.final_parameters + head_rows * self.hidden
