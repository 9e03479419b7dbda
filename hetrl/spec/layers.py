"""The kinds of layer. A new kind is a class here, and a reader of its config keys."""

from abc import ABC, abstractmethod
from dataclasses import dataclass


@dataclass(frozen=True, kw_only=True)
class Mixer(ABC):
    """The part of a layer in which a token learns of earlier ones. `context` is how many those are."""

    parameters: int
    adapted: int  # the inputs and outputs of all its matrices: an adapter's parameters for each rank
    state_bytes: int = 0  # that a running sequence holds, however long it is

    @property
    @abstractmethod
    def width(self) -> int:
        """The values that it makes for one token."""

    @abstractmethod
    def flops(self, context: float) -> float:
        """For one token, apart from its matrices."""

    @abstractmethod
    def splits_over(self, gpus: int) -> bool:
        """Whether tensor parallelism can divide it so."""

    def cached_values(self, tp_size: int = 1) -> float:
        """For one token, on one GPU."""
        return 0.0

    def kept_tokens(self, context: float) -> float:
        """That stay in its cache."""
        return context

    def read_values(self, context: float, tp_size: int) -> float:
        """Of its cache on one GPU, to generate one token."""
        return self.kept_tokens(context) * self.cached_values(tp_size)


@dataclass(frozen=True, kw_only=True)
class Attention(Mixer):
    heads: int
    kv_heads: int
    head_dim: int  # of a query or a key
    value_dim: int
    latent: int = 0  # the width of the one compressed vector that is cached in place of keys and values
    window: int | None = None
    qk_norm: bool = False
    output_gate: bool = False

    @property
    def width(self) -> int:
        gate = self.output_gate * self.heads * self.value_dim
        return (self.heads + self.kv_heads) * (self.head_dim + self.value_dim) + gate

    def flops(self, context: float) -> float:
        return 2 * self.heads * (self.head_dim + self.value_dim) * self.kept_tokens(context)

    def splits_over(self, gpus: int) -> bool:
        """Key and value heads may be copied, to as many GPUs each."""
        return self.heads % gpus == 0 and (self.kv_heads % gpus == 0 or gpus % self.kv_heads == 0)

    def cached_values(self, tp_size: int = 1) -> float:
        """The cache splits by head, and a latent one not at all."""
        return self.latent or max(1.0, self.kv_heads / tp_size) * (self.head_dim + self.value_dim)

    def kept_tokens(self, context: float) -> float:
        return min(context, self.window or context)


@dataclass(frozen=True, kw_only=True)
class SharedCacheAttention(Attention):
    """Reads the keys and values of an earlier layer, and makes none."""

    @property
    def width(self) -> int:
        return self.heads * (self.head_dim + self.value_dim)

    def cached_values(self, tp_size: int = 1) -> float:
        return 0.0

    def read_values(self, context: float, tp_size: int) -> float:
        return self.kept_tokens(context) * super().cached_values(tp_size)


@dataclass(frozen=True, kw_only=True)
class SparseAttention(Attention):
    """Attends to the `top_k` entries of a latent cache that an indexer scores highest."""

    top_k: int | None  # None attends to them all
    index_heads: int = 0  # 0 in a layer that has no indexer of its own
    index_dim: int = 0

    @property
    def width(self) -> int:
        return super().width + (self.index_heads + 1) * self.index_dim

    def flops(self, context: float) -> float:
        scoring = self.index_heads * self.index_dim * self._entries(context)
        return 2 * (self.heads * (self.head_dim + self.value_dim) * self._attended(context) + scoring)

    def cached_values(self, tp_size: int = 1) -> float:
        return self.latent + self.index_dim

    def read_values(self, context: float, tp_size: int) -> float:
        return self.latent * self._attended(context) + self.index_dim * self._entries(context)

    def _entries(self, context: float) -> float:
        return context

    def _attended(self, context: float) -> float:
        return min(self._entries(context), self.top_k or context)


@dataclass(frozen=True, kw_only=True)
class CompressedAttention(SparseAttention):
    """Attends to a window of tokens, and to entries that each pool `ratio` tokens."""

    ratio: int

    def cached_values(self, tp_size: int = 1) -> float:
        return self.latent + (self.latent + self.index_dim) / self.ratio

    def kept_tokens(self, context: float) -> float:
        """As many whole tokens as would fill the same memory: past the window, only entries stay."""
        dropped = context - super().kept_tokens(context)
        return context - dropped * self.latent / self.cached_values()

    def _entries(self, context: float) -> float:
        return context / self.ratio

    def _attended(self, context: float) -> float:
        return super().kept_tokens(context) + super()._attended(context)


@dataclass(frozen=True, kw_only=True)
class Recurrence(Mixer):
    """Gated DeltaNet or Mamba-2: each head keeps a `key_dim` by `value_dim` state in place of a cache."""

    heads: int
    key_heads: int  # Mamba's groups
    key_dim: int
    value_dim: int
    delta_rule: bool  # it reads the state before it writes

    @property
    def width(self) -> int:
        """Queries, keys and values before and after the convolution, a gate and the output."""
        return 4 * (self.key_heads * self.key_dim + self.heads * self.value_dim)

    def flops(self, context: float) -> float:
        return 2 * (2 + self.delta_rule) * self.heads * self.key_dim * self.value_dim

    def splits_over(self, gpus: int) -> bool:
        """vLLM copies a lone group, but not several."""
        return self.heads % gpus == 0 and (self.key_heads % gpus == 0 or self.key_heads == 1)

    def kept_tokens(self, context: float) -> float:
        return 0.0


@dataclass(frozen=True, kw_only=True)
class FeedForward:
    parameters: int
    adapted: int  # as a mixer's
    width: int  # that one token passes through, with its routed and shared experts summed
    gated: bool  # it has three matrices, not two
    experts: int = 0  # routed ones
    experts_per_token: int = 0
    expert_parameters: int = 0  # of one routed expert
    expert_adapted: int = 0
    expert_input: int = 0  # the values that a token sends to each of its experts


@dataclass(frozen=True)
class Layer:
    """Some models have layers with only one of the two parts."""

    mixer: Mixer | None
    feed_forward: FeedForward | None
    other_parameters: int = 0  # such as norms

    @property
    def parameters(self) -> int:
        return self.other_parameters + sum(
            part.parameters for part in (self.mixer, self.feed_forward) if part
        )


@dataclass(frozen=True)
class Encoder:
    """Vision and audio towers, with what joins them to the language model."""

    parameters: int
    flops: float  # for each token of an image that it gives the language model
