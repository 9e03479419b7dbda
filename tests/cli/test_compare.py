import json

COMPARE = "compare cluster.json workload.json --evaluations 20 --gap 0.99"


def test_the_table_has_each_solver_and_says_that_it_predicts(hetrl):
    result = hetrl(COMPARE)
    assert result.code == 0
    assert [line.split()[0] for line in result.out.splitlines()[1:7]] == [
        "hybrid",
        "ilp",
        "grouped",
        "uniform",
        "split",
        "one-type",
    ]
    assert "predictions" in result.out
    assert "The optimal plan is the same as hybrid's." in result.out


def test_json_is_the_results_and_nothing_else(hetrl):
    result = hetrl(f"{COMPARE} --json")
    assert (result.code, result.err) == (0, "")
    assert all(
        entry.keys() >= {"solver", "step_seconds", "gap", "seconds"}
        for entry in json.loads(result.out)["results"]
    )


def test_a_bad_option_is_named_as_typed(hetrl):
    result = hetrl(f"{COMPARE} --time-limit 0")
    assert (result.code, result.out) == (2, "")
    assert "--time-limit" in result.err
