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
Mask = NDArray[np.bool]

NEXT_BATCH = "next-batch.safetensors"  # in a checkpoint, where rollout keeps one step ahead

_MARKS = "\x00turn\x00", "\x00answer\x00"


class Prompt(NamedTuple):
    tokens: Tokens
    content: str | list[dict[str, Any]]  # text, or the messages of a chat
    row: Mapping[str, Any]


class Request(NamedTuple):
    """For one turn."""

    number: int  # of its sequence in the run
    tokens: list[int]
    seed: list[int]
    max_tokens: int


class Generated(NamedTuple):
    number: int
    response: Tokens
    log_probabilities: Floats


class Episode(NamedTuple):
    """One sequence of a step."""

    prompt: Tokens
    response: Tokens  # with what the environment put between its turns
    log_probabilities: Floats  # of the tokens that the model wrote, as they were drawn
    reward: float  # from the reward function, if there is one
    weights_step: int  # the steps that had trained the oldest weights which wrote it
    written: Mask  # which tokens of the response are the model's. No others are scored or learnt from.


Batch = Sequence[Episode]
"""The responses to one prompt are adjacent."""


def batch_arrays(batch: Batch) -> dict[str, NDArray[Any]]:
    prompts, responses, log_probabilities, rewards, steps, written = zip(*batch, strict=True)
    return {
        "prompts": np.concatenate(prompts),
        "prompt_ends": np.cumsum([len(each) for each in prompts]),
        "responses": np.concatenate(responses),
        "response_ends": np.cumsum([len(each) for each in responses]),
        "log_probabilities": np.concatenate(log_probabilities),
        "rewards": np.array(rewards),
        "weights_steps": np.array(steps),
        "written": np.concatenate(written),
    }


def batch_of(arrays: Mapping[str, NDArray[Any]]) -> Batch:
    ends = arrays["response_ends"][:-1]
    written = arrays.get(
        "written", np.ones(len(arrays["responses"]), bool)
    )  # which an older checkpoint lacks
    columns = (
        np.split(arrays["prompts"], arrays["prompt_ends"][:-1]),
        np.split(arrays["responses"], ends),
        np.split(arrays["log_probabilities"], written.cumsum()[ends - 1]),
        arrays["rewards"].tolist(),
        arrays["weights_steps"].tolist(),
        np.split(written, ends),
    )
    return [Episode(*row) for row in zip(*columns, strict=True)]


def save_batch(batch: Batch, path: Path) -> None:
    save_file(batch_arrays(batch), path)


def load_batch(path: Path) -> Batch:
    return batch_of(load_file(path))


def text_of(tokenizer: PreTrainedTokenizerBase, tokens: Tokens) -> str:
    return str(tokenizer.decode(tokens.tolist(), skip_special_tokens=True))


def answer_tokens(tokenizer: PreTrainedTokenizerBase, prompt: Prompt, turn: Tokens, answer: str) -> Tokens:
    """What follows a turn. In a chat it is the user's next message, whose text makes no special token."""
    tokens = tokenizer.encode(answer, add_special_tokens=False, split_special_tokens=True)
    if not isinstance(prompt.content, str):
        marked = [
            {"role": role, "content": mark} for role, mark in zip(("assistant", "user"), _MARKS, strict=True)
        ]
        text = tokenizer.apply_chat_template(
            [*prompt.content, *marked], tokenize=False, add_generation_prompt=True
        )
        around = str(text).rpartition(_MARKS[0])[2].split(_MARKS[1])
        before, after = (tokenizer.encode(part, add_special_tokens=False) for part in around)
        tokens = before[before[:1] == [turn[-1]] :] + tokens + after  # the model may have closed its own turn
    return np.array(tokens, np.int32)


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
