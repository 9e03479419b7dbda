"""The exact solver: its plans, its proofs, and what it says when it has neither."""

from functools import cache

import pytest
from pytest import approx

import hetrl
from brute_force import optimum
from hetrl.backends.torch.backend import TorchBackend
from hetrl.cost.software import Software
from hetrl.cost.task_cost import IdealSeconds, TaskCost
from tests.cases import TINY, cluster, link, workload
from tests.cost.figures import SLOW_ARITHMETIC
from tiny_cases import tiny_case

QUICK_CASES = [1, 2, 4, 6, 7, 10, 12, 13, 15, 18, 28]
TWO_REGIONS = cluster(("a", 2, {"region": "x"}), ("b", 2, {"region": "y"}), links=[link("x", "y", 0.1)])
LARGE = "profiles/clusters/mixed-8.yaml", "profiles/workloads/qwen3-4b-ppo-async.yaml"


@cache
def exact(seed, **options):
    return hetrl.plan(
        *tiny_case(seed), solver="ilp", gap=0, warm_start=False, time_limit_seconds=900, **options
    )


@pytest.mark.parametrize("seed", QUICK_CASES)
def test_with_no_gap_and_no_warm_start_it_equals_the_enumeration(seed):
    plan, best = exact(seed), optimum(*tiny_case(seed))
    assert (plan.search.status, plan.search.stopped, plan.estimate.fits) == ("optimal", "proven", best.fits)
    assert plan.estimate.step_seconds == approx(best.seconds, rel=1e-6)
    assert plan.search.lower_bound_seconds == approx(best.seconds, rel=1e-5)
    assert hetrl.evaluate(plan.to_dict()).estimate.step_seconds == approx(best.seconds, rel=1e-6)


@pytest.mark.parametrize(
    ("seed", "engine"), [(1, "verl-fsdp"), (2, "verl-megatron"), (7, "verl-fsdp"), (8, "verl-megatron")]
)
def test_it_equals_the_enumeration_for_verl_too(seed, engine):
    nodes, job = tiny_case(seed, engine)
    plan = hetrl.plan(nodes, job, solver="ilp", gap=0, warm_start=False, time_limit_seconds=900)
    assert (plan.search.status, plan.search.stopped) == ("optimal", "proven")
    assert plan.estimate.step_seconds == approx(optimum(nodes, job).seconds, rel=1e-5)


@pytest.mark.parametrize("seed", [1, 2, 7])
def test_no_solvers_plan_is_under_its_bound(seed):
    specs = tiny_case(seed)
    for solver in ("hybrid", "grouped", "uniform"):
        assert (
            hetrl.plan(*specs, solver=solver).estimate.step_seconds >= exact(seed).search.lower_bound_seconds
        )


def test_a_proof_names_its_space_and_has_the_floor_beside_it():
    search = exact(1).search
    assert (
        search.bound_holds_for
        == "every plan of the torch search space (3 cells, at most 8 stages) whose `fits` is yes"
    )
    assert 0 < search.floor_seconds < search.lower_bound_seconds
    assert search.floor_seconds == hetrl.plan(*tiny_case(1), evaluations=1).search.lower_bound_seconds


def test_the_bound_counts_a_slow_link():
    def bound(gbps):
        nodes = TWO_REGIONS | {"links": [link("x", "y", gbps)]}
        plan = hetrl.plan(nodes, workload(prompts_per_step=512), solver="ilp", time_limit_seconds=900)
        return plan.search.lower_bound_seconds

    assert bound(0.1) > 1.1 * bound(100)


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


@pytest.mark.parametrize("phase", ["ilp, building columns", "ilp, solving"])
def test_an_interrupt_keeps_the_best_plan_and_claims_no_more_than_is_proven(phase):
    def interrupt(progress):
        if progress.phase == phase:
            raise KeyboardInterrupt

    plan = hetrl.plan(*tiny_case(7), solver="ilp", gap=0, evaluations=20, progress=interrupt)
    assert (plan.search.status, plan.search.stopped) == ("feasible", "interrupted")
    assert plan.search.lower_bound_seconds <= exact(7).estimate.step_seconds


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


def test_on_a_large_cluster_hybrid_has_a_bound_over_its_space():
    nodes = cluster(("a", 8, {"count": 128}))
    job = workload(actor=TINY | {"num_hidden_layers": 1, "num_attention_heads": 4})
    plan = hetrl.plan(nodes, job, evaluations=5)
    assert plan.search.floor_seconds < plan.search.lower_bound_seconds <= plan.estimate.step_seconds
    assert "search space" in plan.search.bound_holds_for


@pytest.mark.parametrize("solver", ["hybrid", "ilp"])
def test_a_plan_under_the_floor_is_not_called_optimal(solver, monkeypatch):
    """A cost that is under its own ideal voids every bound."""
    ideal = TaskCost.ideal_seconds
    monkeypatch.setattr(
        TaskCost, "ideal_seconds", lambda *given: IdealSeconds(*(99 * part for part in ideal(*given)))
    )
    search = hetrl.plan(*tiny_case(1), solver=solver, evaluations=5).search
    assert (search.status, search.lower_bound_seconds, search.floor_seconds) == ("feasible", 0, 0)


def test_where_tasks_take_turns_in_any_order_it_tries_every_order(monkeypatch):
    monkeypatch.setattr(TorchBackend, "software", lambda *_: Software(pads=True, in_turn=True))
    nodes = {"nodes": [{"name": "a", "gpu": "A100-SXM-80GB", "gpus": 1, "count": 2, "nic_gbps": 100}]}
    job = workload(algorithm="ppo", mode="async", responses_per_prompt=1, response_tokens=1024)
    job |= dict.fromkeys(("actor", "reference"), "Qwen/Qwen2.5-1.5B") | {"old_logprobs": "recompute"}
    options = {"solver": "ilp", "gap": 0, "warm_start": False, "time_limit_seconds": 900}
    bound = hetrl.plan(nodes, job, **options).search.lower_bound_seconds
    critic_first = "critic_value", "critic_train", "reference", "actor_logprob", "rollout", "actor_train"
    monkeypatch.setattr("hetrl.solver.space.task_orders", lambda _: [critic_first])
    assert bound <= hetrl.plan(nodes, job, **options).estimate.step_seconds
