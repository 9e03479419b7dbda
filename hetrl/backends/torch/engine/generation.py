"""Rollout: responses in waves of the plan's micro-batch, with a KV cache from which finished ones leave."""

import math
from collections.abc import Iterator, Mapping, Sequence

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

from hetrl.backends.torch.engine.batch import Floats, Tokens
from hetrl.backends.torch.engine.cache import new_cache
from hetrl.backends.torch.engine.collectives import gathered
from hetrl.backends.torch.engine.dealing import deal
from hetrl.backends.torch.engine.part import Part
from hetrl.backends.torch.engine.pipe import FORWARDS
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
        # A group for each stage of a pipeline keeps all of them busy.
        parts = np.array_split(wave, min(len(wave), len(part.role.pipeline)))
        going = groups = [_Group(part, {int(i): prompts[i] for i in indexes}, step) for indexes in parts]
        for group in groups:
            group.choose()
        while going:
            going = [group for group in going if group.advance()]
        for group in groups:
            yield from group.responses()


class _Group:
    """Sequences that go through the stages together, a token at a time. It starts with their prefill."""

    def __init__(self, part: Part, prompts: Mapping[int, Tokens], step: int) -> None:
        self.part, self.device, self.indexes, self.place = part, part.world.device, list(prompts), 0
        problem, count, most = part.job.problem, len(prompts), part.job.plan.workload.response.max
        draws = [
            np.random.default_rng([problem.training.seed, step, index]).random(most) for index in prompts
        ]
        self.draws = torch.from_numpy(np.stack(draws)).to(self.device)
        self.stops = torch.tensor(sorted(problem.stop_tokens), dtype=torch.long, device=self.device)
        self.live = torch.arange(count, device=self.device)
        self.tokens = self.live.new_full((count, most), -1)
        self.scores = torch.zeros(count, most, device=self.device)

        longest = max(map(len, prompts.values()))
        rows = [np.pad(row, (longest - len(row), 0), constant_values=-1) for row in prompts.values()]
        padded = torch.from_numpy(np.stack(rows)).to(self.device, torch.long)
        self.mask, self.cache = padded[:, :0] >= 0, new_cache(part.stage.model.config)
        for columns in padded.split(max(1, _PREFILL_TOKENS // count), dim=1):
            self.output = self._feed(columns)

    def choose(self) -> None:
        """The last stage picks the next tokens, and sends them back without waiting for the others."""
        self.chosen, here = torch.empty_like(self.live), (self.live, self.place)
        if self.part.role.last:
            self.chosen, self.scores[here] = self._sample(self.output, self.draws[here])
            self.part.pipe.announce(self.chosen)

    def advance(self) -> bool:
        """Takes the chosen tokens through this stage. False once every response has ended."""
        self.tokens[self.live, self.place] = chosen = self.part.pipe.announced(self.chosen)
        self.place += 1
        going = torch.isin(chosen, self.stops, invert=True).nonzero()[:, 0]
        if self.place == self.tokens.shape[1] or not len(going):
            return False
        if len(going) < len(self.live):
            self.live, chosen, self.mask = self.live[going], chosen[going], self.mask[going]
            self.cache.batch_select_indices(going)
        self.output = self._feed(chosen[:, None])
        self.choose()
        return True

    def responses(self) -> Iterator[tuple[int, Tokens, Floats]]:
        del self.cache  # before the next wave makes its own
        if not self.scores.isfinite().all():
            raise RunError(
                "rollout's probabilities are not finite; lower the learning rate, or use bf16 or fp32"
            )
        rows = zip(self.indexes, self.tokens.int().cpu().numpy(), self.scores.cpu().numpy(), strict=True)
        return ((index, row[row >= 0], own[row >= 0]) for index, row, own in rows)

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
