"""The parts that a report works out again add up to the estimate's totals."""

import re
from pathlib import Path

import numpy as np
import pytest

from hetrl import planner
from hetrl.backends.registry import evaluator_for
from hetrl.cost.constants import GIB
from hetrl.cost.peak_memory import gpu_peaks
from hetrl.cost.plan_tasks import evaluate_tasks
from hetrl.cost.routes import payload_rate
from hetrl.cost.traffic import deliveries, link_loads
from hetrl.report.html.document import plan_view
from hetrl.report.html.links import links
from hetrl.report.html.memory import memory
from hetrl.spec.load import load_workload
from tests.cases import TINY, cluster, link, replica, task, workload

FIXTURES = Path(__file__).parent.parent / "fixtures"
PPO = {"algorithm": "ppo", "reference": TINY, "reward": TINY, "old_logprobs": "recompute"}


def typed(nodes, job, rollout, others):
    """Each GPU of `rollout` is a replica of that task, and each of `others` one of every other task."""
    gpus = {name: (rollout if name == "rollout" else others).split() for name in load_workload(job).models}
    tasks = {name: task(*(replica(256 // len(own), gpu) for gpu in own)) for name, own in gpus.items()}
    tasks["rollout"]["weight_sync"] = "full"
    return {"cluster": nodes, "workload": job, "tasks": tasks}


def costed(source):
    plan = planner.evaluate(source)
    evaluator = evaluator_for(plan.cluster, plan.workload)
    return plan, evaluator.topology, evaluate_tasks(evaluator, plan.tasks)


def in_regions(*links, regions="xyz"):
    return cluster(*((name, 2, {"region": name}) for name in regions), links=links)


TWO_REGIONS = in_regions(link("x", "y", 1), regions="xy")
PLANS = {
    "sync ppo": typed(TWO_REGIONS, workload(**PPO), "x:0 y:0", "x:0 x:1 y:0 y:1"),
    "async grpo": typed(TWO_REGIONS, workload(mode="async"), "x:0 x:1", "y:0"),
    "verl ppo": typed(cluster(("a", 2)), workload(engine="verl", **PPO), "a:0 a:1", "a:0 a:1"),
    "one gpu": typed(cluster(("a", 1)), workload(), "a:0", "a:0"),
    "no fit": typed(cluster(("a", 1), memory_gib=0.25), workload(**PPO), "a:0", "a:0"),
    "marginal": FIXTURES / "plan-v1.json",
    "async verl": FIXTURES / "plan-verl-v1.json",
    "cpu nodes": FIXTURES / "plan-profiled-v1.json",
}


@pytest.fixture(scope="module", params=PLANS)
def case(request):
    return costed(PLANS[request.param])


def test_memory_terms_add_up_to_each_peak(case):
    plan, topology, step = case
    peaks = plan.estimate.peak_memory_gib
    sums = {name: sum(peak.terms.values()) / GIB for name, peak in gpu_peaks(topology, step).items()}
    assert sums == pytest.approx(peaks, rel=1e-5)
    groups = memory(plan.estimate, topology, step).gpus
    assert sum(group.number for group in groups) == len(peaks)
    for group in groups:
        assert sum(group.terms.values()) == pytest.approx(peaks[group.fullest], rel=1e-3)


def test_bars_start_and_end_as_the_estimate_says(case):
    estimate = case[0].estimate
    drawn = re.findall(r'paint-(\w+)" style="--start:(.*?)%;width:(.*?)%', plan_view(case[0]))
    spans = [*estimate.tasks.items()]
    spans += [(transfer.name.split()[-1], transfer) for transfer in estimate.transfers]
    for paint, span in spans:
        shares = np.array([span.start_seconds, span.seconds]) / estimate.step_seconds
        assert (paint, *(f"{100 * share:.2f}" for share in shares)) in drawn


def test_no_link_is_busy_for_longer_than_its_traffic_lasts(case):
    step = case[2]
    lasts = {name: span.seconds for name, span in step.spans.items()}
    lasts["weights"] = sum(move.seconds for move in step.weight_syncs.values())
    lasts["batches"] = sum(span.seconds for span in deliveries(step).values())
    for cause, load in link_loads(step).items():
        assert 0 <= load.min() <= load.max() <= lasts[cause]


def test_the_batch_goes_one_way_and_the_weights_come_back_once():
    nodes = in_regions(link("x", "y", 1), link("y", "z", 2))
    plan, topology, step = costed(typed(nodes, workload(), "y:0 y:1 z:0 z:1", "x:0"))
    weights, batch = 2 * plan.workload.models["rollout"].parameters, 8 * 256 * 512
    drawn = {"".join(load.names): load.parts for load in links(topology, step, plan.estimate).between_regions}
    assert drawn == {
        "xy": {"weights": pytest.approx(weights / payload_rate(1), rel=1e-3)},
        "yz": {"weights": pytest.approx(weights / payload_rate(2), rel=1e-3)},
        "yx": {"batches": pytest.approx(batch / payload_rate(1))},
        "zy": {"batches": pytest.approx(batch / 2 / payload_rate(2))},
    }
    assert drawn["xy"]["weights"] == pytest.approx(step.weight_syncs["actor_train"].seconds, rel=0.5)


def test_a_link_that_each_node_has_to_itself_slows_the_nic_behind_it():
    nodes = in_regions(link("x", "y", 1, per_node=True), regions="xy")
    plan, topology, step = costed(typed(nodes, workload(), "y:0", "x:0"))
    view, weights = links(topology, step, plan.estimate), 2 * plan.workload.models["rollout"].parameters
    assert (view.between_regions, view.unused, view.nics[0].names) == ([], 0, ["y"])
    assert view.nics[0].parts == {"weights": pytest.approx(weights / payload_rate(1), rel=1e-3)}
