"""The user's reward function, and the text that it and a reward model read."""

from __future__ import annotations

import importlib
import importlib.util
import inspect
import math
import sys
import traceback
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from hetrl.engine.batch import Prompt, Tokens
from hetrl.errors import InputError
from hetrl.spec.wording import either, show

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

_FIELD = "training.reward_function"


@dataclass(frozen=True)
class RewardFunction:
    """Where to find it. It gets those of `prompt`, `response` and the row's columns that it names."""

    module: str  # or the absolute path of a file
    name: str
    folders: Sequence[str] = ()  # in which to look for a module too

    def load(self, columns: Collection[str] | None = None) -> Callable[[Prompt, str], float]:
        """With `columns`, it checks that the data has what the function needs."""
        function = self._function()
        parameters = inspect.signature(function).parameters.values()
        named = {p.name: p for p in parameters if p.kind not in (p.VAR_KEYWORD, p.VAR_POSITIONAL)}
        takes_all = any(p.kind is p.VAR_KEYWORD for p in parameters)
        offered = list(dict.fromkeys(["prompt", "response", *(columns or ())]))
        for name, parameter in named.items() if columns is not None else ():
            if name not in offered and parameter.default is parameter.empty:
                problem = (
                    f"{self.name} needs {show(name)}, which not every row has; it can take {either(offered)}"
                )
                raise InputError(problem, _FIELD)

        def reward(prompt: Prompt, response: str) -> float:
            values = {**prompt.row, "prompt": prompt.content, "response": response}
            try:
                result = function(
                    **{key: value for key, value in values.items() if takes_all or key in named}
                )
            except (Exception, SystemExit) as error:
                raise InputError(f"{_raised(error)}, for the response {show(response)}", _FIELD) from None
            if not hasattr(result, "__float__") or not math.isfinite(result):
                raise InputError(f"gave {show(result)} for {show(response)}; return a finite number", _FIELD)
            return float(result)

        return reward

    def _function(self) -> Callable[..., Any]:
        path = Path(self.module)
        folders = [str(path.parent)] if path.is_absolute() else self.folders
        sys.path.extend(folder for folder in folders if folder not in sys.path)
        try:
            if path.is_absolute():
                spec = importlib.util.spec_from_file_location("hetrl_reward", path)
                assert spec
                assert spec.loader
                module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
                spec.loader.exec_module(module)
            else:
                module = importlib.import_module(self.module)
        except (Exception, SystemExit) as error:
            raise InputError(f"{self.module} cannot be loaded: {_raised(error)}", _FIELD) from None
        function: Callable[..., Any] | None = getattr(module, self.name, None)
        if not callable(function):
            raise InputError(
                f"{self.module} has no function {show(self.name)}; give it as FILE.py:NAME", _FIELD
            )
        return function


def _raised(error: BaseException) -> str:
    """With its last line in the user's own file, which is the first that is neither ours nor importlib's."""
    frames = [f for f in traceback.extract_tb(error.__traceback__)[1:] if "importlib" not in f.filename]
    places = [
        f" at {frame.filename}:{frame.lineno}" for frame in frames if frame.filename == frames[0].filename
    ]
    return f"{type(error).__name__} ({error}){''.join(places[-1:])}"


def text_of(tokenizer: PreTrainedTokenizerBase, tokens: Tokens) -> str:
    return str(tokenizer.decode(tokens.tolist(), skip_special_tokens=True))


def conversation_tokens(tokenizer: PreTrainedTokenizerBase, prompt: Prompt, response: str) -> Tokens:
    """For a reward model with a tokenizer of its own."""
    messages = (
        [{"role": "user", "content": prompt.content}] if isinstance(prompt.content, str) else prompt.content
    )
    if tokenizer.chat_template:
        text = tokenizer.apply_chat_template(
            [*messages, {"role": "assistant", "content": response}], tokenize=False
        )
    else:
        text = "".join(message["content"] for message in messages) + response
    return np.array(tokenizer.encode(str(text), add_special_tokens=not tokenizer.chat_template), np.int32)
