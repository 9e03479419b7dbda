"""`plan --engine verl`, `export` and `check`, one after another."""

import json
from pathlib import Path

import pytest
from pytest import approx


@pytest.fixture
def planned(hetrl):
    result = hetrl("plan cluster.json workload.json --engine verl --evaluations 9 -o plan.json --json")
    assert result.code == 0
    return json.loads(result.out)


def test_an_export_is_checked_in_both_of_its_forms(hetrl, planned):
    script, data = hetrl("export plan.json --to verl").out, hetrl("export plan.json --to verl --json").out
    assert json.loads(data).keys() == {"overrides", "env"}
    Path("launch.sh").write_text(script)
    Path("export.json").write_text(data)
    Path("sizes.txt").write_text("\n".join(o for o in json.loads(data)["overrides"] if "env_vars" not in o))
    checked = json.loads(hetrl("check cluster.json --verl sizes.txt --placement export.json --json").out)
    assert checked["estimate"]["step_seconds"] == approx(planned["estimate"]["step_seconds"])
    shown = hetrl("check cluster.json --verl launch.sh --mean-response 100 -o checked.json")
    assert shown.code == 0
    assert shown.out.index("fit in every phase") < shown.out.index("Peak GiB")
    assert json.loads(hetrl("evaluate checked.json --json").out)["workload"]["response_tokens"]["mean"] == 100


@pytest.mark.parametrize(
    ("override", "words"),
    [
        ("trainer.nnodes=9", "will not start"),
        ("actor_rollout_ref.rollout.gpu_memory_utilization=1", "out of memory"),
    ],
)
def test_a_launch_that_will_not_start_or_fit_is_exit_3(hetrl, planned, override, words):
    overrides = json.loads(hetrl("export plan.json --to verl --json").out)["overrides"]
    Path("launch.txt").write_text("\n".join([*overrides, override]))
    result = hetrl("check cluster.json --verl launch.txt")
    assert result.code == 3
    assert words in result.err


@pytest.mark.parametrize(
    ("command", "words"),
    [
        ("export torch.json --to verl", "torch.json: tasks"),
        ("export torch.json --to trl", "--to"),
        ("check cluster.json --verl missing.sh", "missing.sh"),
        ("check cluster.json --verl workload.json --mean-prompt none", "--mean-prompt"),
        ("check cluster.json --verl workload.json --placement cluster.json", "has no HETRL_PLACEMENT"),
    ],
)
def test_a_mistake_is_exit_2(hetrl, command, words):
    hetrl("plan cluster.json workload.json --evaluations 5 -o torch.json")
    result = hetrl(command)
    assert (result.code, result.out) == (2, "")
    assert words in result.err
