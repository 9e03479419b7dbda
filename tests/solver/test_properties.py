"""What must hold on any cluster, tried on seeded random ones."""

import copy
import json
import re
from functools import cache

import pytest

import hetrl
from hetrl.arguments import read_job
from hetrl.cost.floor import floor_seconds
from hetrl.spec.foreign import uneven_rollout_stages
from tests.cases import gpus_of, random_case, without_choices

EVALUATIONS = 120

pytestmark = pytest.mark.parametrize("seed", range(24))


@cache
def planned(seed):
    return hetrl.plan(*random_case(seed), evaluations=EVALUATIONS, seed=seed)


def step_seconds(plan):
    return hetrl.evaluate(plan).estimate.step_seconds


def test_plans_are_valid_and_fit(seed):
    plan = planned(seed)
    memory = {f"{m.name}:{i}": gpu.memory_gib for m in plan.cluster.machines for i, gpu in enumerate(m.gpus)}
    assert plan.estimate.fits != "no"
    assert plan.tasks.keys() == plan.workload.models.keys()
    for name, task in plan.tasks.items():
        used = gpus_of(task)
        assert len(set(used)) == len(used)
        assert all(0 < plan.estimate.peak_memory_gib[gpu] <= memory[gpu] for gpu in used)
        assert not any(uneven_rollout_stages(plan))
        assert sum(replica.sequences for replica in task.replicas) == plan.workload.sequences
        for replica in task.replicas:
            assert sum(stage.layers for stage in replica.stages) == plan.workload.models[name].layers
    for machine in plan.cluster.machines:
        assert plan.estimate.host_memory_gib.get(machine.name, 0) <= machine.host_memory_gib


def test_no_gpu_runs_two_tasks_at_once(seed):
    plan = planned(seed)
    busy_until = {}
    for name, span in sorted(plan.estimate.tasks.items(), key=lambda item: item[1].start_seconds):
        for gpu in gpus_of(plan.tasks[name]):
            assert span.start_seconds >= busy_until.get(gpu, 0)
            busy_until[gpu] = span.start_seconds + span.seconds
    assert max(busy_until.values()) <= plan.estimate.step_seconds


def test_the_saved_plan_evaluates_to_its_own_estimate(seed):
    plan = planned(seed)
    again = hetrl.evaluate(json.loads(plan.to_json()))
    assert again.tasks == plan.tasks
    assert again.estimate.step_seconds == pytest.approx(plan.estimate.step_seconds, rel=1e-9)
    assert again.estimate.peak_memory_gib == pytest.approx(plan.estimate.peak_memory_gib, rel=1e-5)


def test_choices_left_out_are_picked_as_well_as_the_solver_did(seed):
    plan = planned(seed)
    completed = hetrl.evaluate(without_choices(plan.to_dict()))
    assert completed.estimate.fits == plan.estimate.fits
    assert completed.estimate.step_seconds <= 1.03 * plan.estimate.step_seconds
    assert step_seconds(completed.to_dict()) == pytest.approx(completed.estimate.step_seconds, rel=1e-9)


def test_faster_hardware_never_lengthens_the_step(seed):
    plan = planned(seed).to_dict()
    cluster = plan["cluster"]
    figures = [
        ("gpu_types", name, key, 1.7) for name in cluster["gpu_types"] for key in ("tflops", "memory_gbyte_s")
    ]
    figures += [
        ("nodes", i, key, 3) for i in range(len(cluster["nodes"])) for key in ("nic_gbps", "gpu_link_gbyte_s")
    ]
    figures += [
        ("links", i, key, by)
        for i in range(len(cluster["links"]))
        for key, by in (("gbps", 7), ("latency_ms", 0.1))
    ]
    before = step_seconds(plan)
    gains = []
    for section, entry, key, factor in figures:
        faster = copy.deepcopy(plan)
        faster["cluster"][section][entry][key] *= factor
        gains.append(1 - step_seconds(faster) / before)
    assert min(gains) > -1e-12
    assert max(gains) > 0


def test_renaming_nodes_and_regions_changes_nothing(seed):
    def renamed(value):
        """Into names that sort the other way round."""
        return json.loads(
            re.sub(r"(node|region)(\d)", lambda m: f"{m[1]}-é{9 - int(m[2])}", json.dumps(value))
        )

    cluster, workload = random_case(seed)
    original = planned(seed).to_dict()
    other = hetrl.plan(renamed(cluster), workload, evaluations=EVALUATIONS, seed=seed).to_dict()
    assert other["tasks"] == renamed(original["tasks"])
    assert other["estimate"]["step_seconds"] == original["estimate"]["step_seconds"]


def test_the_order_of_nodes_does_not_change_an_estimate(seed):
    plan = planned(seed).to_dict()
    plan["cluster"]["nodes"].reverse()
    assert step_seconds(plan) == pytest.approx(planned(seed).estimate.step_seconds, rel=1e-9)


def test_no_plan_is_under_the_bound(seed):
    search = planned(seed).search
    floor = floor_seconds(read_job(*random_case(seed)).evaluator)
    assert 0 < floor == search.lower_bound_seconds <= planned(seed).estimate.step_seconds
    assert search.gap == 1 - search.lower_bound_seconds / planned(seed).estimate.step_seconds


def test_a_plan_is_no_slower_in_async_mode(seed):
    plan = planned(seed).to_dict()
    plan["workload"]["mode"] = "sync"
    in_sync_mode = hetrl.evaluate(plan).to_dict()
    in_sync_mode["workload"]["mode"] = "async"
    assert step_seconds(in_sync_mode) <= in_sync_mode["estimate"]["step_seconds"]
