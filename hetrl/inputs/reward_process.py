"""A reward function in a process of its own.

There it has the main thread, which `signal.alarm` needs, and it can be ended however it hangs.
"""

import weakref
from functools import cache
from types import SimpleNamespace

from hetrl.errors import InputError
from hetrl.inputs.reward_function import FIELD, LoadedReward, PromptLike, RewardFunction
from hetrl.process import Worker, WorkerDiedError
from hetrl.spec.wording import show


class RewardProcess:
    def __init__(self, function: RewardFunction, timeout_seconds: float) -> None:
        """The time limit is for each response. Loading has none, since it may load a model."""
        self._function, self._timeout, self._worker = function, timeout_seconds, Worker("hetrl-reward")
        weakref.finalize(self, self._worker.close)
        self._loading = self._worker.submit(_load, function)

    def __call__(self, prompt: PromptLike, response: str) -> float:
        plain = SimpleNamespace(content=prompt.content, row=prompt.row)  # which needs no import to arrive
        try:
            self._loading.result()
            return self._worker.submit(_score, self._function, plain, response).result(self._timeout)
        except TimeoutError:
            self._worker.close()
            problem = f"took over {self._timeout:g} s for the response {show(response)}"
            raise InputError(f"{problem}; bound its work, or raise reward_timeout_seconds", FIELD) from None
        except WorkerDiedError as error:
            raise InputError(f"{error}, for the response {show(response)}", FIELD) from None


# The rest runs in that process.


@cache
def _loaded(function: RewardFunction) -> LoadedReward:
    return function.load()


def _load(function: RewardFunction) -> None:
    _loaded(function)


def _score(function: RewardFunction, prompt: PromptLike, response: str) -> float:
    return _loaded(function)(prompt, response)
