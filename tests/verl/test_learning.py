"""A workload's export learns what the torch engine would, and saves it."""

import pytest

import hetrl
from hetrl.backends.verl import keys
from hetrl.backends.verl.export import export
from hetrl.backends.verl.learning import learning_overrides
from hetrl.backends.verl.text.settings import Settings
from hetrl.errors import InputError
from hetrl.inputs.paths import search_folders
from hetrl.spec.load import load_workload
from hetrl.spec.training import Training
from tests.cases import TINY, cluster, workload

LOCATED = TINY | {"_name_or_path": "lab/tiny"}
FUNCTION = f"{keys.REWARD_FUNCTION}.name"


def learnt(folders=(), **changes):
    return learning_overrides(load_workload(workload(**{"actor": LOCATED} | changes)), folders)


def planned(**changes):
    job = workload(**{"actor": LOCATED} | changes)
    return hetrl.plan(cluster(("a", 2)), job, engine="verl-fsdp", evaluations=5)


def test_the_documented_defaults_replace_verls():
    assert learnt(algorithm="ppo").items() >= {
        "algorithm.lam": 0.95,
        "actor_rollout_ref.actor.optim.weight_decay": 0,
        "critic.optim.weight_decay": 0,
        "trainer.total_epochs": 1,
        "actor_rollout_ref.actor.clip_ratio_c": 1e9,
        "data.seed": 0,
        "actor_rollout_ref.rollout.seed": 0,
        "trainer.save_freq": 10,
    }.items()  # fmt: skip


def test_every_key_of_training_reaches_verl():
    assert Training.model_fields.keys() - keys.TRAINING.keys() == {
        "environment",
        "optimizer",
        "replan",
        "reward_function",
        "reward_timeout_seconds",
        "stall_timeout_seconds",
    }
    with pytest.raises(hetrl.InputError, match="reward_timeout_seconds: only the torch engine"):
        learnt(training={"reward_timeout_seconds": 5})
    found = learnt(training={"seed": 2**40 + 5, "gae_lambda": 1, "steps": 70})
    assert (found["data.seed"], found[f"{keys.ROLLOUT}.seed"]) == (2**40 + 5, 5)
    assert (found["algorithm.lam"], found[keys.STEPS], found[keys.EPOCHS]) == (1, 70, 70)


@pytest.mark.parametrize("role", ["actor", "critic", "reward"])
def test_a_model_with_no_weights_is_planned_for_but_not_exported(role):
    plan = planned(algorithm="ppo", **{role: TINY})
    with pytest.raises(
        InputError, match=rf"workload.{role}: is given by its keys.*give its hub id or folder"
    ):
        export(plan)


def test_relative_paths_start_from_the_plans_folder_or_else_the_working_one(tmp_path, monkeypatch):
    for name in ("plans/data.jsonl", "data.jsonl", "rewards.py", "plans/tiny/config.json"):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).touch()
    monkeypatch.chdir(tmp_path)
    training = {"data": "data.jsonl", "reward_function": "rewards.py"}
    plan = planned(actor=TINY | {"_name_or_path": "tiny"}, training=training)
    found = Settings.of(export(plan, search_folders("plans/plan.json")).overrides).final_values
    assert found[keys.TRAIN_FILES] == found["data.val_files"] == f"{tmp_path}/plans/data.jsonl"
    assert found[FUNCTION] == f"{tmp_path}/rewards.py:reward"
    assert found[f"{keys.MODEL}.path"] == f"{tmp_path}/plans/tiny"


def test_a_module_is_given_with_its_folder_unless_it_is_installed(tmp_path):
    (tmp_path / "lab").mkdir()
    (tmp_path / "lab/marks.py").touch()
    names = [learnt([tmp_path], training={"reward_function": f})[FUNCTION] for f in ("lab.marks:f", "other")]
    assert names == [f"{tmp_path}/lab.marks:f", "other:reward"]


def test_an_export_is_the_same_each_time_and_saves_in_a_folder_of_its_own(tmp_path):
    planned().save(path := tmp_path / "plan.json")
    first, again = (export(hetrl.evaluate(path), search_folders(str(path))) for _ in range(2))
    assert first.script == again.script
    ours = Settings.of(first.overrides).final_values
    other = Settings.of(export(planned(training={"seed": 1})).overrides).final_values
    assert ours[keys.SAVE_FOLDER] != other[keys.SAVE_FOLDER]
    assert (ours[keys.RESUME], "hf_model" in ours[keys.SAVE_CONTENTS]) == ("disable", True)
    assert "The torch engine would learn its built-in task, which verl lacks" in first.warnings[-1]
