"""Rollout: responses in waves of the plan's micro-batch, with a KV cache from which finished ones leave."""

import math
from collections.abc import Iterator, Sequence

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad
from transformers import DynamicCache

from hetrl.engine.batch import Floats, Tokens
from hetrl.engine.collectives import gathered
from hetrl.engine.dealing import deal
from hetrl.engine.part import Part
from hetrl.engine.pipe import FORWARDS
from hetrl.errors import RunError

_PREFILL_TOKENS = 4096


def generate(part: Part, prompts: Sequence[Tokens], step: int) -> Iterator[tuple[int, Tokens, Floats]]:
    """For this replica's share of the sequences: each one's index, response and log-probabilities.

    A sequence has its own random numbers, so its response does not depend on where it is made.
    """
    workload, replica = part.job.plan.workload, part.role.replica
    lengths = list(map(len, prompts))
    own = deal(part.plan.replicas, lengths, range(len(prompts)), workload.prompt.mean)[
        part.role.replica_index
    ]
    for wave in np.array_split(own, math.ceil(len(own) / (replica.micro_batch or 1))):
        seeds = [[part.job.problem.training.seed, step, index] for index in wave]
        draws = np.stack([np.random.default_rng(seed).random(workload.response.max) for seed in seeds])
        responses = _Wave(part, [prompts[index] for index in wave]).responses(torch.from_numpy(draws))
        yield from ((int(index), *response) for index, response in zip(wave, responses, strict=True))


class _Wave:
    def __init__(self, part: Part, prompts: Sequence[Tokens]) -> None:
        self.part, self.device = part, part.world.device
        longest = max(map(len, prompts))
        padded = np.stack(
            [np.pad(prompt, (longest - len(prompt), 0), constant_values=-1) for prompt in prompts]
        )
        self.prompts = torch.from_numpy(padded).to(self.device, torch.long)
        self.mask = self.prompts[:, :0] >= 0
        self.cache = DynamicCache(config=part.stage.model.config)

    def responses(self, draws: Tensor) -> list[tuple[Tokens, Floats]]:
        part, (count, most) = self.part, draws.shape
        draws, live = draws.to(self.device), torch.arange(count, device=self.device)
        tokens, scores = live.new_full((count, most), -1), torch.zeros(count, most, device=self.device)
        stops = torch.tensor(sorted(part.job.problem.stop_tokens), dtype=torch.long, device=self.device)
        for columns in self.prompts.split(max(1, _PREFILL_TOKENS // count), dim=1):
            output = self._feed(columns)
        for place in range(most):
            chosen = torch.empty_like(live)
            if part.role.last:
                chosen, scores[live, place] = self._sample(output, draws[live, place])
            tokens[live, place] = chosen = part.pipe.announce(chosen)
            going = torch.isin(chosen, stops, invert=True).nonzero()[:, 0]
            if place == most - 1 or not len(going):
                break
            if len(going) < len(live):
                live, chosen, self.mask = live[going], chosen[going], self.mask[going]
                self.cache.batch_select_indices(going)
            output = self._feed(chosen[:, None])
        if not scores.isfinite().all():
            raise RunError(
                "rollout's probabilities are not finite; lower the learning rate, or use bf16 or fp32"
            )
        rows = zip(tokens.int().cpu().numpy(), scores.cpu().numpy(), strict=True)
        return [(row[row >= 0], own[row >= 0]) for row, own in rows]

    def _feed(self, tokens: Tensor) -> Tensor:
        """Padding is -1. The last stage gives the logits after each row's last token."""
        part, (count, columns) = self.part, tokens.shape
        self.mask = torch.cat([self.mask, tokens >= 0], dim=1)
        positions = (self.mask.cumsum(1)[:, -columns:] - 1).clamp(min=0)
        rows = torch.arange(columns - 1, count * columns, columns, device=self.device)
        (inputs,) = part.inputs([tokens.clamp(min=0)])
        output: Tensor = part.stage(
            inputs, rows, attention_mask=self.mask, position_ids=positions, cache=self.cache, use_cache=True
        )
        if not part.role.last:
            part.pipe.send(output, FORWARDS)
        return output

    def _sample(self, logits: Tensor, draws: Tensor) -> tuple[Tensor, Tensor]:
        """By the inverse of the distribution function."""
        if group := self.part.stage.group:
            size, width = self.part.origin.config.vocab_size, group.size()
            parts = gathered(pad(logits, (0, math.ceil(size / width) - logits.shape[1])), group)
            sizes = np.diff(size * np.arange(width + 1) // width)
            logits = torch.cat([each[:, :own] for each, own in zip(parts, sizes, strict=True)], dim=1)
        scores = (logits.float() / self.part.job.problem.training.temperature).log_softmax(1)
        below = scores.exp().cumsum_(1)
        chosen = torch.searchsorted(below, (1 - draws[:, None]).float() * below[:, -1:])
        chosen = chosen.clamp(max=scores.shape[1] - 1)
        return chosen[:, 0].contiguous(), scores.gather(1, chosen)[:, 0]
