"""Rollout for machines with no GPU: static batches on the engine's own model, with transformers' cache."""

import math
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad
from transformers import DynamicCache

from hetrl.backends.torch.engine.batch import Generated, Request
from hetrl.backends.torch.engine.collectives import all_gather
from hetrl.backends.torch.engine.model_runner import ModelRunner
from hetrl.backends.torch.engine.pipeline_p2p import FORWARDS
from hetrl.backends.torch.engine.resharding import Shards

_PREFILL_TOKENS = 4096
_STEPS_AT_ONCE = 8


class CpuRollout:
    """All of a replica's ranks make the same calls."""

    def __init__(self, runner: ModelRunner) -> None:
        self.runner, job, replica = runner, runner.job, runner.parallel.replica
        # It cannot preempt, so a batch has room for all of its responses at their longest.
        self._live = min(
            replica.micro_batch or 1, job.max_tokens("rollout", replica) // job.costs["rollout"].longest
        )
        self._units = {weight.name: weight.unit for weight in runner.definition.weights}
        self._waiting: list[Request] = []
        self._groups: list[_DecodeBatch] = []

    @torch.no_grad()
    def advance(self, requests: Sequence[Request]) -> list[Generated]:
        """Take a few decode steps, and return the turns that have ended. New ones wait for the next batch."""
        self._waiting += requests
        if not self._groups:
            size = math.ceil(len(self._waiting) / math.ceil(len(self._waiting) / self._live))
            wave, self._waiting = self._waiting[:size], self._waiting[size:]
            # A group for each stage of a pipeline keeps all of them busy.
            parts = np.array_split(np.arange(size), min(size, len(self.runner.parallel.pp_ranks)))
            self._groups = [_DecodeBatch(self.runner, [wave[place] for place in part]) for part in parts]
            for group in self._groups:
                group.sample_next()
        ended: list[Generated] = []
        for _ in range(_STEPS_AT_ONCE):
            for group in self._groups:
                ended += group.advance()
            self._groups = [group for group in self._groups if len(group.unfinished)]
        return ended

    def updating(self) -> AbstractContextManager[None]:
        return nullcontext()

    def layer(self, unit: int) -> AbstractContextManager[Shards]:
        """This rank's shards, to fill."""
        return nullcontext(
            {name: own for name, own in self.runner.weights().items() if self._units[name] == unit}
        )

    def sleep(self, keep_weights: bool) -> None:
        """It has no GPU to leave."""


class _DecodeBatch:
    """Sequences that are decoded together, one token at a time. The constructor runs their prefill."""

    def __init__(self, runner: ModelRunner, requests: Sequence[Request]) -> None:
        self.runner, self.requests, self.position = runner, requests, 0
        self.limits = torch.tensor([own.max_tokens for own in requests])
        setup, count, most = runner.job.setup, len(requests), int(self.limits.max())
        uniforms = [np.random.default_rng(own.seed).random(most) for own in requests]
        self.uniforms = torch.from_numpy(np.stack(uniforms))
        self.stops = torch.tensor(sorted(setup.stop_tokens), dtype=torch.long)
        self.unfinished = torch.arange(count)
        self.tokens, self.scores = torch.full((count, most), -1), torch.zeros(count, most)

        longest = max(len(own.tokens) for own in requests)
        padded = torch.tensor([[-1] * (longest - len(own.tokens)) + own.tokens for own in requests])
        self.mask, self.cache = padded[:, :0] >= 0, DynamicCache(config=runner.stage.model.config)
        for columns in padded.split(max(1, _PREFILL_TOKENS // count), dim=1):
            self.output = self._forward(columns)

    def sample_next(self) -> None:
        """Sample the next tokens on the last stage, and send them to the other stages asynchronously."""
        self.chosen = torch.empty(2, len(self.unfinished), dtype=torch.float64)  # with their scores
        if self.runner.parallel.is_last_stage:
            self.chosen[0], self.chosen[1] = self._sample(
                self.output, self.uniforms[self.unfinished, self.position]
            )
            self.runner.p2p.send_tokens(self.chosen)

    def advance(self) -> list[Generated]:
        """Run one decode step on this stage. Returns the turns that end with it."""
        sampled, here = self.runner.p2p.receive_tokens(self.chosen), (self.unfinished, self.position)
        self.tokens[here] = chosen = sampled[0].long()
        self.scores[here] = sampled[1].float()
        self.position += 1
        ends = torch.isin(chosen, self.stops) | (self.limits[self.unfinished] == self.position)
        if ended := list(self._turns(self.unfinished[ends].tolist())):
            running = ends.logical_not().nonzero()[:, 0]
            self.unfinished, chosen, self.mask = self.unfinished[running], chosen[running], self.mask[running]
            self.cache.batch_select_indices(running)
        if len(self.unfinished):
            self.output = self._forward(chosen[:, None])
            self.sample_next()
        return ended

    def _turns(self, rows: Sequence[int]) -> Iterator[Generated]:
        for row in rows:
            tokens, scores = self.tokens[row, : self.position], self.scores[row, : self.position]
            yield Generated(self.requests[row].number, tokens.int().numpy(), scores.numpy().copy())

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
