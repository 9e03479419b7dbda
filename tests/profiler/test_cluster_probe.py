"""What the profiler finds in made-up clusters. The real probes run in `tests/on_ray` and on the testbed."""

import random
from concurrent.futures import Future
from contextlib import closing
from functools import partial
from itertools import permutations
from types import SimpleNamespace

import pytest
from pytest import approx

import hetrl
from hetrl.backends.registry import evaluator_for
from hetrl.errors import RunError
from hetrl.profiler.cluster_file import save_cluster
from hetrl.profiler.live.host_probes import describe
from hetrl.profiler.live.measurements import GpuRef, Sample
from hetrl.profiler.live.prober_pool import ProbeGroup, ProberPool, file_store
from hetrl.profiler.live.process import LocalProber
from hetrl.spec.load import load_cluster, load_workload
from tests.profiler.simulated import Machine, Simulated

JOB = {
    "algorithm": "grpo",
    "actor": "Qwen/Qwen3-0.6B",
    "prompts_per_step": 8,
    "responses_per_prompt": 4,
    "prompt_tokens": 64,
    "response_tokens": 64,
}


def regions(cluster):
    found = {}
    for machine in cluster.machines:
        found.setdefault(machine.region, set()).add(machine.name)
    return sorted(map(sorted, found.values()))


def placed(where, **traits):
    return {f"n{number:03}": Machine(region, **traits) for number, region in enumerate(where)}


def true_regions(machines):
    return sorted(
        sorted(n for n in machines if machines[n].region == r) for r in {m.region for m in machines.values()}
    )


def warned(cluster, *words):
    return [warning for warning in cluster.profile.warnings if all(word in warning for word in words)]


def test_the_spec_is_saved_and_planned_as_it_is_and_its_rates_are_not_discounted(tmp_path):
    cluster = Simulated(placed("eew", speeds=(1.0, 0.99))).profile()
    save_cluster(cluster, path := str(tmp_path / "cluster.yaml"))
    assert load_cluster(path) == cluster
    assert hetrl.plan(path, JOB, solver="uniform").cluster == cluster
    assert {node.gpu for node in cluster.nodes} == {"H100-SXM"}
    assert cluster.profile.warnings == ()
    topology = evaluator_for(cluster, load_workload(JOB)).topology
    assert topology.classes[0].device.flops == approx(696.5e12, rel=1e-3)
    assert topology.classes[0].device.host_rate == approx(25e9)
    assert [topology.nic_rate[0], topology.route_rate[0, 1]] == approx([100e9 / 8, 5e9 / 8])
    assert [topology.bus_rate[0], topology.route_latency[0, 1]] == approx([200e9, 0.01])


@pytest.mark.parametrize("latency_ms", [0.02, 10])
@pytest.mark.parametrize("where", [*sorted({*permutations("eew"), *permutations("eeww")}), "eeee", "e"])
def test_regions_are_found_in_whatever_order_the_nodes_come(where, latency_ms):
    machines = placed(where)
    assert regions(Simulated(machines, latency_ms=latency_ms).profile()) == true_regions(machines)


def test_distance_alone_parts_regions():
    assert len(regions(Simulated(placed("eewx", nic=1.0)).profile())) == 3


@pytest.mark.parametrize("latency_ms", [0.02, 10])
def test_probes_grow_with_the_nodes_and_no_two_at_once_share_a_node(latency_ms):
    probes = {}
    for size in (40, 160):
        machines = placed(random.Random(size).choices("abcd", k=size))
        cluster = (pool := Simulated(machines, latency_ms=latency_ms)).profile()
        assert regions(cluster) == true_regions(machines)
        assert [link.gbps for link in cluster.links] == [5] * 6
        assert {node.nic_gbps for node in cluster.nodes} == {100}
        for probes_at_once in pool.rounds:
            nodes = [node for pairs in probes_at_once for node in {n for pair in pairs for n in pair}]
            assert len(nodes) == len(set(nodes))
        probes[size] = sum(map(len, pool.rounds))
    assert probes[160] < 5 * probes[40] < 5 * 7 * 40
    assert len(pool.rounds) < 160


def test_labels_name_the_regions_whatever_the_links_say():
    machines = {
        "a": Machine(label="ohio"),
        "b": Machine(label="paris"),
        "c": Machine(label="region-1"),
        "d": Machine(),
    }
    found = [node.region for node in Simulated(machines).profile().nodes]
    assert found == ["ohio", "paris", "region-1", "region-2"]


@pytest.mark.parametrize("shared", [True, False])
@pytest.mark.parametrize("where", ["eeww", "eew"])
def test_it_tells_whether_flows_share_a_link(where, shared):
    (link,) = Simulated(placed(where), shared=shared).profile().links
    assert (link.gbps, link.per_node) == (5, not shared)


def test_what_is_much_slower_than_its_like_is_flagged_and_costed():
    machines = placed("eeeee", speeds=(1.0, 0.97))
    machines["n001"].speeds, machines["n002"].bus, machines["n003"].nic = (1.0, 0.6), 20.0, 40.0
    cluster = Simulated(machines, cables={("n000", "n004"): 50}).profile()
    assert [gpu.tflops for gpu in cluster.machines[1].gpus] == [700, 420]
    assert cluster.machines[1].gpus[1].link == "nvlink"
    assert (cluster.nodes[2].gpu_link_gbyte_s, cluster.nodes[3].nic_gbps) == (20, 40)
    flags = [("n001:1", "420"), ("n002", "all-reduce"), ("n003", "40 Gbit/s"), ("n000 to n004", "50 Gbit/s")]
    assert [len(warned(cluster, *words)) for words in flags] == [1] * 4 == [1] * len(cluster.profile.warnings)


def test_a_bad_cable_is_not_passed_off_as_a_region():
    assert warned(
        Simulated(placed("ee") | {"bad": Machine("e", nic=1.0)}).profile(), "bad is close by", "NIC"
    )


def test_a_card_that_the_catalog_lacks_is_a_new_type():
    cluster = Simulated({"a": Machine(model="Acme Z9")}).profile()
    assert (cluster.nodes[0].gpu, cluster.machines[0].gpus[0].tflops) == ("Acme Z9", 700)


def test_busy_gpus_are_left_alone_and_keep_their_places():
    pool = Simulated({"a": Machine(speeds=(0.3, 1.0, 1.0, 1.0), busy=(1,)), "b": Machine(busy=(0,))})
    cluster = pool.profile()
    assert pool.touched == {GpuRef("a", 0), GpuRef("a", 2), GpuRef("a", 3)}
    assert [node.gpu for node in cluster.nodes] == [("H100-SXM-slower-1", *["H100-SXM"] * 3)]
    assert warned(cluster, "b is left out", "busy")
    assert any("a:1 was busy" in assumption for assumption in cluster.profile.assumptions)


@pytest.mark.parametrize("answers", range(7))
@pytest.mark.parametrize("silent", ["n000", "n002"])
def test_a_node_that_falls_silent_at_any_point_is_reported_and_the_rest_are_profiled(silent, answers):
    machines = placed("eeeww", speeds=(1.0, 1.0))
    machines[silent].answers = answers
    cluster = Simulated(machines).profile()
    assert cluster.profile.warnings == tuple(warned(cluster, f"{silent} is left out", "did not answer")) != ()
    del machines[silent]
    assert regions(cluster) == true_regions(machines)


@pytest.mark.parametrize("label", ["", "ohio"])
def test_nodes_that_cannot_reach_the_others_or_their_gpus_are_reported(label):
    machines = placed("eee", label=label) | {"blind": Machine("e", cuda=False)}
    cluster = Simulated(machines, cables={("n000", "n001"): 0, ("n000", "n002"): 0}).profile()
    assert regions(cluster) == [["n001", "n002"]]
    assert warned(cluster, "n000 is left out", "ports")
    assert warned(cluster, "blind is left out", "finds no GPU")


@pytest.mark.parametrize("rate", [0, 0.1])
@pytest.mark.parametrize("pair", [("n000", "n002"), ("n001", "n003")])
def test_one_bad_pair_is_flagged_and_does_not_decide_its_link(pair, rate):
    cluster = Simulated(placed("eeww"), cables={pair: rate}).profile()
    assert (len(cluster.nodes), [link.gbps for link in cluster.links]) == (4, [5])
    assert cluster.profile.warnings == tuple(warned(cluster, *pair)) != ()


def test_real_processes_join_again_after_a_failed_rendezvous(tmp_path, monkeypatch):
    def died(*_):
        raise RuntimeError("it died")

    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    a, b, c = (GpuRef(name, 0) for name in "abc")
    dead = SimpleNamespace(gpu_id="", submit=died, restart=lambda: None)
    with closing(LocalProber("")) as first, closing(LocalProber("")) as second:
        open_store = partial(file_store, str(tmp_path))
        hasty, patient = (ProberPool({a: first, b: second, c: dead}, open_store, wait) for wait in (1, 300))
        patient.run(dict.fromkeys((a, b), ("gpu_probes:synchronize",)))
        assert hasty.run_collective("link_probes:all_reduce", [ProbeGroup([a, c])]) == [None]
        assert "it died" in hasty.excluded["c"]
        assert patient.run_collective("link_probes:all_reduce", [ProbeGroup([a, b])])[0].median > 0


def test_with_no_node_left_it_is_an_error_that_gives_each_reason():
    with pytest.raises(RunError, match=r"(?s)no node could be profiled.*a is left out.*busy"):
        Simulated({"a": Machine(busy=(0,))}).profile()


def test_a_crew_does_not_wait_for_a_process_that_is_stuck_or_has_failed():
    def prober(outcome):
        future = Future()
        if outcome:
            (future.set_exception if isinstance(outcome, Exception) else future.set_result)(outcome)
        return SimpleNamespace(gpu_id="0", submit=lambda *_: future)

    outcomes = {"sound": "yes", "stuck": None, "broken": ValueError("Traceback\nout of memory\n")}
    pool = ProberPool({GpuRef(name, 0): prober(outcome) for name, outcome in outcomes.items()}, None, 0.01)
    assert pool.run(dict.fromkeys(pool.probers, ("any",))) == {GpuRef("sound", 0): "yes"}
    assert pool.excluded == {
        "stuck": "its GPU 0 did not answer in 0.01 s, which --wait sets",
        "broken": "its GPU 0 failed (out of memory)",
    }


def test_the_driver_says_which_gpus_are_busy(tmp_path, monkeypatch):
    rows = ["0, GPU-a, NVIDIA L4, 23034, 400, 3", "1, GPU-b, NVIDIA L4, 23034, 20000, 0"]
    rows += ["2, GPU-c, NVIDIA L4, 23034, 900, 97", "3, GPU-d, NVIDIA GB10, [N/A], [N/A], [N/A]"]
    (tool := tmp_path / "nvidia-smi").write_text("#!/bin/sh\n" + "".join(f"echo '{row}'\n" for row in rows))
    tool.chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path))
    assert [describe().card(gpu).busy for gpu in ("0", "GPU-b", "2", "3")] == [False, True, True, False]


def test_a_sample_shrugs_off_one_wild_trial():
    assert Sample.of([9, 10, 11, 10, 90]) == approx((10, 0.1))
