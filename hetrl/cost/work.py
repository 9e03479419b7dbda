"""What a task has to compute and hold, wherever it runs."""

import math
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import accumulate
from typing import Any, Self

from hetrl.cost.caching import remembered
from hetrl.cost.correction import Correction
from hetrl.cost.fitted import Constants
from hetrl.cost.software import COMPILED, Software, Trainer
from hetrl.spec.model import Model
from hetrl.spec.workload import KINDS, Kind, Lengths, Task, Workload

_WITHOUT_LOGITS = ("reward", "critic_value", "critic_train")


def variance(lengths: Lengths) -> float:
    """Of lengths that exceed x with probability (1 - x / max)^k, where k gives them their mean."""
    k = lengths.max / lengths.mean - 1
    return lengths.mean**2 * k / (k + 2)


@dataclass(frozen=True, eq=False)
class Work:
    """One task's model and batch. It hashes by identity, which keeps the caches keyed on it quick."""

    kind: Kind
    model: Model
    has_logits: bool
    value_bytes: int
    sequences: int
    updates: int
    prompt: Lengths
    response: Lengths
    tokens: float  # of the mean sequence
    software: Software
    constants: Constants
    correction: Correction
    # The choices of the same names in a plan, which bear on memory alone.
    max_tokens: int | None = None
    fused_logits: bool | None = None
    lora: bool | None = None
    memory_share: float | None = None
    logit_copies: int | None = None
    weight_bits: int | None = None

    @classmethod
    def of(
        cls, workload: Workload, task: Task, software: Software, constants: Constants, correction: Correction
    ) -> Self:
        kind, prompt, response = KINDS[task], workload.prompt, workload.response
        if software.pads and kind != "rollout":
            prompt, response = (Lengths(mean=part.max, max=part.max) for part in (prompt, response))
        return cls(
            kind=kind,
            model=workload.models[task],
            has_logits=task not in _WITHOUT_LOGITS,
            value_bytes=4 if workload.precision == "fp32" else 2,
            sequences=workload.sequences,
            updates=workload.updates_per_step if kind == "train" else 1,
            prompt=prompt,
            response=response,
            tokens=prompt.mean + response.mean,
            software=software,
            constants=constants,
            correction=correction,
        )

    def with_tokens(self, tokens: float) -> Self:
        """The same work on longer or shorter sequences than the batch's mean."""
        return replace(self, tokens=tokens)

    @cached_property
    def trainer(self) -> Trainer:
        """Whose kernels it runs. Engines for generation fuse theirs."""
        return COMPILED._replace(splits_residuals=False) if self.kind == "rollout" else self.software.trainer

    @cached_property
    def gradient_bytes(self) -> int:
        return 4 if self.trainer.fp32_gradients else self.value_bytes

    @cached_property
    def longest(self) -> int:
        return self.prompt.max + self.response.max

    @cached_property
    def layer_parameters(self) -> float:
        return sum(self.model.layer_parameters) / self.model.layers

    @cached_property
    def tied(self) -> bool:
        """Whether its head is its table of embeddings."""
        return self.model.tied and self.has_logits

    @cached_property
    def head_parameters(self) -> int:
        return self.model.hidden * (self.model.vocab if self.has_logits else 1)

    @cached_property
    def _heaviest_runs(self) -> list[int]:
        """The most parameters in any n consecutive layers, since dense and expert layers differ."""
        sums = [0, *accumulate(self.model.layer_parameters)]
        if len(set(self.model.layer_parameters)) == 1:
            return sums
        return [
            max(end - start for start, end in zip(sums, sums[n:], strict=False)) for n in range(len(sums))
        ]

    def stage_parameters(self, layers: int, first: bool, last: bool) -> int:
        head = self.head_parameters if last and not (first and self.tied) else 0
        return self._heaviest_runs[layers] + first * self.model.embedding_parameters + head

    def visible(self, context: float) -> float:
        """How many of `context` earlier tokens the mean layer attends to."""
        windowed = self.model.windowed_layers / self.model.layers
        return context - windowed * max(0.0, context - (self.model.window or context))

    def attention_flops(self, context: float) -> float:
        """For one token in one layer."""
        return 2 * self.model.heads * (self.model.head_dim + self.model.value_dim) * self.visible(context)

    def products(self, tokens: float, expert_parallel: int = 1) -> tuple[float, float]:
        """The operations that one layer's matrices take for `tokens`, and the bytes of them that are read.

        Few tokens leave part of a tile empty, and most experts unread.
        """
        model, tile = self.model, self.constants["matmul_tile_rows"]
        shared = self.layer_parameters - model.routed_layer_parameters
        flops, read = shared * math.hypot(tokens, tile), shared
        if model.experts:
            chance, arriving = model.experts_per_token / model.experts, tokens * expert_parallel
            reached = 1 - (1 - chance) ** arriving
            routed = model.routed_layer_parameters / expert_parallel
            flops += routed * math.hypot(arriving * chance, reached * tile)
            read += routed * reached
        return 2 * flops, self.value_bytes * read

    def routed_bytes(self, expert_parallel: int) -> float:
        """What one token sends to the experts of other replicas in one layer, and gets back."""
        return (
            2
            * self.value_bytes
            * self.model.hidden
            * self.model.experts_per_token
            * (1 - 1 / expert_parallel)
        )

    @cached_property
    def context(self) -> float:
        """Tokens that the mean token attends to in a pass. Long sequences hold more, so spread raises it."""
        if self.kind == "rollout":
            return self.prompt.mean / 2
        mean = self.prompt.mean + self.response.mean
        length = self.tokens * (1 + (variance(self.prompt) + variance(self.response)) / mean**2)
        return length if self.trainer.stores_scores else length / 2

    @cached_property
    def decode_context(self) -> float:
        """Tokens before the mean generated token."""
        return self.prompt.mean + (self.response.mean + variance(self.response) / self.response.mean) / 2

    def activation_bytes(self, tensor_parallel: int) -> float:
        """What one layer makes for one token on one GPU."""
        model = self.model
        attention: float = (model.heads + model.kv_heads) * (model.head_dim + model.value_dim)
        attention += model.heads * self.context if self.trainer.stores_scores else 0
        feed_forward = (4 if model.gated else 2) * model.ffn_width
        return (
            4 * self.residual_bytes(tensor_parallel)
            + self.value_bytes * (attention + feed_forward) / tensor_parallel
        )

    def residual_bytes(self, tensor_parallel: int) -> float:
        """One token's input to a layer on one GPU."""
        return (
            self.value_bytes * self.model.hidden / (tensor_parallel if self.trainer.splits_residuals else 1)
        )

    def kv_bytes(self, tensor_parallel: int) -> float:
        """One layer's cache for one token on one GPU. It splits by head, and a latent cache not at all."""
        ways = 1 if self.model.latent else min(tensor_parallel, self.model.kv_heads)
        return self.value_bytes * self.model.kv_values_per_layer / ways


@remembered(1024)
def with_memory_choices(work: Work, **choices: Any) -> Work:
    given = {name: choice for name, choice in choices.items() if choice}
    return replace(work, **given) if given else work
