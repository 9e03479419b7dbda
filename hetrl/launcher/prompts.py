"""The prompts of each step. They depend on the data, the seed and the step's number alone."""

from collections.abc import Iterable
from functools import lru_cache
from typing import Any

import numpy as np
from transformers import PreTrainedTokenizerBase

from hetrl.backends.torch.engine.batch import Prompt
from hetrl.inputs.prompts import common_columns, no_prompts, prompt_tokens
from hetrl.spec.training import Training
from hetrl.spec.wording import within
from hetrl.spec.workload import Workload


class Prompts:
    def __init__(
        self,
        rows: Iterable[tuple[str, dict[str, Any]]],
        source: str,
        tokenizer: PreTrainedTokenizerBase,
        workload: Workload,
        training: Training,
    ) -> None:
        """Those that are longer than the plan allows for are left out, and counted."""
        self._each_step, self._training, most = workload.prompts_per_step, training, workload.prompt.max
        self.usable: list[Prompt] = []
        self.too_long = 0
        for place, row in rows:
            with within(place, source=source):
                tokens = prompt_tokens(row, training.prompt_key, tokenizer)
            if len(tokens) <= most:
                self.usable.append(Prompt(np.array(tokens, np.int32), row[training.prompt_key], row))
            else:
                self.too_long += 1
        if not self.usable:
            raise no_prompts(source, most, self.too_long)
        self._order = lru_cache(2)(self._epoch_order)

    @property
    def columns(self) -> list[str]:
        """Those that every row has."""
        return common_columns([prompt.row for prompt in self.usable])

    def of_step(self, number: int) -> list[Prompt]:
        places = range((number - 1) * self._each_step, number * self._each_step)
        return [
            self.usable[self._order(epoch)[i]] for epoch, i in (divmod(p, len(self.usable)) for p in places)
        ]

    def _epoch_order(self, epoch: int) -> list[int]:
        order = list(range(len(self.usable)))
        if self._training.shuffle:
            np.random.default_rng([self._training.seed, epoch]).shuffle(order)
        return order
