"""Clusters on which a search is apt to go wrong."""

import re
from itertools import combinations, pairwise

import pytest
import rich

import hetrl
from hetrl.report.terminal import PlanView
from tests.cases import gpus_of, random_case, workload


def node(name, gpu, gpus, price=1, **more):
    return {"name": name, "gpu": gpu, "gpus": gpus, "price_per_hour": price} | more


def link(a, b, gbps=10, latency_ms=30):
    return {"between": [a, b], "gbps": gbps, "latency_ms": latency_ms}


def grpo(actor, prompts=256, responses=8, prompt=512, response=(1200, 4096), **more):
    lengths = {"prompt_tokens": prompt, "response_tokens": dict(zip(("mean", "max"), response, strict=True))}
    batch = {"prompts_per_step": prompts, "responses_per_prompt": responses}
    return {"algorithm": "grpo", "actor": actor} | batch | lengths | more


TWO_SITES = {
    "nodes": [
        node("h100", "H100-SXM", 8, 24, count=2, region="home", nic_gbps=3200, host_memory_gib=2000),
        node("a100", "A100-SXM-40GB", 8, 12, count=4, region="far", nic_gbps=400, host_memory_gib=1100),
        node("l40s", "L40S", 1, 1.5, count=16, region="far", nic_gbps=25, host_memory_gib=128),
    ],
    "links": [link("home", "far")],
}
LONG_RESPONSES = grpo("Qwen/Qwen3-32B", prompt=1024, response=(6000, 16384))


def most_stages(plan):
    return max(len(replica.stages) for task in plan.tasks.values() for replica in task.replicas)


def test_a_slow_node_does_no_harm():
    nodes = [
        node("h100", "H100-SXM", 2, nic_gbps=10, host_memory_gib=256),
        node("a100", "A100-SXM-80GB", 3, nic_gbps=400, host_memory_gib=128),
        node("a10g", "A10G", 3, nic_gbps=10, host_memory_gib=512),
    ]
    job = grpo("Qwen/Qwen2.5-Math-1.5B", 64, 4, 128, (200, 200), mode="async", updates_per_step=1)
    with_it, without = (hetrl.plan({"nodes": own}, job).estimate.step_seconds for own in (nodes, nodes[:2]))
    assert with_it <= 1.01 * without  # a simpler plan may be that much slower


def test_the_dearest_node_is_rented_where_its_steps_are_the_cheapest():
    nodes = [
        node("h100", "H100-SXM", 8, 55, region="east", nic_gbps=400),
        node("l40s", "L40S", 4, 10, count=2, region="west", nic_gbps=100),
    ]
    plan = hetrl.plan(
        {"nodes": nodes, "links": [link("east", "west")]}, grpo("Qwen/Qwen3-8B"), objective="cost"
    )
    assert {gpu.partition(":")[0] for task in plan.tasks.values() for gpu in gpus_of(task)} == {"h100"}


def test_a_refusal_has_one_figure_for_the_hosts():
    nodes = [node("h100", "H100-SXM", 8, host_memory_gib=16)]
    with pytest.raises(hetrl.NoFitError) as refusal:
        hetrl.plan({"nodes": nodes}, grpo("Qwen/Qwen2.5-72B"))
    needed = re.search(r"needs ([\d,]+)\.0 GiB on the host", str(refusal.value))[1].replace(",", "")
    assert f"host_memory_gib: {needed} on each node" in str(refusal.value)


@pytest.mark.parametrize(
    ("mode", "goal"), [("sync", {}), ("async", {"objective": "cost", "max_step_seconds": 1500})]
)
def test_loose_gpus_do_not_make_long_pipelines(mode, goal):
    assert most_stages(hetrl.plan(TWO_SITES, LONG_RESPONSES | {"mode": mode}, evaluations=150, **goal)) <= 8


@pytest.mark.usefixtures("no_comparison")
def test_the_terminal_names_what_crosses_a_slow_link(capsys):
    rich.print(PlanView(hetrl.plan(TWO_SITES, LONG_RESPONSES, engine="verl-megatron", solver="uniform")))
    assert re.search(r"home and far: [\d,.]+ GB a step, \d+% busy", " ".join(capsys.readouterr().out.split()))


def test_a_full_mesh_of_regions_is_planned():
    regions = [f"r{index}" for index in range(64)]
    nodes = [node(region, "A100-SXM-80GB", 8, region=region) for region in regions]
    mesh = {"nodes": nodes, "links": [link(*pair) for pair in combinations(regions, 2)]}
    assert hetrl.plan(mesh, grpo("Qwen/Qwen3-8B"), evaluations=3).estimate.fits == "yes"


def test_ilp_proves_three_nodes_in_three_regions():
    nodes = [
        node("a", "H100-SXM", 2, region="a"),
        node("b", "A100-SXM-80GB", 4, region="b"),
        node("c", "L40S", 2, region="c"),
    ]
    links = [link(*pair) for pair in combinations("abc", 2)]
    plan = hetrl.plan(
        {"nodes": nodes, "links": links}, grpo("Qwen/Qwen3-4B"), solver="ilp", time_limit_seconds=900
    )
    assert plan.search.stopped == "proven"
    assert plan.search.lower_bound_seconds >= 0.99 * plan.estimate.step_seconds


SEVEN_GPUS = (
    {"nodes": [node("a", "H100-SXM", 3), node("b", "A100-SXM-40GB", 2), node("c", "L4", 2)]},
    workload(mode="async", prompts_per_step=14, reference=workload()["actor"]),
)


@pytest.mark.usefixtures("no_comparison")
@pytest.mark.parametrize(
    ("specs", "engine"),
    [(SEVEN_GPUS, "torch"), (SEVEN_GPUS, "verl"), (random_case(0), "torch"), (random_case(1), "verl")],
)
def test_more_evaluations_never_give_a_slower_plan(specs, engine):
    steps = [
        hetrl.plan(*specs, engine=engine, evaluations=count).estimate.step_seconds for count in (1, 5, 20, 80)
    ]
    assert all(longer <= shorter * (1 + 1e-9) for shorter, longer in pairwise(steps)), steps
