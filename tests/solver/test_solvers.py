"""What each solver promises."""

import gc
from functools import cache
from itertools import combinations, product
from pathlib import Path

import pytest

import hetrl
from hetrl.solver.space import Space
from tests.cases import TINY, cluster, gpus_of, link, random_case, replica, task, without_choices, workload

PROFILES = Path(__file__).parents[2] / "profiles"
MIXED = PROFILES / "clusters" / "mixed-8.yaml"
JOB = workload(algorithm="ppo", actor="Qwen/Qwen3-1.7B", reference="Qwen/Qwen3-1.7B", updates_per_step=2)


@cache
def mixed(solver, mode="sync"):
    return hetrl.plan(MIXED, JOB | {"mode": mode}, solver=solver)


def degrees(task_plan):
    return {tuple(len(stage.gpus) for stage in replica.stages) for replica in task_plan.replicas}


def spread(figures):
    return max(figures) - min(figures)


def assert_even(task_plan):
    assert len(degrees(task_plan)) == 1
    assert spread([replica.sequences for replica in task_plan.replicas]) <= 1
    assert spread([stage.layers for replica in task_plan.replicas for stage in replica.stages]) <= 1


def test_uniform_has_every_task_evenly_on_all_gpus():
    for task_plan in mixed("uniform").tasks.values():
        assert len(gpus_of(task_plan)) == 8
        assert_even(task_plan)


@pytest.mark.parametrize(("nic_gbps", "updates"), [(100, 4), (0.1, 1), (1, 1)])
def test_no_typed_uniform_plan_beats_uniform(nic_gbps, updates):
    nodes = ("a", 2, {"nic_gbps": nic_gbps}), ("b", 2, {"gpu": "L4"})
    specs = cluster(*nodes), workload(updates_per_step=updates)
    orders = "a:0 a:1 b:0 b:1", "a:0 b:0 a:1 b:1", "b:0 b:1 a:0 a:1", "b:0 a:0 b:1 a:1"

    def layouts():
        for width, depth, gpus in product((1, 2, 4), (1, 2, 4), orders):
            if (size := width * depth) <= 4:
                stages = [" ".join(gpus.split()[i : i + width]) for i in range(0, 4, width)]
                yield task(
                    *(replica(64 * size, *stages[i : i + depth]) for i in range(0, len(stages), depth))
                )

    def estimate(rollout, training):
        tasks = {"rollout": rollout, "actor_train": training}
        return hetrl.evaluate({"cluster": specs[0], "workload": specs[1], "tasks": tasks}).estimate

    # A step takes both tasks' times, and one's layout moves the other's by a few percent at most.
    alike = [(layout, estimate(layout, layout)) for layout in layouts()]
    hopeless = 1.2 * min(found.step_seconds for _, found in alike)
    best = min(
        estimate(rollout, training).step_seconds
        for (rollout, first), (training, second) in product(alike, repeat=2)
        if first.tasks["rollout"].seconds + second.tasks["actor_train"].seconds < hopeless
    )
    assert hetrl.plan(*specs, solver="uniform").estimate.step_seconds == pytest.approx(best, rel=1e-3)


@pytest.mark.parametrize("mode", ["sync", "async"])
def test_split_has_rollout_on_one_kind_of_gpu_and_the_rest_on_another_set(mode):
    tasks = dict(mixed("split", mode).tasks)
    rollout = set(gpus_of(tasks["rollout"]))
    (rest,) = {frozenset(gpus_of(task_plan)) for name, task_plan in tasks.items() if name != "rollout"}
    assert rollout.isdisjoint(rest)
    assert all(len({gpu.split(":")[0] for gpu in gpus}) == 1 for gpus in (rollout, rest))
    for task_plan in tasks.values():
        assert_even(task_plan)


@pytest.mark.parametrize("mode", ["sync", "async"])
def test_grouped_has_disjoint_groups_and_one_set_of_degrees_a_task(mode):
    tasks = mixed("grouped", mode).tasks.values()
    groups = {frozenset(gpus_of(task_plan)) for task_plan in tasks}
    assert all(one.isdisjoint(other) for one, other in combinations(groups, 2))
    assert sum(map(len, groups)) == 8
    assert all(len(degrees(task_plan)) == 1 for task_plan in tasks)


@pytest.mark.parametrize(
    ("solver", "mode"), list(product(["uniform", "split", "grouped"], ["sync", "async"]))
)
def test_hybrid_is_no_slower_than_a_baseline_and_reports_it(solver, mode):
    baseline, hybrid = mixed(solver, mode).estimate.step_seconds, mixed("hybrid", mode)
    assert hybrid.estimate.step_seconds <= baseline == hybrid.search.baselines[solver]


@pytest.mark.parametrize(("seed", "evaluations"), [(2, None), (3, 5), (5, 40), (8, 100)])
def test_with_any_budget_hybrid_is_no_slower_than_grouped_nor_async_than_sync(seed, evaluations):
    def seconds(mode, solver):
        nodes, job = random_case(seed)
        found = hetrl.plan(nodes, job | {"mode": mode}, solver=solver, evaluations=evaluations)
        return found.estimate.step_seconds

    assert seconds("async", "hybrid") <= seconds("sync", "hybrid") <= seconds("sync", "grouped")


def test_split_keeps_both_sets_on_one_node_where_the_network_is_slow():
    nodes = cluster(("a", 4, {"count": 2, "nic_gbps": 0.01}))
    plan = hetrl.plan(nodes, workload(), solver="split")
    assert len({gpu.split(":")[0] for gpu in plan.estimate.peak_memory_gib}) == 1


@pytest.mark.parametrize("solver", ["hybrid", "grouped", "uniform", "split"])
def test_a_model_of_one_layer_is_planned(solver):
    job = workload(actor=TINY | {"num_hidden_layers": 1})
    assert hetrl.plan(cluster(("a", 4)), job, solver=solver, evaluations=20).estimate.fits == "yes"


LAST_RESORTS = {
    "weights_on_cpu": (cluster(("a", 1), memory_gib=24), workload(actor="Qwen/Qwen3-8B")),
    "sequence_parallel": (cluster(("a", 8)), workload(actor="Qwen/Qwen2.5-14B", response_tokens=65536)),
}


@pytest.mark.parametrize(("choice", "solver"), list(product(LAST_RESORTS, ["hybrid", "grouped", "uniform"])))
def test_a_last_resort_is_taken_where_nothing_else_fits(choice, solver):
    plan = hetrl.plan(*LAST_RESORTS[choice], solver=solver, evaluations=20).to_dict()
    for found in (plan, hetrl.evaluate(without_choices(plan)).to_dict()):
        assert found["estimate"]["fits"] == "yes"
        assert (
            found["tasks"]["actor_train"][choice] > mixed("uniform").to_dict()["tasks"]["actor_train"][choice]
        )


def test_a_last_resort_is_taken_where_it_is_the_host_that_is_short():
    nodes = {"nodes": [{"name": "a", "gpu": "H100-SXM", "gpus": 8, "host_memory_gib": 32}]}
    plan = hetrl.plan(nodes, workload(actor="Qwen/Qwen2.5-14B", response_tokens=96_000), solver="uniform")
    assert plan.estimate.fits == hetrl.evaluate(without_choices(plan.to_dict())).estimate.fits == "yes"


def test_a_choice_for_one_replica_does_not_stop_all_from_sharding_together():
    replicas = [replica(64, f"a:{gpu}", layers=36) for gpu in range(4)]
    tasks = {"rollout": task(*replicas), "actor_train": task(replicas[0] | {"micro_batch": 1}, *replicas[1:])}
    nodes = cluster(("a", 4, {"host_memory_gib": 1}), memory_gib=36)
    plan = hetrl.evaluate({"cluster": nodes, "workload": workload(actor="Qwen/Qwen3-4B"), "tasks": tasks})
    assert plan.estimate.fits == "yes"
    assert plan.tasks["actor_train"].replicas[0].micro_batch == 1


def test_hybrid_trains_in_one_region_and_generates_in_both():
    nodes = ("a", 4, {"region": "x"}), ("b", 4, {"region": "y"})
    job = workload(prompts_per_step=4096, response_tokens=2048, updates_per_step=1024)
    plan = hetrl.plan(cluster(*nodes, links=[link("x", "y", 0.2)]), job, evaluations=300)
    assert len({gpu[0] for gpu in gpus_of(plan.tasks["actor_train"])}) == 1
    assert len(gpus_of(plan.tasks["rollout"])) == 8


def test_hybrid_leaves_a_node_behind_a_hopeless_link_idle():
    nodes = ("a", 2, {"region": "x"}), ("b", 2, {"region": "y"})
    plan = hetrl.plan(cluster(*nodes, links=[link("x", "y", 0.001)]), workload(), evaluations=100)
    assert len(plan.estimate.peak_memory_gib) == 2


def test_faster_gpus_get_larger_shares():
    nodes = {"nodes": [{"name": "a", "gpu": ["L40S", "L4"]}]}
    plan = hetrl.plan(nodes, workload(actor="Qwen/Qwen3-1.7B", prompts_per_step=2048), evaluations=100)
    shares = {replica.stages[0].gpus[0]: replica.sequences for replica in plan.tasks["actor_train"].replicas}
    assert shares["a:0"] / shares["a:1"] == pytest.approx(3, rel=0.15)  # in both arithmetic and bandwidth


def test_a_model_too_large_for_any_node_runs_across_unlike_ones():
    nodes = [{"name": gpu, "gpu": gpu, "gpus": 1, "host_memory_gib": 256} for gpu in ("L4", "A10", "A30")]
    plan = hetrl.plan({"nodes": nodes}, workload(actor="Qwen/Qwen3-8B"), evaluations=100)
    assert plan.estimate.fits == "yes"
    assert len(gpus_of(plan.tasks["actor_train"])) > 1


def test_gpus_that_lack_the_precision_are_left_out_and_the_plan_says_so():
    nodes = {"nodes": [{"name": "old", "gpu": "T4", "gpus": 2}, {"name": "new", "gpu": "L4", "gpus": 1}]}
    found = hetrl.plan(nodes, workload(), evaluations=50).estimate
    assert list(found.peak_memory_gib) == ["new:0"]
    assert any("T4" in line and "left out" in line for line in found.assumptions)


def test_nodes_that_are_all_a_little_different_are_planned_on_their_true_figures():
    nodes = cluster(*((f"n{i}", 1, {"nic_gbps": 100 + i / 10}) for i in range(40)))
    plan = hetrl.plan(nodes, workload(reward=TINY), evaluations=50)
    assert hetrl.evaluate(plan).estimate.step_seconds == pytest.approx(plan.estimate.step_seconds, rel=1e-9)


@pytest.mark.parametrize(
    ("solver", "engine"), [("hybrid", "torch"), ("ilp", "torch"), ("hybrid", "verl-fsdp")]
)
def test_a_search_is_freed_once_it_has_ended(solver, engine):
    """A service, or a notebook, plans again and again in one process."""

    def left_after_a_search():
        hetrl.plan(cluster(("a", 1, {}), ("b", 1, {"gpu": "L4"})), workload(engine=engine), solver=solver)
        gc.collect()
        return {id(each) for each in gc.get_objects() if issubclass(type(each), Space)}

    first = left_after_a_search()  # PuLP keeps the frames that imported it, in its missing solvers' errors
    assert left_after_a_search() <= first
