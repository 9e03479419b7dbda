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

    @property
    def width(self) -> int:
        return (self.heads + self.kv_heads) * (self.head_dim + self.value_dim)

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
    """A vision tower, with what joins it to the language model."""

    parameters: int
    flops: float  # for each token that it gives the language model
