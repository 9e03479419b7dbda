"""The lowest price per step, and a limit on the step."""

from functools import cache
from itertools import combinations

import pytest
from pytest import approx

import hetrl
from tests.cases import TINY, cluster, random_case, workload

JOB = workload(actor=TINY | {"num_hidden_layers": 2}, prompts_per_step=4, responses_per_prompt=2)
NODES = (
    ("quick", 1, {"gpu": "H100-SXM", "price_per_hour": 30}),
    ("thrifty", 1, {"gpu": "L4", "price_per_hour": 1}),
    ("middling", 1, {"price_per_hour": 4}),
)


def nodes_of(plan):
    return set(plan.estimate.host_memory_gib)


@cache
def quickest_on_every_set():
    """Each proven, so the best of them under any objective is the best there is."""
    sets = (chosen for size in (1, 2, 3) for chosen in combinations(NODES, size))
    return [hetrl.plan(cluster(*chosen), JOB, solver="ilp", gap=0).estimate for chosen in sets]


@pytest.mark.parametrize("slack", [None, 1.01])
@pytest.mark.parametrize("options", [{"solver": "ilp", "gap": 0, "warm_start": False}, {"evaluations": 50}])
def test_it_equals_the_best_over_every_set_of_nodes(options, slack):
    limit = slack and slack * min(found.step_seconds for found in quickest_on_every_set())
    least = min(f.price_per_step for f in quickest_on_every_set() if not limit or f.step_seconds <= limit)
    plan = hetrl.plan(cluster(*NODES), JOB, objective="cost", max_step_seconds=limit, **options)
    estimate, search = plan.estimate, plan.search
    assert ("quick" in nodes_of(plan)) == bool(limit)
    assert estimate.price_per_step == approx(least, rel=1e-6 if "solver" in options else 0.01)
    assert (search.objective, search.max_step_seconds, search.lower_bound_seconds) == ("cost", limit, None)
    assert search.lower_bound_price <= least * (1 + 1e-9)
    assert search.gap == approx(1 - search.lower_bound_price / estimate.price_per_step, abs=1e-9)
    assert (search.status == "optimal") == ("solver" in options)
    assert hetrl.evaluate(plan).search == search


@pytest.mark.parametrize("seed", [2, 3, 5])
def test_it_is_never_dearer_than_the_quickest_plan_nor_under_its_bound(seed):
    nodes, job = random_case(seed)
    nodes["nodes"] = [node | {"price_per_hour": 1 + 3 * i % 7} for i, node in enumerate(nodes["nodes"])]
    quickest, cheapest = (hetrl.plan(nodes, job, objective=o, evaluations=10) for o in ("time", "cost"))
    price = hetrl.evaluate(cheapest).estimate.price_per_step
    assert price == approx(cheapest.estimate.price_per_step, rel=1e-9)
    assert cheapest.search.lower_bound_price < price <= quickest.estimate.price_per_step * (1 + 1e-9)


def test_of_like_nodes_it_takes_the_cheaper():
    nodes = cluster(*((f"n{price}", 1, {"price_per_hour": price}) for price in (9, 2, 30)))
    assert nodes_of(hetrl.plan(nodes, JOB, objective="cost", evaluations=20)) == {"n2"}


def test_among_free_nodes_it_takes_the_quickest_plan():
    own = ("own", 1, {"price_per_hour": 0, "count": 9}), ("pair", 2, {"price_per_hour": 0, "count": 4})
    nodes = cluster(*own, ("rented", 8, {"price_per_hour": 30}))
    plan = hetrl.plan(nodes, workload(prompts_per_step=2048), objective="cost")
    assert len(nodes_of(plan)) == 13
    assert (plan.estimate.price_per_step, plan.search.gap) == (0, 0)


def test_where_the_longest_response_sets_the_step_one_gpu_keeps_to_a_limit_that_eight_barely_do():
    job = workload(actor="Qwen/Qwen3-0.6B", prompts_per_step=32, response_tokens={"mean": 1000, "max": 8192})
    nodes = [
        {"name": f"n{gpus}", "gpu": "H100-SXM", "gpus": gpus, "price_per_hour": 3 * gpus} for gpus in (1, 8)
    ]
    limit = 1.05 * hetrl.plan({"nodes": nodes[:1]}, job, evaluations=30).estimate.step_seconds
    plan = hetrl.plan({"nodes": nodes}, job, objective="cost", max_step_seconds=limit, evaluations=30)
    assert nodes_of(plan) == {"n1"}


@pytest.mark.parametrize("limit", [None, 1e9])
def test_a_cold_ilp_blames_memory_where_that_is_what_is_short(limit):
    nodes = cluster(("a", 1, {"price_per_hour": 1, "host_memory_gib": 16}))
    options = {"solver": "ilp", "warm_start": False, "objective": "cost", "max_step_seconds": limit}
    with pytest.raises(hetrl.NoFitError, match="No plan fits, and that is proven"):
        hetrl.plan(nodes, workload(actor="Qwen/Qwen3-32B"), time_limit_seconds=1, **options)


@pytest.mark.parametrize("solver", ["hybrid", "ilp"])
@pytest.mark.parametrize("objective", ["time", "cost"])
def test_a_limit_that_no_plan_meets_is_refused_with_the_quickest_step(solver, objective):
    with pytest.raises(
        hetrl.NoFitError, match=r"within 1e-06 s, and that is proven\. The quickest"
    ) as caught:
        hetrl.plan(cluster(*NODES), JOB, solver=solver, objective=objective, max_step_seconds=1e-6)
    assert caught.value.proven


def test_a_missing_price_is_an_error_that_names_its_node():
    with pytest.raises(hetrl.InputError, match=r"nodes\[3\]\.price_per_hour: missing for .spare"):
        hetrl.plan(cluster(*NODES, ("spare", 1)), JOB, objective="cost")


@pytest.mark.parametrize(
    "options", [{"objective": "money"}, {"objective": "cost", "solver": "uniform"}, {"max_step_seconds": 0}]
)
def test_a_goal_that_cannot_be_searched_for_is_refused(options):
    with pytest.raises(hetrl.InputError) as caught:
        hetrl.plan(cluster(*NODES), JOB, **options)
    assert caught.value.field == next(iter(options))


def test_a_proof_of_price_does_not_outlive_a_change_of_prices():
    plan = hetrl.plan(cluster(*NODES), JOB, objective="cost", solver="ilp", max_step_seconds=900).to_dict()
    assert plan["search"]["status"] == hetrl.evaluate(plan).search.status == "optimal"
    too_slow = plan | {"search": plan["search"] | {"max_step_seconds": 1e-6, "wanted_gap": 0.99}}
    assert hetrl.evaluate(too_slow).search.status == "feasible"
    plan["cluster"]["nodes"][0]["price_per_hour"] = 0.01
    assert hetrl.evaluate(plan).search.gap > 0.5
    del plan["cluster"]["nodes"][0]["price_per_hour"]
    assert hetrl.evaluate(plan).search.lower_bound_price is None
