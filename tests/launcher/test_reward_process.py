"""A reward function may use signals, and can neither hang nor crash the worker that calls it."""

from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import psutil
import pytest

import hetrl
from hetrl.inputs.reward_function import find_reward_function
from hetrl.inputs.reward_process import RewardProcess

PROMPT = SimpleNamespace(content="1 + 1", row={"bonus": 2})
REWARDS = """
import os, pathlib, re, signal

def guarded(response, bonus):
    try:
        signal.signal(signal.SIGALRM, lambda *_: None)
    except ValueError:
        return 0
    return bonus + len(response)

calls = []

def counting():
    calls.append(1)
    return len(calls)

def stuck():
    pathlib.Path(__file__).with_name("pid").write_text(str(os.getpid()))
    re.match("(a+)+b", "a" * 99)

def crashing():
    os._exit(7)

def raising():
    raise TimeoutError("its own")
"""


@pytest.fixture
def reward(tmp_path):
    (tmp_path / "rewards.py").write_text(REWARDS)
    return lambda name, seconds=300: RewardProcess(
        find_reward_function(f"rewards.py:{name}", [tmp_path]), seconds
    )


def test_it_may_use_signals_whichever_thread_calls_it(reward):
    with ThreadPoolExecutor(1) as thread:
        assert thread.submit(reward("guarded"), PROMPT, "abc").result() == 5


def test_it_keeps_its_state_between_responses(reward):
    counting = reward("counting")
    assert [counting(PROMPT, "") for _ in range(3)] == [1, 2, 3]


def test_one_that_hangs_is_ended_and_the_response_named(reward, tmp_path):
    with pytest.raises(
        hetrl.InputError, match=r"took over 3 s for the response 'aaa'.*reward_timeout_seconds"
    ):
        reward("stuck", 3)(PROMPT, "aaa")
    assert not psutil.pid_exists(int((tmp_path / "pid").read_text()))


@pytest.mark.parametrize(
    ("name", "cause"), [("crashing", "exit code 7"), ("raising", r"TimeoutError \(its own\) at .*rewards.py")]
)
def test_a_failure_is_named_with_its_response(reward, name, cause):
    with pytest.raises(hetrl.InputError, match=f"{cause}.*for the response 'abc'"):
        reward(name)(PROMPT, "abc")
