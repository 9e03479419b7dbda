"""The shape of a language model: all that its time and memory depend on."""

from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property

from hetrl.spec.layers import Attention, Encoder, FeedForward, Layer, Mixer, Recurrence

BF16_BYTES = 2
UNNAMED = "inline model"


@dataclass(frozen=True)
class Model:
    """A decoder, as the list of its layers. A figure of one layer is the mean over all of them."""

    name: str
    hidden: int
    vocab: int
    tied: bool  # the vocabulary projection is the token table
    stack: tuple[Layer, ...]
    embedding_parameters: int  # token and position tables
    final_parameters: int = 0  # after the last layer, other than the head's matrix: a norm, a bias
    scores: int = 0  # outputs of the head that a reward model has in place of the vocabulary projection
    encoder: Encoder | None = None
    unmodelled: tuple[str, ...] = ()  # its parts that are counted roughly or not at all, as noun phrases
    context: int | None = field(default=None, compare=False)  # max_position_embeddings, if it is known
    model_type: str = field(default="llama", compare=False)  # which code runs it; no part of its shape

    @property
    def title(self) -> str:
        """Its name, or for one that has none, its family and size."""
        if self.name != UNNAMED:
            return self.name
        size, unit = (self.parameters / 1e9, "B") if self.parameters >= 1e9 else (self.parameters / 1e6, "M")
        return f"{self.model_type} {size:,.{0 if size >= 100 else 1}f}{unit}"

    @property
    def layers(self) -> int:
        return len(self.stack)

    @property
    def parameters(self) -> int:
        """Every parameter, with tied ones counted once."""
        return sum(self.layer_parameters) + self._outer_parameters

    @property
    def active_parameters(self) -> int:
        """The parameters, less those of the experts that a token is not routed to."""
        return round(self.active_layer_parameters * self.layers) + self._outer_parameters

    @property
    def encoder_parameters(self) -> int:
        return self.encoder.parameters if self.encoder else 0

    @cached_property
    def layer_parameters(self) -> tuple[int, ...]:
        return tuple(layer.parameters for layer in self.stack)

    @cached_property
    def active_layer_parameters(self) -> float:
        idle = self.feed_forward_mean(
            lambda own: (own.experts - own.experts_per_token) * own.expert_parameters
        )
        return sum(self.layer_parameters) / self.layers - idle

    @cached_property
    def routed_layer_parameters(self) -> float:
        return self.feed_forward_mean(lambda own: own.experts * own.expert_parameters)

    @cached_property
    def experts(self) -> int:
        """Routed ones, in a layer that has them."""
        return max((own.experts for own in self._feed_forwards), default=0)

    @cached_property
    def experts_per_token(self) -> int:
        return max((own.experts_per_token for own in self._feed_forwards), default=0)

    @cached_property
    def ffn_width(self) -> float:
        return self.feed_forward_mean(lambda own: own.width)

    @cached_property
    def attention(self) -> Attention:
        """That of most of its attention layers."""
        return next(mixer for mixer, _ in self.mixers.most_common() if isinstance(mixer, Attention))

    @property
    def heads(self) -> int:
        return self.attention.heads

    @property
    def kv_heads(self) -> int:
        return self.attention.kv_heads

    @property
    def head_dim(self) -> int:
        return self.attention.head_dim

    @property
    def kv_bytes_per_token(self) -> int:
        """The cache of one token in bf16, before a sliding window drops any of it."""
        return round(BF16_BYTES * self.layers * self.mixer_mean(lambda own: own.cached_values()))

    @property
    def state_bytes_per_sequence(self) -> int:
        return round(self.layers * self.mixer_mean(lambda own: own.state_bytes))

    @cached_property
    def mixers(self) -> Counter[Mixer]:
        """Each distinct one, with the number of its layers."""
        return Counter(layer.mixer for layer in self.stack if layer.mixer)

    def splits_over(self, gpus: int) -> bool:
        """Whether that is a legal size for tensor parallelism."""
        return gpus >= 1 and all(mixer.splits_over(gpus) for mixer in self.mixers)

    def unsplit_heads(self, gpus: int) -> str:
        """Those that rule out an illegal size."""
        mixer = next((own for own in self.mixers if gpus and not own.splits_over(gpus)), None)
        if isinstance(mixer, Recurrence):
            return f"{mixer.heads} heads in {mixer.key_heads} groups of the recurrent layers"
        own = mixer if isinstance(mixer, Attention) else self
        return f"{own.heads} heads and {own.kv_heads} KV heads"

    def mixer_mean(self, figure: Callable[[Mixer], float]) -> float:
        return sum([count * figure(mixer) for mixer, count in self.mixers.items()]) / self.layers

    def feed_forward_mean(self, figure: Callable[[FeedForward], float]) -> float:
        return sum([count * figure(own) for own, count in self._feed_forwards.items()]) / self.layers

    @cached_property
    def _feed_forwards(self) -> Counter[FeedForward]:
        return Counter(layer.feed_forward for layer in self.stack if layer.feed_forward)

    @property
    def _outer_parameters(self) -> int:
        head_rows = self.scores or (0 if self.tied else self.vocab)
        outer = self.embedding_parameters + self.final_parameters + self.encoder_parameters
        return outer + head_rows * self.hidden
