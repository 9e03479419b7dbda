import json
import shutil
from pathlib import Path

import pytest
from pytest import approx

from hetrl import InputError
from hetrl.backends.torch.engine.step_report import StepReport
from hetrl.launcher.run_folder import RunFolder, Trace
from hetrl.profiler.log_comparison import compare_with_logs
from hetrl.spec.load import load_plan, load_training
from hetrl.spec.metrics import read_metrics

VERSION_1 = Path(__file__).parents[1] / "fixtures" / "run-v1"


@pytest.fixture
def path(tmp_path):
    return shutil.copytree(VERSION_1, tmp_path / "run")


def folder_at(path, **training):
    workload = load_plan(VERSION_1 / "applied-plan.json").workload
    return RunFolder(path, workload, load_training(workload).model_copy(update=training))


def test_steps_after_the_checkpoint_are_forgotten_even_if_cut_off(path):
    folder, (_, last) = folder_at(path), read_metrics(path)
    folder.add(last.model_copy(update={"step": 3}))
    with (path / "metrics.jsonl").open("a") as file:
        file.write('{"step": 4, "rew')
    folder.rewind()
    assert (path / "metrics.jsonl").read_text() == (VERSION_1 / "metrics.jsonl").read_text()


def test_a_checkpoint_counts_only_once_it_is_whole_and_two_are_kept(path):
    with (folder := folder_at(path)).opened():
        with pytest.raises(KeyboardInterrupt), folder.new_checkpoint(3):
            raise KeyboardInterrupt
        assert folder.steps_saved == 2
        for step in (3, 1_000_000):
            with folder.new_checkpoint(step):
                assert folder.steps_saved < step
    assert sorted(each.name for each in path.glob("checkpoints/*")) == ["step-000003", "step-1000000"]


def test_another_job_is_refused_and_another_learning_rate_is_not(path):
    assert folder_at(path, learning_rate=0.5).steps_saved == 2
    with pytest.raises(InputError, match=r"whose training.seed is 0, not 1"):
        folder_at(path, seed=1)


def test_a_run_does_not_resume_on_data_that_has_changed(tmp_path):
    (data := tmp_path / "rows.jsonl").write_text("one")
    with (folder := folder_at(tmp_path / "run", data=str(data))).opened(), folder.new_checkpoint(1):
        pass
    assert folder_at(folder.path, data=str(data)).steps_saved == 1
    data.write_text("two")
    with pytest.raises(InputError, match="the data have changed"):
        folder_at(folder.path, data=str(data))


def test_a_new_model_replaces_only_what_the_run_wrote(path):
    for name in ("first.safetensors", "second.safetensors"):
        with (folder := folder_at(path)).opened():
            with folder.new_model() as temporary:
                (temporary / name).write_text("weights")
            (path / "model/README.md").touch()
            (path / "scratch/notes").touch()
    left = sorted(each.name for each in (*path.glob("model/*"), *path.glob("scratch/*")))
    assert left == ["README.md", "notes", "second.safetensors"]


def test_what_is_not_ours_to_replace_is_refused(path):
    with folder_at(path).opened(), pytest.raises(InputError, match="another run"), folder_at(path).opened():
        pass
    (path / "run.json").write_text('{"format_version": 2}')
    with pytest.raises(InputError, match="upgrade HetRL"):
        folder_at(path)
    (path / "run.json").unlink()
    with pytest.raises(InputError, match="is not a run"):
        folder_at(path)


def test_a_torn_trace_is_mended_on_resuming(tmp_path):
    trace, reports = (
        Trace(path := tmp_path / "trace.json", 0),
        {'n"ode:1': StepReport({"rollout": (0.5, 2)}, {}, None)},
    )
    for step in (1, 2, 3):
        trace.add(step, 4.0, reports)
    path.write_bytes(path.read_bytes()[:-20])
    Trace(path, 1).add(2, 4.0, reports)
    events = [event for event in json.loads(path.read_text())["traceEvents"] if event["ph"] == "X"]
    assert [(e["args"]["step"], e["ts"], e["dur"]) for e in events] == [(1, 5e5, 15e5), (2, 25e5, 15e5)]


def test_calibration_reads_a_run_of_its_own_plan_and_no_other(path):
    plan, (_, measured) = load_plan(path / "applied-plan.json"), read_metrics(path)
    found = compare_with_logs(plan, [str(path)])
    corrected = {row.name: row.corrected for row in found.phases if row.name != "weight_move"}
    assert corrected == approx(measured.task_seconds, rel=0.01)
    assert (found.used, found.left_out) == (1, {"for warm-up": 1})
    assert "on CPUs" in found.warnings[0]
    other = plan.to_dict()
    other["tasks"]["rollout"]["replicas"][0]["micro_batch"] = 1
    with pytest.raises(InputError, match="give the plan that ran"):
        compare_with_logs(load_plan(other), [str(path)])
