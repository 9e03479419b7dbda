"""Rollout for machines with no GPU: static batches on the engine's own model, with transformers' cache."""

import math
from collections.abc import Iterator, Mapping

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad
from transformers import DynamicCache

from hetrl.backends.torch.engine.batch import Generated, Tokens
from hetrl.backends.torch.engine.collectives import all_gather
from hetrl.backends.torch.engine.model_runner import ModelRunner
from hetrl.backends.torch.engine.pipeline_p2p import FORWARDS

_PREFILL_TOKENS = 4096


def generate(runner: ModelRunner, prompts: Mapping[int, Tokens], step: int) -> Iterator[Generated]:
    """A sequence has its own random numbers, so its response does not depend on where it is made."""
    job, replica = runner.job, runner.parallel.replica
    # It cannot preempt, so a batch has room for all of its responses at their longest.
    live = min(replica.micro_batch or 1, job.max_tokens("rollout", replica) // job.costs["rollout"].longest)
    for wave in np.array_split(list(prompts), math.ceil(len(prompts) / live)):
        # A group for each stage of a pipeline keeps all of them busy.
        parts = np.array_split(wave, min(len(wave), len(runner.parallel.pp_ranks)))
        running = groups = [_DecodeBatch(runner, {int(i): prompts[i] for i in own}, step) for own in parts]
        for group in groups:
            group.sample_next()
        while running:
            running = [group for group in running if group.advance()]
            runner.world.progress.tick()
        for group in groups:
            yield from group.responses()


class _DecodeBatch:
    """Sequences that are decoded together, one token at a time. The constructor runs their prefill."""

    def __init__(self, runner: ModelRunner, prompts: Mapping[int, Tokens], step: int) -> None:
        self.runner, self.indexes, self.position = runner, list(prompts), 0
        setup, count, most = runner.job.setup, len(prompts), runner.job.plan.workload.response.max
        uniforms = [
            np.random.default_rng([setup.training.seed, step, index]).random(most) for index in prompts
        ]
        self.uniforms = torch.from_numpy(np.stack(uniforms))
        self.stops = torch.tensor(sorted(setup.stop_tokens), dtype=torch.long)
        self.unfinished = torch.arange(count)
        self.tokens, self.scores = torch.full((count, most), -1), torch.zeros(count, most)

        longest = max(map(len, prompts.values()))
        rows = [np.pad(row, (longest - len(row), 0), constant_values=-1) for row in prompts.values()]
        padded = torch.from_numpy(np.stack(rows)).long()
        self.mask, self.cache = padded[:, :0] >= 0, DynamicCache(config=runner.stage.model.config)
        for columns in padded.split(max(1, _PREFILL_TOKENS // count), dim=1):
            self.output = self._forward(columns)

    def sample_next(self) -> None:
        """Sample the next tokens on the last stage, and send them to the other stages asynchronously."""
        self.chosen, here = torch.empty_like(self.unfinished), (self.unfinished, self.position)
        if self.runner.parallel.is_last_stage:
            self.chosen, self.scores[here] = self._sample(self.output, self.uniforms[here])
            self.runner.p2p.send_tokens(self.chosen)

    def advance(self) -> bool:
        """Run one decode step on this stage. Return False once every response has ended."""
        self.tokens[self.unfinished, self.position] = chosen = self.runner.p2p.receive_tokens(self.chosen)
        self.position += 1
        running = torch.isin(chosen, self.stops, invert=True).nonzero()[:, 0]
        if self.position == self.tokens.shape[1] or not len(running):
            return False
        if len(running) < len(self.unfinished):
            self.unfinished, chosen, self.mask = self.unfinished[running], chosen[running], self.mask[running]
            self.cache.batch_select_indices(running)
        self.output = self._forward(chosen[:, None])
        self.sample_next()
        return True

    def responses(self) -> Iterator[Generated]:
        del self.cache  # before the next wave makes its own
        rows = zip(self.indexes, self.tokens.int().numpy(), self.scores.numpy(), strict=True)
        return (Generated(index, row[row >= 0], own[row >= 0]) for index, row, own in rows)

    def _forward(self, tokens: Tensor) -> Tensor:
        """Run `tokens` through this stage, with -1 as padding. The last stage returns the final logits."""
        runner, (count, columns) = self.runner, tokens.shape
        self.mask = torch.cat([self.mask, tokens >= 0], dim=1)
        positions = (self.mask.cumsum(1)[:, -columns:] - 1).clamp(min=0)
        rows = torch.arange(columns - 1, count * columns, columns)
        (inputs,) = runner.inputs([tokens.clamp(min=0)])
        output: Tensor = runner.stage(
            inputs, rows, attention_mask=self.mask, position_ids=positions, cache=self.cache, use_cache=True
        )
        if not runner.parallel.is_last_stage:
            runner.p2p.send(output, FORWARDS)
        return output

    def _sample(self, logits: Tensor, uniforms: Tensor) -> tuple[Tensor, Tensor]:
        """Sample by inverse CDF. Return the tokens and their log-probabilities."""
        if group := self.runner.stage.group:
            size, tp_size = self.runner.definition.config.vocab_size, group.size()
            parts = all_gather(pad(logits, (0, math.ceil(size / tp_size) - logits.shape[1])), group)
            sizes = np.diff(size * np.arange(tp_size + 1) // tp_size)
            logits = torch.cat([each[:, :own] for each, own in zip(parts, sizes, strict=True)], dim=1)
        scores = (logits.float() / self.runner.job.setup.training.temperature).log_softmax(1)
        below = scores.exp().cumsum_(1)
        chosen = torch.searchsorted(below, (1 - uniforms[:, None]).float() * below[:, -1:])
        chosen = chosen.clamp(max=scores.shape[1] - 1)
        return chosen[:, 0].contiguous(), scores.gather(1, chosen)[:, 0]
