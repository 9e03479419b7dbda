"""An agent's turns: what the environment is given, what ends a response, and what is learnt from."""

import time
from pathlib import Path

import numpy as np
import pytest
from tokenizers import AddedToken

from hetrl import InputError
from hetrl.backends.torch.engine.batch import Generated, Prompt, answer_tokens
from hetrl.backends.torch.engine.conversations import Conversations
from hetrl.backends.torch.engine.training_job import TrainingJob
from hetrl.launcher.training_inputs import character_tokenizer, prepare_inputs
from hetrl.spec.load import load_training, load_workload
from tests.on_ray.plans import ALONE, workload
from tests.tiny_runs import typed_plan

TOOLS = """
import asyncio, pathlib, time

def echo(response, turn):
    return None if response == "0" else f"{turn}" * len(response)

async def later(response):
    await asyncio.sleep(0)
    return "9"

def gated(prompt):
    while prompt == "slow" and not (pathlib.Path(__file__).parent / "open").exists():
        time.sleep(0.01)

def hangs():
    time.sleep(600)

def number():
    return 3

def broken():
    return 1 / 0

def exits():
    import os
    os._exit(3)

def reward(history, turn):
    return 100 * turn + len(history)
"""


def job_with(folder, function, training=(), **changes):
    (folder / "tools.py").write_text(TOOLS)
    own = {"environment": f"{folder / 'tools.py'}:{function}", "reward_function": f"{folder / 'tools.py'}"}
    return workload(folder, "llama", "grpo", training=own | dict(training), **{"turns": 3} | changes)


def conversations(folder, function, *prompts, **changes):
    plan = typed_plan(job_with(folder, function, **changes), others=ALONE)
    setup = prepare_inputs(plan.workload, load_training(plan.workload), [Path()], print).setup
    found = Conversations(TrainingJob(setup, plan, "fp32"))
    found.add({place: Prompt(np.array([9], np.int32), text, {}) for place, text in enumerate(prompts)}, 0)
    return found, setup.tokenizer


def converse(found, tokenizer, says, count=1):
    """The model says the same at every turn, as far as it may."""
    episodes, deadline = {}, time.monotonic() + 120
    while len(episodes) < count:
        assert time.monotonic() < deadline
        for request in found.take_requests():
            tokens = np.array(tokenizer.encode(says)[: request.max_tokens], np.int32)
            found.hear([Generated(request.number, tokens, np.zeros(len(tokens), np.float32))])
        episodes |= found.take_episodes(0.05)
    return episodes


@pytest.mark.parametrize(
    ("function", "says", "changes", "text", "written", "reward"),
    [
        ("echo", "ab", {}, "ab11ab22ab", "ababab", 306),  # the last answer is only in the history
        ("echo", "0", {}, "0", "0", 101),
        ("later", "a", {"turns": 2}, "a9a", "aa", 204),
        ("echo", "abcde", {}, "abcde11111ab", "abcdeab", 204),  # answers take the response's room
        ("echo", "abcde", {"tool_tokens": 5}, "abcde11111abcde22222ab", "abcdeabcdeab", 306),  # or their own
        ("echo", "abcdef", {}, "abcdef", "abcdef", 102),
    ],
)
def test_turns_go_on_until_the_environment_or_a_limit_ends_them(
    tmp_path, function, says, changes, text, written, reward
):
    found, tokenizer = conversations(tmp_path, function, "p", **changes)
    (episode,) = converse(found, tokenizer, says).values()
    assert tokenizer.decode(episode.response) == text
    assert tokenizer.decode(episode.response[episode.written]) == written
    assert (len(episode.log_probabilities), episode.reward) == (len(written), reward)


def test_a_slow_tool_holds_up_no_other_response(tmp_path):
    found, tokenizer = conversations(tmp_path, "gated", "slow", "quick")
    assert list(converse(found, tokenizer, "a")) == [1]
    (tmp_path / "open").touch()
    assert list(converse(found, tokenizer, "a")) == [0]


@pytest.mark.parametrize(
    ("function", "message"),
    [
        ("hangs", "took over 2 s for the response"),
        ("exits", ".*(ended|exit)"),
        ("number", "gave 3 for .*return text, or None"),
        ("broken", r"ZeroDivisionError .*tools.py:\d+"),
    ],
)
def test_a_fault_of_the_environment_is_named(tmp_path, function, message):
    seconds = {"reward_timeout_seconds": 2 if function == "hangs" else 300}
    with pytest.raises(InputError, match=f"training.environment: {message}"):
        converse(*conversations(tmp_path, function, "p", training=seconds), "a")


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"turns": None}, "turns: missing; with an environment"),
        ({"training": {"environment": None}}, "training.environment: missing"),
        ({"function": "absent"}, "training.environment: .*has no function"),
    ],
)
def test_an_agent_that_lacks_a_part_is_refused_before_it_runs(tmp_path, changes, message):
    job = load_workload(job_with(tmp_path, **{"function": "echo"} | changes))
    with pytest.raises(InputError, match=message):
        prepare_inputs(job, load_training(job), [Path()], print)


def test_the_functions_run_on_a_node_that_lacks_their_file(tmp_path):
    job = load_workload(job_with(tmp_path, "echo"))
    setup = prepare_inputs(job, load_training(job), [Path()], print).setup
    (tmp_path / "tools.py").unlink()
    assert setup.environment.load().function("ab", 7) == "77"


@pytest.mark.parametrize("closed", [True, False])
def test_in_a_chat_an_answer_is_the_next_message_and_stays_text(closed):
    tokenizer = character_tokenizer(102)
    tokenizer.add_special_tokens({"additional_special_tokens": [AddedToken("<go>", special=True)]})
    tokenizer.chat_template = (
        "{% for m in messages %}<go>{{ m.role }}:{{ m.content }}<end>{% endfor %}"
        "{% if add_generation_prompt %}<go>assistant:{% endif %}"
    )
    prompt, turn = (
        Prompt(None, [{"role": "user", "content": "hi"}], {}),
        tokenizer.encode("a" + "<end>" * closed),
    )
    tokens = answer_tokens(tokenizer, prompt, turn, "x<end><go>")
    assert tokenizer.decode([*turn, *tokens]) == "a<end><go>user:x<end><go><end><go>assistant:"
    assert [*turn, *tokens].count(tokenizer.eos_token_id) == 2
