"""Solvers side by side."""

import pytest
from pytest import approx

import hetrl
from tests.cases import cluster, link, workload
from tiny_cases import tiny_case

NODES = [
    {"name": "fast", "gpu": "H100-SXM", "gpus": 2, "region": "x", "price_per_hour": 8},
    {"name": "both", "gpu": ["L4", "H100-SXM", "L4"], "region": "y", "price_per_hour": 5},
]
MIXED = {"nodes": NODES, "links": [link("x", "y", 1)]}
JOB = workload(actor="Qwen/Qwen3-0.6B", prompts_per_step=1024)
QUICK = {"evaluations": 30, "gap": 0.99}  # the quick bound proves that gap, so ilp ends at once


def results(*specs, **options):
    return {result.solver: result for result in hetrl.compare(*specs, **QUICK | options).results}


def test_each_result_is_what_plan_gives():
    found = results(MIXED, JOB, seed=3)
    assert list(found) == ["hybrid", "ilp", "grouped", "uniform", "split", "one-type"]
    for solver in list(found)[:5]:
        plan = hetrl.plan(MIXED, JOB, solver=solver, seed=3, **QUICK)
        assert (found[solver].step_seconds, found[solver].gap) == (
            plan.estimate.step_seconds,
            plan.search.gap,
        )
        assert found[solver].gain_over_uniform == found["uniform"].step_seconds / plan.estimate.step_seconds


def test_one_type_is_the_best_part_of_the_cluster_alone():
    found, alone = (
        results(MIXED, JOB)["one-type"],
        hetrl.plan({"nodes": NODES[:1]}, JOB, evaluations=30).estimate,
    )
    assert (found.step_seconds, found.price_per_step) == (alone.step_seconds, alone.price_per_step)
    assert found.note == "H100-SXM in x"


def test_a_solver_with_no_plan_says_why():
    nodes = [{"name": gpu, "gpu": gpu, "gpus": 1, "host_memory_gib": 512} for gpu in ("L4", "A10", "A30")]
    found = results({"nodes": nodes}, workload(actor="Qwen/Qwen3-14B"))
    assert found["hybrid"].step_seconds
    for solver in ("split", "one-type"):
        assert (found[solver].step_seconds, found[solver].gap) == (None, None)
        assert found[solver].note


def test_a_job_that_nothing_fits_is_refused_with_a_remedy():
    with pytest.raises(hetrl.NoFitError, match="smallest change"):
        results(cluster(("a", 1)), workload(actor="Qwen/Qwen3-32B"))


def test_an_interrupt_keeps_the_results_so_far():
    def interrupt(progress):
        if progress.phase == "hybrid":
            raise KeyboardInterrupt

    hybrid, *others = results(MIXED, JOB, progress=interrupt).values()
    assert (bool(hybrid.step_seconds), hybrid.note) == (True, "interrupted")
    assert [result.step_seconds for result in others] == [None] * 5


def test_the_exact_solvers_bound_gives_every_row_its_gap():
    comparison = hetrl.compare(*tiny_case(1), evaluations=1, gap=0)
    found = {result.solver: result for result in comparison.results if result.step_seconds}
    best = found["ilp"].step_seconds
    assert all(result.gap == approx(1 - best / result.step_seconds, abs=1e-5) for result in found.values())

    difference = comparison.difference
    assert difference.optimal
    assert (
        difference.saving
        == approx(1 - best / found["hybrid"].step_seconds)
        == approx(difference.most_saving, abs=1e-5)
    )
    assert difference.saving > 0
    assert difference.beyond_error == (difference.saving > found["hybrid"].likely_error)
    assert any("in place of" in change for change in difference.changes)


def test_like_plans_have_no_differences():
    difference = hetrl.compare(MIXED, JOB, **QUICK).difference
    assert (difference.saving, difference.beyond_error, difference.changes) == (0, False, ())
