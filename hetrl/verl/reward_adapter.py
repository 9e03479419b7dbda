"""The workload's reward function, as verl calls one. It runs inside verl, which takes it by name from here.

The name is the function's own: `FILE.py:NAME`, `MODULE:NAME` or `FOLDER/MODULE:NAME`.
"""

import inspect
import os
import pickle
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from typing import Any

import ray
from ray.experimental import internal_kv

from hetrl.errors import InputError
from hetrl.inputs.reward_function import LoadedReward, failure_named, find_reward_function, finite
from hetrl.verl.hook import LAUNCH_FOLDER_VARIABLE

_ROW = "hetrl_row"


def __getattr__(name: str) -> Callable[..., Any]:
    if ":" not in name:
        raise AttributeError(name)
    with _reported():
        reward = _load(name)

    def score(**given: Any) -> Any:
        with _reported():
            arguments, response = _arguments(reward, given), given["solution_str"]
            with failure_named(response):
                result = reward.function(**arguments)
            return _checked(result, response)

    async def score_async(**given: Any) -> Any:
        with _reported():
            arguments, response = _arguments(reward, given), given["solution_str"]
            with failure_named(response):
                result = await reward.function(**arguments)
            return _checked(result, response)

    return score_async if inspect.iscoroutinefunction(reward.function) else score


def launch_folder() -> Path:
    """The folder in which verl was started. Its actors work in the folders where Ray was."""
    return Path(os.environ.get(LAUNCH_FOLDER_VARIABLE, "")).absolute()


def packed_row(row: Mapping[str, Any], prompt_key: str) -> dict[str, bytes]:
    """Pickle a row for `extra_info`. As bytes, any column passes through verl's queue unchanged."""
    return {_ROW: pickle.dumps((row, prompt_key))}


def check_columns(name: str, columns: Collection[str]) -> None:
    if not _has_verls_form(reward := _load(name), columns):
        reward.check(columns)


def reported_failure() -> InputError | None:
    """The first failure of the reward function in any of this job's workers."""
    data = internal_kv._internal_kv_get(_failure_key())
    return pickle.loads(data) if data else None


@cache
def _load(name: str) -> LoadedReward:
    folder, _, module = name.rpartition("/")
    if name.rpartition(":")[0].endswith(".py") or not folder:
        return find_reward_function(name, [launch_folder()]).load()
    return find_reward_function(module, [Path(folder)]).load()


def _has_verls_form(reward: LoadedReward, columns: Collection[str]) -> bool:
    """Whether the function has verl's signature. For one that takes **kwargs, only the data can tell."""
    is_open = reward.takes_all and not reward.named.keys() & {"prompt", "response"}
    return "solution_str" in reward.named or (is_open and "reward_model" in columns)


def _arguments(reward: LoadedReward, given: dict[str, Any]) -> dict[str, Any]:
    """`given` are verl's own arguments, and any `reward_kwargs`."""
    extra = dict(given.get("extra_info") or {})
    row, prompt_key = pickle.loads(extra.pop(_ROW)) if _ROW in extra else (extra, "prompt")
    if _has_verls_form(reward, row):
        return given | {"extra_info": extra}
    named = {key: value for key, value in given.items() if key in reward.named}
    return reward.arguments(named | row, row.get(prompt_key), given["solution_str"])


def _checked(result: Any, response: str) -> Any:
    """Check that a reward is finite. verl also accepts a dict with a score and further metrics."""
    if isinstance(result, dict) and "score" in result:
        return result | {"score": finite(result["score"], response)}
    return finite(result, response)


@contextmanager
def _reported() -> Iterator[None]:
    """Publish a failure through Ray's key-value store, since verl only logs it."""
    try:
        yield
    except InputError as error:
        if ray.is_initialized():
            internal_kv._internal_kv_put(_failure_key(), pickle.dumps(error), overwrite=False)
        raise


def _failure_key() -> bytes:
    return f"hetrl-reward-failure-{ray.get_runtime_context().get_job_id()}".encode()
