import json
from pathlib import Path

import pytest

from hetrl import planner
from hetrl.catalog import example
from hetrl.spec.load import load_plan

PLAN = "plan cluster.json workload.json --evaluations 50"


def edit(path, **changes):
    Path(path).write_text(json.dumps(json.loads(Path(path).read_text()) | changes))


def test_the_example_shows_a_prediction_and_where_its_files_are(hetrl):
    result = hetrl("plan --example --evaluations 50")
    assert result.code == 0
    for words in ("Predicted step", "rollout", "actor_train", "Timeline", "Memory", "Bottleneck", "Assumed"):
        assert words in result.out
    assert str(example.CLUSTER) in result.err


def test_json_is_the_saved_plan_and_nothing_else(hetrl):
    result = hetrl(f"{PLAN} --solver grouped --seed 7 --json -o plan.json")
    assert (result.code, result.err) == (0, "")
    assert result.out == Path("plan.json").read_text(encoding="utf-8")
    search = load_plan("plan.json").search
    assert (search.solver, search.seed) == ("grouped", 7)
    assert search.evaluations <= 50


def test_the_cost_objective_needs_prices_and_then_reports_its_gap_in_price(hetrl):
    refused = hetrl(f"{PLAN} --objective cost")
    assert (refused.code, refused.out) == (2, "")
    assert "cluster.json: nodes[0].price_per_hour: missing" in refused.err
    nodes = json.loads(Path("cluster.json").read_text())["nodes"]
    edit("cluster.json", nodes=[node | {"price_per_hour": 5} for node in nodes])
    assert "in price" in hetrl(f"{PLAN} --objective cost").out
    assert hetrl(f"{PLAN} --objective cost --max-step-seconds 0.001").code == 3


def test_planning_again_in_place_shows_what_moved(hetrl):
    hetrl(f"{PLAN} -o plan.json")
    edit("cluster.json", nodes=json.loads(Path("cluster.json").read_text())["nodes"][1:])
    result = hetrl(f"{PLAN} --from plan.json -o plan.json")
    assert result.code == 0
    assert "Moved" in result.out
    assert load_plan("plan.json").search.moved[0] == "Gone: café."
    missing = hetrl(f"{PLAN} --from nowhere.json")
    assert (missing.code, "nowhere.json" in missing.err) == (2, True)


@pytest.mark.parametrize(
    "option",
    [
        "--solver best",
        "--engine jax",
        "--time-limit 0",
        "--time-limit nan",
        "--evaluations -1",
        "--seed x",
        "--objective money",
        "--max-step-seconds 0",
    ],
)
def test_a_bad_option_is_named_as_typed(hetrl, option):
    result = hetrl(f"{PLAN} {option} --json")
    assert (result.code, result.out) == (2, "")
    assert all(word in result.err for word in option.split())


@pytest.mark.parametrize(
    ("command", "words"),
    [
        ("plan", "--example"),
        ("plan cluster.json", "WORKLOAD is missing"),
        ("plan cluster.json workload.json --example", "--example: takes no files"),
        ("plan workload.json cluster.json", "the cluster comes first"),
        ("plan absent.yaml workload.json", "absent.yaml: cannot be read"),
    ],
)
def test_a_mistake_in_the_files_named_is_exit_2(hetrl, command, words):
    result = hetrl(command)
    assert (result.code, result.out) == (2, "")
    assert words in result.err


def test_a_mistake_that_the_planner_finds_names_the_file(hetrl):
    edit("cluster.json", nodes=[{"name": "old", "gpu": "T4", "gpus": 2}])
    result = hetrl(PLAN)
    assert result.code == 2
    assert "workload.json: precision" in result.err


def test_nothing_fitting_is_exit_3_and_writes_no_file(hetrl):
    edit("cluster.json", nodes=[{"name": "small", "gpu": "L4", "gpus": 1}])
    edit("workload.json", actor="Qwen/Qwen3-32B")
    result = hetrl(f"{PLAN} --json -o plan.json")
    assert (result.code, result.out) == (3, "")
    assert "GiB" in result.err
    assert not Path("plan.json").exists()


@pytest.mark.parametrize("path", ["absent/plan.json", ".", "new/", "-", "./workload.json", "link", "x" * 300])
def test_a_bad_destination_is_refused_before_the_search(hetrl, monkeypatch, path):
    monkeypatch.setattr(planner, "plan", lambda *_, **__: pytest.fail("the search started"))
    Path("link").symlink_to("cluster.json")
    result = hetrl(f"{PLAN} -o {path}")
    assert result.code == 2
    assert result.err.startswith("Error: -o: ")
    assert sorted(file.name for file in Path().iterdir()) == ["cluster.json", "link", "workload.json"]


def test_ctrl_c_before_any_plan_is_exit_130(hetrl, monkeypatch):
    def interrupted(*_, **__):
        raise KeyboardInterrupt

    monkeypatch.setattr(planner, "plan", interrupted)
    assert hetrl(f"{PLAN} --json")[:2] == (130, "")


def test_an_error_carries_no_terminal_escape(hetrl):
    result = hetrl("plan \x1b[2J --example")
    assert result.code == 2
    assert "\x1b" not in result.err
