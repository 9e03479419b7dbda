"""What a plan says beside its step: against what it gains, what limits it, and what would help."""

import pytest
from pytest import approx
from rich.console import Console

import hetrl
from hetrl.report.explanation import explanation_view
from hetrl.report.html.document import plan_view
from hetrl.report.terminal import PlanView
from hetrl.spec.load import load_workload
from hetrl.what_ifs import changes_for
from tests.cases import cluster, link, replica, task, workload

pytestmark = pytest.mark.usefixtures("no_comparison")

FAST = {"name": "h100", "gpu": "H100-SXM", "gpus": 2, "region": "home", "price_per_hour": 6}
SLOW = {"name": "a100", "count": 2, "gpu": "A100-SXM-40GB", "gpus": 4, "region": "far", "price_per_hour": 6}
JOB = workload(actor="Qwen/Qwen3-1.7B", prompts_per_step=1024, response_tokens={"mean": 900, "max": 1024})


def two_sites(gbps, **more):
    return {"nodes": [FAST, SLOW], "links": [link("home", "far", gbps, **more)]}


def shown(view):
    with (console := Console(width=100)).capture() as screen:
        console.print(view)
    return " ".join(screen.get().split())


def apart(gbps=100, price=None, **changes):
    """A typed plan, with rollout in one region and training in the other."""
    nodes = (
        ("a", 1, {"region": "x", "price_per_hour": 3.6}),
        ("b", 1, {"region": "y", "price_per_hour": 3.6}),
    )
    tasks = {
        "rollout": task(replica(256, "a:0"), weight_sync="full"),
        "actor_train": task(replica(256, "b:0")),
    }
    specs = {
        "cluster": cluster(*nodes, links=[link("x", "y", gbps, price_per_gb=price)]),
        "workload": workload(**changes),
    }
    return hetrl.evaluate(specs | {"tasks": tasks})


@pytest.fixture(scope="module")
def mixed():
    return hetrl.plan(two_sites(100), JOB)


def test_the_headline_is_against_one_type_and_then_uniform(mixed):
    alone = hetrl.plan({"nodes": [SLOW]}, JOB).estimate
    assert mixed.search.baselines["one-type"] == approx(alone.step_seconds)
    gain, dearer = (
        alone.step_seconds / mixed.estimate.step_seconds,
        mixed.estimate.price_per_step / alone.price_per_step,
    )
    text = shown(PlanView(mixed))
    assert text.index(
        f"{gain:.2f}\N{MULTIPLICATION SIGN} as fast as A100-SXM-40GB in far alone"
    ) < text.index("uniform")
    assert f"at {abs(dearer - 1):.0%} {'more' if dearer > 1 else 'less'} a step" in text


def test_mixing_that_is_not_worth_it_is_called_so_and_the_idle_have_a_reason():
    plan = hetrl.plan(two_sites(0.001), JOB)
    assert "Mixing is not worth it" in shown(PlanView(plan))
    [idle] = plan.estimate.idle
    assert (idle.nodes, "s to reach home" in idle.reason) == (("h100",), True)


def test_baselines_of_other_specs_are_kept_but_no_gain_is_claimed_over_them(mixed):
    same, changed = (hetrl.evaluate(mixed.to_dict() | own) for own in ({}, {"cluster": two_sites(0.1)}))
    assert same.search.baselines == changed.search.baselines == mixed.search.baselines
    for view in (lambda plan: shown(PlanView(plan)), plan_view):
        assert "uniform" in view(same)
        assert "uniform" not in view(hetrl.evaluate(changed))


@pytest.mark.parametrize(
    ("limit", "changes"),
    [
        ("network", {"gbps": 0.01}),
        ("compute", {"prompt_tokens": 4096, "response_tokens": 4}),
        ("memory_bandwidth", {"prompt_tokens": 4, "response_tokens": 4096}),
        ("longest_response", {"response_tokens": {"mean": 64, "max": 16384}}),
        ("tools", {"turns": {"mean": 4, "max": 4}, "tool_seconds": 60}),
    ],
)
def test_each_limit_is_told_from_the_others(limit, changes):
    estimate = apart(**changes).estimate
    assert (estimate.limited_by, sum(estimate.limits.values())) == (limit, approx(1, abs=1e-4))


def test_a_links_traffic_is_shown_and_paid_for():
    free, paid = apart(0.01), apart(0.01, price=0.5)
    [use] = paid.estimate.links
    weights = 2 * free.workload.models["rollout"].parameters / 1e9
    assert (use.between, use.gb_per_step) == (("x", "y"), approx(weights, rel=0.05))
    assert use.busy_share == approx(8 * weights / 0.01 / paid.estimate.step_seconds, rel=0.1)
    assert free.estimate.price_per_step == approx(0.002 * free.estimate.step_seconds)
    assert paid.estimate.price_per_step - free.estimate.price_per_step == approx(
        0.5 * use.gb_per_step, rel=1e-4
    )


def test_a_wait_for_a_link_inside_a_task_is_blamed_on_the_link():
    plan = apart(0.05).to_dict()
    plan["tasks"] = {name: task(replica(128, "a:0"), replica(128, "b:0")) for name in plan["tasks"]}
    estimate = hetrl.evaluate(plan).estimate
    assert estimate.bottleneck.startswith("Waiting for the link")
    assert "in actor_train" in estimate.bottleneck
    assert estimate.tasks["actor_train"].network_seconds > 0.8 * estimate.tasks["actor_train"].seconds


def test_async_with_no_overlap_says_that_it_buys_nothing():
    plan = apart(mode="async")
    assert "buys nothing" not in plan.estimate.bottleneck
    together = {name: task(replica(256, "a:0")) for name in plan.tasks}
    assert (
        "staleness buys nothing" in hetrl.evaluate(plan.to_dict() | {"tasks": together}).estimate.bottleneck
    )


def test_each_change_gives_what_plan_gives_for_it():
    plan = hetrl.plan(two_sites(0.2), JOB)
    found, specs = hetrl.explain(plan), plan.to_dict()
    steps = [own.step_seconds for own in found.changes]
    assert steps == sorted(steps)
    changes = changes_for(plan, plan.estimate)
    for change in changes:
        [own] = (own for own in found.changes if own.change.startswith(change.sentence))
        again = hetrl.plan(specs["cluster"] | change.cluster, JOB | change.workload).estimate
        assert (own.step_seconds, own.price_per_step) == approx(
            (again.step_seconds, again.price_per_step), rel=0.03
        )
        assert own.changes_learning == any(word in own.change for word in ("stale", "FP8", "cap"))
    text = shown(explanation_view(found))
    for words in (
        "home and far from 0.2 to 2 Gbit/s",
        "Add a node",
        "Remove h100",
        "async",
        "FP8",
        "price a step",
    ):
        assert words in text


def test_an_interrupt_keeps_the_changes_so_far(mixed):
    def interrupt(progress):
        if progress.phase.startswith("3 of"):
            raise KeyboardInterrupt

    found = hetrl.explain(mixed, evaluations=5, progress=interrupt)
    assert (len(found.changes), found.left_out[0].endswith("interrupted.")) == (2, True)


def test_only_a_key_that_is_near_is_suggested():
    with pytest.raises(hetrl.InputError, match="the keys here") as refused:
        load_workload(workload(zebra=1))
    assert "nearest" not in str(refused.value)


def test_a_plan_prints_as_one_line(mixed):
    step = f"predicted step {mixed.estimate.step_seconds:.4g} s"
    assert repr(mixed) == str(mixed) == f"<Plan: GRPO of Qwen/Qwen3-1.7B on 10 GPUs, torch, {step}>"


def test_the_gain_of_a_better_search_is_not_put_down_to_a_change(mixed):
    found = hetrl.explain(hetrl.plan(two_sites(100), JOB, solver="uniform"), evaluations=5)
    [again] = (own for own in found.changes if "nothing changed" in own.change)
    assert again.step_seconds < 0.9 * found.step_seconds
    assert not any("nothing changed" in own.sentence for own in changes_for(mixed, mixed.estimate))


def test_a_node_that_is_added_or_removed_keeps_to_the_constraints_on_its_like():
    barred = {
        "constraints": {"tasks": {name: {"never": ["h100", "a100-1"]} for name in ("rollout", "actor_train")}}
    }
    plan = hetrl.plan(two_sites(100), JOB | barred)
    found = hetrl.explain(plan)
    assert found.left_out == ()
    for words in ("like h100", "Remove h100", "Remove a100-1"):
        [own] = (own for own in found.changes if words in own.change)
        assert (own.step_seconds, own.changes_learning) == (approx(found.step_seconds, rel=0.01), False)
