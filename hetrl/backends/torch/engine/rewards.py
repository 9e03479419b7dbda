"""The text that a reward function or a reward model reads."""

from __future__ import annotations

from typing import TYPE_CHECKING

import numpy as np

from hetrl.backends.torch.engine.batch import Prompt, Tokens
from hetrl.inputs.prompts import as_messages

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase


def text_of(tokenizer: PreTrainedTokenizerBase, tokens: Tokens) -> str:
    return str(tokenizer.decode(tokens.tolist(), skip_special_tokens=True))


def conversation_tokens(tokenizer: PreTrainedTokenizerBase, prompt: Prompt, response: str) -> Tokens:
    """For a reward model with a tokenizer of its own."""
    messages = as_messages(prompt.content)
    if tokenizer.chat_template:
        text = tokenizer.apply_chat_template(
            [*messages, {"role": "assistant", "content": response}], tokenize=False
        )
    else:
        text = "".join(message["content"] for message in messages) + response
    return np.array(tokenizer.encode(str(text), add_special_tokens=not tokenizer.chat_template), np.int32)
