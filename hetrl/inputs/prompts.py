"""Tokenizes the prompt of a data row."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

from jinja2 import TemplateError

from hetrl.errors import InputError
from hetrl.spec.wording import show

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase


def prompt_tokens(
    row: Mapping[str, Any], key: str, tokenizer: PreTrainedTokenizerBase, **template_options: Any
) -> list[int]:
    """Tokenize a row's prompt. Text is used as it is, and messages go through the chat template."""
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
            text = tokenizer.apply_chat_template(
                content, tokenize=False, add_generation_prompt=True, **template_options
            )
        except TemplateError as error:
            raise InputError(f"the model's chat template refuses it ({error})") from None
    try:
        text.encode()
    except UnicodeError:
        raise InputError("has half of a surrogate pair; remove it") from None
    if not (text and (tokens := tokenizer.encode(text, add_special_tokens=text is content, verbose=False))):
        raise InputError("its prompt is empty; remove it")
    return list(tokens)


def as_messages(prompt: str | list[dict[str, Any]]) -> list[dict[str, Any]]:
    return [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt


def common_columns(rows: Sequence[Mapping[str, Any]]) -> list[str]:
    return [key for key in rows[0] if all(key in row for row in rows)]


def no_prompts(source: str, most_tokens: int, too_long: int) -> InputError:
    problem = f"has no prompt of at most {most_tokens:,} tokens; raise prompt_tokens and plan again"
    return InputError(problem if too_long else "has no prompts", source=source)


def _is_message(value: object) -> bool:
    return isinstance(value, dict) and all(isinstance(value.get(key), str) for key in ("role", "content"))
