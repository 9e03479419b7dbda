"""The prompts of each step. They depend on the data, the seed and the step's number alone."""

from collections.abc import Iterable
from functools import lru_cache
from typing import Any

import numpy as np
from jinja2 import TemplateError
from transformers import PreTrainedTokenizerBase

from hetrl.engine.batch import Prompt
from hetrl.errors import InputError
from hetrl.spec.training import Training
from hetrl.spec.wording import show, within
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
                prompt = _prompt(row, training.prompt_key, tokenizer)
            if len(prompt.tokens) <= most:
                self.usable.append(prompt)
            else:
                self.too_long += 1
        if not self.usable:
            problem = f"has no prompt of at most {most:,} tokens; raise prompt_tokens and plan again"
            raise InputError(problem if self.too_long else "has no prompts", source=source)
        self._order = lru_cache(2)(self._epoch_order)

    @property
    def columns(self) -> list[str]:
        """Those that every row has."""
        return [key for key in self.usable[0].row if all(key in prompt.row for prompt in self.usable)]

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


def _prompt(row: dict[str, Any], key: str, tokenizer: PreTrainedTokenizerBase) -> Prompt:
    """Text is taken as it is, and messages go through the chat template."""
    if key not in row:
        raise InputError(f"has no {show(key)}, only {show(list(row))}; set training.prompt_key to its column")
    text = content = row[key]
    if not isinstance(content, str):
        if not (isinstance(content, list) and content and all(map(_is_message, content))):
            raise InputError(
                f"expected text, or a list of messages with role and content, not {show(content)}"
            )
        if not tokenizer.chat_template:
            raise InputError("is a list of messages, but the model has no chat template; give it as text")
        try:
            text = tokenizer.apply_chat_template(content, tokenize=False, add_generation_prompt=True)
        except TemplateError as error:
            raise InputError(f"the model's chat template refuses it ({error})") from None
    try:
        text.encode()
    except UnicodeError:
        raise InputError("has half of a surrogate pair; remove it") from None
    if not (text and (tokens := tokenizer.encode(text, add_special_tokens=text is content, verbose=False))):
        raise InputError("its prompt is empty; remove it")
    return Prompt(np.array(tokens, np.int32), content, row)


def _is_message(value: object) -> bool:
    return isinstance(value, dict) and all(isinstance(value.get(key), str) for key in ("role", "content"))
