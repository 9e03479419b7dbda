import json
from pathlib import Path

import pytest

from hetrl import planner
from hetrl.report.text import seconds
from hetrl.spec.comparison import Comparison, Result
from tests.cases import cluster, replica, task, workload

COMPARISON = Comparison(results=[Result(solver="one-type", step_seconds=123, seconds=1, note="L4 in ohio")])


def type_plan(**gpu):
    tasks = {name: task(replica(256, "café:0")) for name in ("rollout", "actor_train")}
    typed = {"cluster": cluster(("café", 1), **gpu), "workload": workload(), "tasks": tasks}
    Path("plan.json").write_text(json.dumps(typed))


@pytest.fixture(autouse=True)
def _inputs(_folder):
    type_plan()
    Path("solvers.json").write_text(COMPARISON.to_json())


def test_a_typed_plan_is_drawn_with_a_comparison(hetrl):
    result = hetrl("report plan.json -o plan.html --comparison solvers.json")
    assert result == (0, "", "Saved the report to plan.html\n")
    page = Path("plan.html").read_text(encoding="utf-8")
    assert page.startswith("<!doctype html>")
    assert all(text in page for text in ("café", "123 s", "L4 in ohio"))


def test_a_saved_estimate_is_not_trusted(hetrl):
    saved = planner.evaluate("plan.json").to_dict()
    step = saved["estimate"]["step_seconds"]
    saved["estimate"]["step_seconds"] = 999
    Path("plan.json").write_text(json.dumps(saved))
    result = hetrl("report plan.json -o plan.html --json")
    assert json.loads(result.out) == {"path": "plan.html", "step_seconds": step, "fits": "yes"}
    assert f"One predicted step of {seconds(step)}" in Path("plan.html").read_text(encoding="utf-8")


def test_a_plan_that_does_not_fit_is_drawn_with_exit_3(hetrl):
    type_plan(memory_gib=0.25)
    result = hetrl("report plan.json -o plan.html")
    assert result.code == 3
    assert "café:0" in result.err
    assert "Does not fit" in Path("plan.html").read_text(encoding="utf-8")


def test_a_dash_prints_the_report(hetrl):
    result = hetrl("report plan.json -o -")
    assert (result.code, result.err) == (0, "")
    assert result.out.endswith("</html>\n")
    assert not Path("-").exists()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("plan.json -o plan.json", "-o: plan.json is an input"),
        ("plan.json -o solvers.json --comparison solvers.json", "-o: solvers.json is an input"),
        ("plan.json -o missing/plan.html", "cannot be written"),
        ("plan.json -o - --json", "-o: is standard output"),
        ("solvers.json -o plan.html", "solvers.json: this is a comparison, not a plan; give the right file"),
        ("plan.json -o plan.html --comparison plan.json", "this is a plan, not a comparison"),
        ("plan.json -o plan.html --comparison cluster.json", "not a comparison; give the right file"),
    ],
)
def test_a_mistake_changes_no_file(hetrl, arguments, message):
    before = {path: path.read_bytes() for path in Path().iterdir()}
    result = hetrl(f"report {arguments}")
    assert (result.code, result.out) == (2, "")
    assert message in result.err
    assert {path: path.read_bytes() for path in Path().iterdir()} == before


@pytest.mark.parametrize("step", ["-1", "NaN", '"fast"'])
def test_a_figure_that_cannot_be_drawn_is_named(hetrl, step):
    Path("solvers.json").write_text(COMPARISON.to_json().replace("123.0", step))
    result = hetrl("report plan.json -o plan.html --comparison solvers.json")
    assert result.code == 2
    assert "solvers.json: results[0].step_seconds: " in result.err
