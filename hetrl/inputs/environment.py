"""The user's environment, which answers each turn of an agent. It has a process of its own.

Each call there has a thread, so a slow tool holds up no other.
"""

import asyncio
import inspect
import time
import weakref
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from functools import cache
from types import SimpleNamespace

from hetrl.errors import InputError
from hetrl.inputs.reward_function import PromptLike, RewardFunction, failure_named
from hetrl.process import Worker, WorkerDiedError
from hetrl.spec.wording import show

FIELD = "training.environment"
TURN_COLUMNS = ("turn", "history")
"""What it and an agent's reward function may take, beside the data's columns."""

_MOST_CALLS = 4096

_Calls = dict[int, tuple[PromptLike, str]]


class EnvironmentProcess:
    def __init__(self, function: RewardFunction, timeout_seconds: float) -> None:
        self._function, self._timeout, self._worker = function, timeout_seconds, Worker("hetrl-environment")
        weakref.finalize(self, self._worker.close)
        self._loading = self._worker.submit(_exchange, function, {}, 0, 0)
        self._unsent: _Calls = {}
        self._sent: dict[int, tuple[float, str]] = {}  # when, and with which response

    @property
    def is_busy(self) -> bool:
        return bool(self._unsent or self._sent)

    def call(self, key: int, prompt: PromptLike, response: str) -> None:
        self._unsent[key] = SimpleNamespace(content=prompt.content, row=prompt.row), response

    def answers(self, patience_seconds: float) -> dict[int, str | None]:
        """Of the calls that have ended, by their keys. It may wait so long for one."""
        calls, self._unsent = self._unsent, {}
        try:
            self._loading.result()
            self._sent |= {key: (time.monotonic(), response) for key, (_, response) in calls.items()}
            exchange = self._worker.submit(
                _exchange, self._function, calls, len(self._sent), patience_seconds
            )
            found = exchange.result(patience_seconds + self._timeout)
        except WorkerDiedError as error:
            raise InputError(str(error), FIELD) from None
        except TimeoutError:  # a call holds the interpreter's lock
            raise self._too_slow() from None
        for key in found:
            del self._sent[key]
        if self._sent and time.monotonic() - next(iter(self._sent.values()))[0] > self._timeout:
            raise self._too_slow()
        return found

    def _too_slow(self) -> InputError:
        self._worker.close()
        problem = f"took over {self._timeout:g} s for the response {show(next(iter(self._sent.values()))[1])}"
        return InputError(f"{problem}; bound its work, or raise reward_timeout_seconds", FIELD)


# The rest runs in that process.

_loaded = cache(RewardFunction.load)
_threads = ThreadPoolExecutor(_MOST_CALLS)
_running: dict[int, Future[str | None]] = {}


def _exchange(
    function: RewardFunction, calls: _Calls, awaited: int, patience_seconds: float
) -> dict[int, str | None]:
    if len(_running) + len(calls) < awaited:  # this process has taken another's place
        raise InputError(
            "its process ended in the middle of a call; see that no tool exits or crashes", FIELD
        )
    _loaded(function)
    _running.update({key: _threads.submit(_answer, function, *call) for key, call in calls.items()})
    wait(_running.values(), patience_seconds, FIRST_COMPLETED)
    return {key: _running.pop(key).result() for key, call in [*_running.items()] if call.done()}


def _answer(function: RewardFunction, prompt: PromptLike, response: str) -> str | None:
    loaded = _loaded(function)
    with failure_named(response, FIELD):
        answer = loaded.function(**loaded.arguments(prompt.row, prompt.content, response))
        answer = asyncio.run(answer) if inspect.iscoroutine(answer) else answer
    if not isinstance(answer, str | None):
        raise InputError(f"gave {show(answer)} for {show(response)}; return text, or None to end", FIELD)
    return answer and answer.encode(errors="replace").decode()  # no tokenizer takes half of a surrogate pair
