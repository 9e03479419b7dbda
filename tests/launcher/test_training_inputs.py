"""Data, reward functions and models as users give them."""

import json

import pyarrow
import pyarrow.parquet
import pytest

from hetrl import InputError
from hetrl.launcher.training_inputs import character_tokenizer, prepare_inputs
from hetrl.spec.load import load_training, load_workload
from tests.tiny_runs import SIZES, save_model

ROWS = [{"prompt": "12", "answer": "a"}, {"prompt": "345", "answer": "b"}, {"prompt": "6", "answer": "c"}]
LINES = "".join(json.dumps(row) + "\n" for row in ROWS)
REWARD = "def reward(response, answer):\n    return response == answer\n"


@pytest.fixture
def inputs(tmp_path):
    def prepared(data=LINES, code=REWARD, told=None, training=(), **changes):
        if data is not None:
            (tmp_path / "data").write_bytes(data if isinstance(data, bytes) else data.encode())
        (tmp_path / "rewards.py").write_text(code)
        sizes = {"prompts_per_step": 2, "responses_per_prompt": 2, "prompt_tokens": 8, "response_tokens": 4}
        given = {"data": "data", "reward_function": "rewards.py"} | dict(training)
        workload = load_workload({"algorithm": "grpo", "actor": SIZES, "training": given} | sizes | changes)
        return prepare_inputs(
            workload, load_training(workload), [tmp_path], ([] if told is None else told).append
        )

    return prepared


@pytest.mark.parametrize(
    "data",
    [
        LINES,
        LINES.encode("utf-8-sig"),
        LINES.encode("utf-16"),
        LINES.replace("\n", "\r\n\r\n"),
        LINES.strip(),
    ],
)
def test_json_lines_are_read_however_they_were_saved(inputs, data):
    assert [prompt.row for prompt in inputs(data).prompts.usable] == ROWS


def test_chats_in_parquet_go_through_the_template(inputs, tmp_path):
    rows = [{"prompt": [{"role": "user", "content": "12"}], "answer": "a"}]
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), tmp_path / "data")
    actor, tokenizer = save_model(tmp_path / "actor", "llama"), character_tokenizer(37)
    with pytest.raises(InputError, match=r"row 1: .* no chat template"):
        inputs(None, actor=actor)
    tokenizer.chat_template = "q{{ messages[0].content }}{% if add_generation_prompt %}a{% endif %}"
    tokenizer.save_pretrained(actor)
    assert inputs(None, actor=actor).prompts.usable[0].tokens.tolist() == tokenizer.encode("q12a")


def test_every_prompt_comes_once_in_each_pass_over_the_data(inputs):
    prompts = inputs().prompts
    seen = [prompt.content for number in range(1, 16) for prompt in prompts.of_step(number)]
    passes = [tuple(seen[start : start + 3]) for start in range(0, 30, 3)]
    assert {tuple(sorted(each)) for each in passes} == {("12", "345", "6")}
    assert len(set(passes)) > 1
    assert [prompt.content for prompt in inputs().prompts.of_step(9)] == seen[16:18]


def test_long_prompts_are_left_out_with_a_word(inputs):
    assert len(inputs(told=(told := []), prompt_tokens=2).prompts.usable) == 2
    assert "Prompts over 2 tokens are left out: 1 of them." in told


def test_a_reward_function_gets_what_it_names(inputs):
    found = inputs(code="def reward(prompt, extra=10, **rest):\n    return extra + len(prompt) + len(rest)\n")
    assert found.setup.reward_function.load()(found.prompts.usable[1], "x") == 10 + 3 + 2


@pytest.mark.parametrize(
    ("body", "words"),
    [
        ("1 / 0", r"ZeroDivisionError .*rewards.py:2"),
        ("None", "gave an empty value"),
        ("float('nan')", "finite"),
    ],
)
def test_a_reward_function_that_fails_is_named_with_the_response(inputs, body, words):
    found = inputs(code=f"def reward(response):\n    return {body}\n")
    with pytest.raises(InputError, match=words) as caught:
        found.setup.reward_function.load()(found.prompts.usable[0], "the text")
    assert "'the text'" in str(caught.value)


@pytest.mark.parametrize(
    ("given", "words"),
    [
        ({"data": None}, "cannot be read"),
        ({"data": ""}, "has no prompts"),
        ({"data": LINES + '{"prompt": '}, "line 4: is not JSON"),
        ({"data": "[1]"}, "line 1: expected an object"),
        ({"data": b'{"prompt": "\xe9t\xe9"}'}, "line 1: is not UTF-8"),
        ({"data": '{"question": "1"}'}, "has no 'prompt', only .*question"),
        ({"data": '{"prompt": 5}'}, "expected text"),
        ({"data": '{"prompt": ""}'}, "is empty"),
        ({"data": '{"prompt": "\\ud800"}'}, "surrogate"),
        ({"data": '{"prompt": "123456789"}'}, "no prompt of at most 8 tokens"),
        ({"data": b"PAR1 and no more"}, "not a whole Parquet file"),
        ({"data": LINES + '{"prompt": "1"}'}, "needs 'answer', which not every row has"),
        ({"code": "def reward(:"}, "cannot be loaded: SyntaxError"),
        ({"code": "score = 1"}, "has no function 'reward'"),
        ({"training": {"reward_function": None}}, "reward_function: missing"),
        ({"training": {"reward_function": "a b:c"}}, "expected FILE.py:NAME"),
        ({"training": {"lerning_rate": 1}}, "training.lerning_rate: unknown key.*'learning_rate'"),
        ({"reward": SIZES}, "beside a reward model"),
        ({"reference": SIZES | {"vocab_size": 20}}, "reference: it cannot read the actor's tokens"),
    ],
)
def test_a_mistake_is_named_before_anything_is_reserved(inputs, given, words):
    with pytest.raises(InputError, match=words):
        inputs(**given)


def test_a_folder_must_have_what_its_part_needs(inputs, tmp_path):
    actor = save_model(tmp_path / "actor", "llama")
    with pytest.raises(InputError, match=r"reward: .* has no score.weight"):
        inputs(actor=actor, reward=actor)
    (tmp_path / "actor" / "tokenizer.json").unlink()
    with pytest.raises(InputError, match="has no tokenizer"):
        inputs(actor=actor)
    (tmp_path / "actor" / "model.safetensors").unlink()
    with pytest.raises(InputError, match="its weights cannot be read"):
        inputs(actor=actor)
