"""Prompts and rollout batches, and their text for reward functions and reward models."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from safetensors.numpy import load_file, save_file

from hetrl.inputs.prompts import as_messages

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

Tokens = NDArray[np.int32]
Floats = NDArray[np.float32]


class Prompt(NamedTuple):
    tokens: Tokens
    content: str | list[dict[str, Any]]  # text, or the messages of a chat
    row: Mapping[str, Any]


class Generated(NamedTuple):
    number: int  # of its sequence in the step
    response: Tokens
    log_probabilities: Floats


class Episode(NamedTuple):
    """One sequence of a step."""

    prompt: Tokens
    response: Tokens
    log_probabilities: Floats  # of the response's tokens, as they were drawn
    reward: float  # from the reward function, if there is one
    weights_step: int  # the steps that had trained the weights which wrote it


Batch = Sequence[Episode]
"""The responses to one prompt are adjacent."""


def batch_arrays(batch: Batch) -> dict[str, NDArray[Any]]:
    prompts, responses, log_probabilities, rewards, steps = zip(*batch, strict=True)
    return {
        "prompts": np.concatenate(prompts),
        "prompt_ends": np.cumsum([len(each) for each in prompts]),
        "responses": np.concatenate(responses),
        "response_ends": np.cumsum([len(each) for each in responses]),
        "log_probabilities": np.concatenate(log_probabilities),
        "rewards": np.array(rewards),
        "weights_steps": np.array(steps),
    }


def batch_of(arrays: Mapping[str, NDArray[Any]]) -> Batch:
    columns = (
        np.split(arrays["prompts"], arrays["prompt_ends"][:-1]),
        np.split(arrays["responses"], arrays["response_ends"][:-1]),
        np.split(arrays["log_probabilities"], arrays["response_ends"][:-1]),
        arrays["rewards"].tolist(),
        arrays["weights_steps"].tolist(),
    )
    return [Episode(*row) for row in zip(*columns, strict=True)]


def save_batch(batch: Batch, path: Path) -> None:
    save_file(batch_arrays(batch), path)


def load_batch(path: Path) -> Batch:
    return batch_of(load_file(path))


def text_of(tokenizer: PreTrainedTokenizerBase, tokens: Tokens) -> str:
    return str(tokenizer.decode(tokens.tolist(), skip_special_tokens=True))


def conversation_tokens(tokenizer: PreTrainedTokenizerBase, prompt: Prompt, response: str) -> Tokens:
    """Tokenize a prompt and its response for a reward model that has its own tokenizer."""
    messages = as_messages(prompt.content)
    if tokenizer.chat_template:
        text = tokenizer.apply_chat_template(
            [*messages, {"role": "assistant", "content": response}], tokenize=False
        )
    else:
        text = "".join(message["content"] for message in messages) + response
    return np.array(tokenizer.encode(str(text), add_special_tokens=not tokenizer.chat_template), np.int32)
