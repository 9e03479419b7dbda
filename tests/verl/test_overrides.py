import json
import shlex
from random import Random

import pytest

from hetrl.backends.verl.launch import Batching, Pool, Role
from hetrl.backends.verl.learning import foreign_workload
from hetrl.backends.verl.overrides import context_warnings, to_overrides
from hetrl.backends.verl.quoting import quoted
from hetrl.backends.verl.reading import read_launch
from tests.cases import TINY
from tests.verl.launches import ONE, launch, random_launch

FORMS = {
    "lines": "\n".join,
    "spaces": " ".join,
    "json": lambda words: json.dumps({"overrides": words, "env": {}}),
    "script": lambda words: shlex.join(["python", "-m", "verl.trainer.main_ppo", *words]),
}


@pytest.mark.parametrize("form", FORMS)
def test_overrides_read_back_as_the_launch(form, tmp_path):
    random, path = Random(form), tmp_path / "launch"
    for _ in range(30):
        written = random_launch(random)
        path.write_text(FORMS[form](to_overrides(written)), encoding="utf-8")
        reading = read_launch(str(path))
        assert reading.launch == written
        assert reading.notes.broken + reading.notes.refused + reading.notes.warnings == []


@pytest.mark.parametrize(
    ("text", "spelt"),
    [
        ("Qwen/Qwen3-8B", "Qwen/Qwen3-8B"),
        ("Null", "'Null'"),
        ("7", "'7'"),
        ("a, b", "'a, b'"),
        ("it's", r"'it\'s'"),
        ("a\\b\\", r"'a\b\\'"),
        ("${x}", r"'\${x}'"),
        (r"\${x}", r"'\\\${x}'"),
    ],
)
def test_text_is_quoted_for_hydra_and_omegaconf(text, spelt):
    assert quoted(text) == spelt


def test_a_rollout_pool_runs_one_step_ahead():
    overrides = to_overrides(launch(mode="async", pools={"rollout": Pool(2, 4)}, updates_per_step=8))
    assert {
        "trainer.v1.trainer_mode=separate_async",
        "trainer.v1.separate_async.parameter_sync_step=8",
        "trainer.v1.sampler.max_off_policy_threshold=2",
        "actor_rollout_ref.actor.ppo_mini_batch_size=32",
        "actor_rollout_ref.hybrid_engine=False",
        "+ray_kwargs.ray_init.runtime_env.env_vars.VERL_LOGGING_LEVEL=WARN",
    } <= set(overrides)


def test_verls_defaults_do_not_hold_a_run_up_or_cut_it_short():
    overrides = set(to_overrides(launch(training={"steps": 500})))
    assert {
        "trainer.val_before_train=False",
        "trainer.logger=[console]",
        "trainer.total_epochs=500",
    } <= overrides


@pytest.mark.parametrize(
    ("actor", "warns"),
    [
        ("Qwen3-8B", True),
        ("Qwen/Qwen3-30B-A3B-Instruct-2507", False),
        (TINY | {"max_position_embeddings": 2048}, True),
        (TINY | {"max_position_embeddings": 65536}, False),
        (TINY | {"max_position_embeddings": "long"}, False),
    ],
)
def test_lengths_over_a_known_context_are_warned_of(actor, warns):
    assert len(list(context_warnings(launch(actor=actor, response_tokens=50_000).workload))) == warns


def test_the_critics_micro_batch_goes_where_the_v1_trainer_reads_it():
    budget = Role(Batching(tokens=5000), Batching(tokens=5000))
    assert "+critic.ppo_infer_max_token_len_per_gpu=5000" in to_overrides(launch(others={"critic": budget}))
    assert "+critic.fsdp.use_dynamic_bsz=False" in to_overrides(launch(others={"critic": ONE}))


def test_only_uneven_stages_get_a_layout():
    def layouts(*layers):
        overrides = to_overrides(launch(role=ONE._replace(layers=layers), engine="verl-megatron"))
        return [word.partition("=")[2] for word in overrides if "layout" in word]

    assert layouts(18, 30) == ["'Et*18|t*30L'"]
    assert layouts(24, 24) == []


@pytest.mark.parametrize(
    ("actor", "path"), [("Qwen3-8B", "Qwen/Qwen3-8B"), (TINY | {"_name_or_path": "/my tiny/"}, "'/my tiny'")]
)
def test_a_model_is_named_by_its_location(actor, path):
    assert f"actor_rollout_ref.model.path={path}" in to_overrides(launch(actor=actor))


@pytest.mark.parametrize(
    ("changes", "found"),
    [
        ({"updates_per_step": 5}, {"updates_per_step": "use 4 or 8"}),
        ({"reference": "Qwen/Qwen3-4B"}, {"reference": "use `none`"}),
        ({"precision": "fp32"}, {"precision": "use bf16 or fp16"}),
        ({"reference": "Qwen2.5-14B", "precision": "fp16"}, {}),
    ],
)
def test_workloads_that_verl_cannot_run(changes, found):
    errors = list(foreign_workload(launch(**changes).workload))
    assert [error.field for error in errors] == list(found)
    assert all(error.problem.endswith(found[error.field]) for error in errors)
