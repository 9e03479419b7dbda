"""The documented data and reward functions, and verl's own, under verl's real classes."""

import json
from pathlib import Path

import pyarrow
import pytest
from pyarrow import parquet

from hetrl.backends.verl.learning import learning_overrides, own_folder_overrides
from hetrl.backends.verl.quoting import spelt
from hetrl.spec.load import load_workload
from hetrl.verl.hook import pinning_variables
from hetrl.verl.placement import Group
from tests.cases import workload
from tests.verl.real import answer, needs_verl, run
from tests.verl.task import write_model

pytestmark = needs_verl

CHAT = [{"role": "user", "content": "a?"}]
TEXTS = [{"prompt": text, "answer": text[0], "uid": [[1], []]} for text in ("1?", "3?", "2?", "1" * 9)]
VERLS = [
    {
        "prompt": CHAT,
        "data_source": "lab",
        "reward_model": {"ground_truth": truth},
        "extra_info": {"worth": 3},
    }
    for truth in ("12", "4")
]
REWARDS = """
from marks import MARK

def reward(response, answer):
    return answer in response

def chatty(prompt, **rest):
    return MARK + len(prompt) + len(rest)

def compute_score(data_source, solution_str, ground_truth, extra_info=None):
    assert data_source == "lab" and "hetrl_row" not in extra_info
    return {"score": extra_info["worth"] * (solution_str == ground_truth)}

def wrapped(*arguments, **keywords):
    return compute_score(*arguments, **keywords)

async def later(solution_str, ground_truth, **_):
    return solution_str == ground_truth

def failing(response):
    return 1 / 0
"""
# The file, the function, the rest of `training`, and each prompt as the model gets it with its reward.
WORKING = {
    "text": ("texts", "rewards.py", {}, [["1?", 1], ["3?", 0], ["2?", 1]]),
    "module": ("texts", "rewards:reward", {"steps": 9}, [["1?", 1], ["3?", 0], ["2?", 1]]),
    "chat under a batch": ("chat.parquet", "rewards.py:chatty", {"prompt_key": "q"}, [["a?:", 13]] * 2),
    "mixed": ("mixed.jsonl", "rewards.py", {}, [["1?", 1], ["a?:", 0]]),
    "verl's form": ("verls.parquet", "rewards.py:compute_score", {}, [["a?:", 3], ["a?:", 0]]),
    "wrapped": ("verls.parquet", "rewards.py:wrapped", {}, [["a?:", 3], ["a?:", 0]]),
    "coroutine": ("verls.parquet", "rewards.py:later", {}, [["a?:", 1], ["a?:", 0]]),
    "verl's data": ("verls.parquet", "rewards.py:chatty", {}, [["a?:", 15]] * 2),
}
FAILING = {
    "column": ("verls.parquet", "rewards.py", {}, "reward needs 'answer'"),
    "raises": ("texts", "rewards.py:failing", {}, "ZeroDivisionError (division by zero) at"),
    "no function": ("texts", None, {}, "training.reward_function: missing"),
    "no file": ("absent", "rewards.py", {}, "cannot be read"),
    "key": ("texts", "rewards.py", {"prompt_key": "q"}, "line 1: has no 'q'"),
}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("adapters")
    write_model(folder / "tiny")
    (folder / "rewards.py").write_text(REWARDS)
    (folder / "marks.py").write_text("MARK = 10")
    for name, rows in {"texts": TEXTS, "mixed.jsonl": [TEXTS[0], {"prompt": CHAT, "answer": "4"}]}.items():
        (folder / name).write_text("\n".join(map(json.dumps, rows)))
    for name, rows in {"chat.parquet": [{"q": CHAT}], "verls.parquet": VERLS}.items():
        parquet.write_table(pyarrow.Table.from_pylist(rows), folder / name)
    return folder


@pytest.fixture(scope="module")
def outcomes(folder):
    cases = {}
    for case, (data, function, more, _) in (WORKING | FAILING).items():
        training = {"data": data, "reward_function": function} | more
        job = workload(actor=str(folder / "tiny"), prompts_per_step=2, prompt_tokens=8, training=training)
        settings = learning_overrides(load_workload(job), [folder])
        overrides = [f"{key}={spelt(value)}" for key, value in settings.items()]
        cases[case] = [*overrides, *own_folder_overrides(overrides), "actor_rollout_ref.rollout.name=vllm"]
        cases[case].append("reward.reward_model.rollout.name=vllm")
    (folder / "cases.json").write_text(json.dumps(cases))
    return answer("adapters.py", folder, folder / "cases.json", HF_HOME=str(folder / "cache"))


@pytest.mark.parametrize("case", WORKING)
def test_verl_gets_each_prompt_and_its_reward(case, outcomes):
    assert outcomes[case].get("episodes") == WORKING[case][-1], outcomes[case]


@pytest.mark.parametrize("case", FAILING)
def test_a_mistake_is_named_as_on_the_torch_engine(case, outcomes):
    assert outcomes[case]["error"].startswith("InputError")
    assert FAILING[case][-1] in outcomes[case]["error"]


@pytest.mark.parametrize(("case", "steps"), [("text", 2), ("chat under a batch", 1), ("module", 9)])
def test_one_pass_has_every_prompt_and_epochs_do_not_cut_steps_short(case, steps, outcomes):
    assert (outcomes[case]["steps"], outcomes[case]["epochs"]) == (steps, steps)


def test_a_failed_group_ends_the_run_in_either_mode_unless_a_checkpoint_held_it(folder):
    restored, unknown, *raised = answer("failures.py", folder, f"{folder}/rewards.py:failing")
    assert (restored, "a rollout or its reward failed" in unknown) == ("sampled", True)
    assert len(raised) == 2
    assert all("ZeroDivisionError" in each and "rewards.py:21" in each for each in raised)


def test_each_start_saves_in_a_new_folder_under_the_one_that_it_was_started_in(outcomes):
    assert outcomes["text"]["folder"] != outcomes["mixed"]["folder"]  # with no pinning
    program = """
import os, sys, ray
ray.init = lambda runtime_env: os.environ.update(runtime_env["env_vars"])
import verl
from omegaconf import OmegaConf
ray.init(runtime_env={"env_vars": {"HETRL_PLACEMENT": os.environ["HETRL_PLACEMENT"]}})
print(OmegaConf.from_dotlist(sys.argv[1:]).trainer.default_local_dir)
"""
    variables = pinning_variables({"trainer": (Group("a", (0,)),)})
    starts = [run("-c", program, *own_folder_overrides([]), **variables) for _ in range(2)]
    first, second = (Path(start.stdout.splitlines()[-1]) for start in starts)
    assert first != second
    assert first.parents[1] == second.parents[1] == Path.cwd() / "checkpoints"
