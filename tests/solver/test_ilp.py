"""The exact solver: its plans, its proofs, and what it says when it has neither."""

import copy
from functools import cache

import pytest
from pytest import approx

import hetrl
from brute_force import optimum
from hetrl.cost.constants import SAFE_MEMORY_SHARE
from hetrl.solver.budget import Budget
from hetrl.solver.classes import Classes
from hetrl.solver.ilp.counted import Counted, Tables
from hetrl.solver.ilp.kinds import Kinds
from hetrl.solver.ilp.links import charge_links
from hetrl.solver.ilp.programme import Programme
from hetrl.solver.job import read_job
from tests.cases import TINY, cluster, link, random_case, workload
from tests.cost.figures import SLOW_ARITHMETIC
from tiny_cases import tiny_case

QUICK_CASES = [1, 4, 6, 7, 10, 11, 13, 79, 80, 116]
TWO_REGIONS = cluster(("a", 2, {"region": "x"}), ("b", 2, {"region": "y"}), links=[link("x", "y", 0.1)])
LARGE = "profiles/clusters/mixed-8.yaml", "profiles/workloads/qwen3-4b-ppo-async.yaml"


@cache
def exact(seed, **options):
    return hetrl.plan(
        *tiny_case(seed), solver="ilp", gap=0, warm_start=False, time_limit_seconds=900, **options
    )


def counted_bound(specs, horizon):
    evaluator, budget = read_job(*specs), Budget()
    kinds = Kinds(evaluator.topology, Classes(evaluator.topology).all)
    counted = Counted(
        Programme("highs", budget), Tables(evaluator, kinds, SAFE_MEMORY_SHARE, horizon, budget)
    )
    charge_links(counted)
    assert counted.programme.solve(counted.timetable.step, gap=0.03)
    return horizon * counted.programme.bound


@pytest.mark.parametrize("seed", QUICK_CASES)
def test_with_no_gap_and_no_warm_start_it_equals_the_enumeration(seed):
    plan, best = exact(seed), optimum(*tiny_case(seed)).estimate
    assert (plan.search.status, plan.search.stopped, plan.estimate.fits) == ("optimal", "proven", best.fits)
    assert plan.estimate.step_seconds == approx(best.step_seconds, rel=1e-6)
    assert plan.search.lower_bound_seconds == approx(best.step_seconds, rel=1e-5)
    assert hetrl.evaluate(plan.to_dict()).estimate.step_seconds == approx(best.step_seconds, rel=1e-6)


@pytest.mark.parametrize("seed", QUICK_CASES)
def test_the_counting_programme_is_never_over_the_optimum(seed):
    best = exact(seed).estimate.step_seconds
    assert counted_bound(tiny_case(seed), 1.3 * best) <= best * (1 + 1e-9)


@pytest.mark.parametrize("seed", [1, 3])
def test_nor_over_a_search_on_a_larger_cluster(seed):
    plan = hetrl.plan(*random_case(seed), evaluations=200)
    step = plan.estimate.step_seconds
    assert 0.98 * plan.search.lower_bound_seconds < counted_bound(random_case(seed), 1.3 * step) <= step


def test_the_bound_counts_a_slow_link():
    near = copy.deepcopy(TWO_REGIONS) | {"links": [link("x", "y", 100)]}
    job = workload(prompts_per_step=512)
    assert counted_bound((TWO_REGIONS, job), 100) > 1.1 * counted_bound((near, job), 100)


def test_cbc_proves_the_same():
    plan = exact(6, backend="cbc")
    assert plan.search.status == "optimal"
    assert plan.estimate.step_seconds == approx(exact(6).estimate.step_seconds, rel=1e-6)


def test_it_stops_as_soon_as_the_gap_is_proven():
    plan = hetrl.plan(cluster(("a", 2), **SLOW_ARITHMETIC), workload(), solver="ilp", evaluations=20)
    assert (plan.search.status, plan.search.stopped, plan.search.evaluations) == ("optimal", "proven", 0)
    assert 0 < plan.search.gap <= 0.01


def test_at_the_time_limit_it_has_a_plan_and_its_true_gap():
    plan = hetrl.plan(*LARGE, solver="ilp", time_limit_seconds=0.001)
    assert (plan.search.status, plan.search.stopped) == ("feasible", "time limit")
    assert plan.search.gap == 1 - plan.search.lower_bound_seconds / plan.estimate.step_seconds > 0.01


@pytest.mark.parametrize("phase", ["ilp, costing replicas", "ilp, counting", "ilp, exact"])
def test_an_interrupt_keeps_the_best_plan_and_claims_no_more_than_is_proven(phase):
    def interrupt(progress):
        if progress.phase == phase:
            raise KeyboardInterrupt

    plan = hetrl.plan(*tiny_case(1), solver="ilp", gap=0, evaluations=20, progress=interrupt)
    assert (plan.search.status, plan.search.stopped) == ("feasible", "interrupted")
    assert plan.search.lower_bound_seconds <= exact(1).estimate.step_seconds


@pytest.mark.parametrize(
    "specs",
    [
        tiny_case(5),
        tiny_case(35),
        (cluster(("a", 8, {"host_memory_gib": 16})), workload(actor="Qwen/Qwen3-32B")),
        (cluster(("a", 2), memory_gib=4), workload(response_tokens=200_000)),
    ],
)
def test_it_proves_that_nothing_fits(specs):
    with pytest.raises(hetrl.NoFitError, match="that is proven") as raised:
        hetrl.plan(*specs, solver="ilp", warm_start=False)
    assert raised.value.proven


def test_finding_nothing_in_time_is_no_proof():
    with pytest.raises(hetrl.NoFitError, match="none in time") as raised:
        hetrl.plan(*LARGE, solver="ilp", warm_start=False, time_limit_seconds=0.001)
    assert not raised.value.proven


def test_evaluate_keeps_a_proof_for_the_same_job():
    before, after = exact(1).search, hetrl.evaluate(exact(1).to_dict()).search
    assert (after.status, after.bound_holds_for) == ("optimal", before.bound_holds_for)
    assert after.lower_bound_seconds == approx(before.lower_bound_seconds)


def test_a_slower_edit_keeps_the_bound_and_is_not_optimal():
    edited = exact(1).to_dict()
    for task in edited["tasks"].values():
        task["offload"] = True
    search = hetrl.evaluate(edited).search
    assert (search.status, search.lower_bound_seconds) == ("feasible", exact(1).search.lower_bound_seconds)
    assert search.gap > 0


def test_another_cluster_has_only_the_quick_bound():
    edited = exact(1).to_dict()
    edited["cluster"]["nodes"][0]["nic_gbps"] = 12_345
    search = hetrl.evaluate(edited).search
    assert (search.status, search.job_digest) == ("feasible", None)
    assert search.lower_bound_seconds < exact(1).search.lower_bound_seconds


@pytest.mark.parametrize(
    ("options", "field"),
    [
        ({"solver": "ilp", "gap": -0.1}, "gap"),
        ({"solver": "ilp", "gap": 1}, "gap"),
        ({"solver": "ilp", "backend": "abacus"}, "backend"),
        ({"solver": "ilp", "warm_start": "perhaps"}, "warm_start"),
        ({"backend": "cbc"}, "backend"),
        ({"warm_start": False}, "warm_start"),
    ],
)
def test_a_bad_option_is_named(options, field):
    with pytest.raises(hetrl.InputError) as raised:
        hetrl.plan(TWO_REGIONS, workload(), **options)
    assert raised.value.field == field


def test_a_status_that_was_edited_is_put_right():
    edited = hetrl.plan(TWO_REGIONS, workload(), evaluations=5).to_dict()
    edited["search"]["status"] = "optimal"
    assert hetrl.evaluate(edited).search.status == "feasible"


def test_one_layer_on_many_gpus_has_few_pipelines_but_is_not_a_small_job():
    specs = (
        cluster(("a", 8, {"count": 128})),
        workload(actor=TINY | {"num_hidden_layers": 1, "num_attention_heads": 4}),
    )
    assert 0 < counted_bound(specs, 10) < hetrl.plan(*specs, solver="uniform").estimate.step_seconds
