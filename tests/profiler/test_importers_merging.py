import json
import re

import pytest
from pytest import approx

from hetrl.cost.topology import gpu_link_gbyte_s
from hetrl.errors import InputError
from hetrl.nodes.matching import LiveNode, find_node
from hetrl.profiler.cluster_file import cluster_data, save_cluster
from hetrl.spec.load import load_cluster
from tests.profiler.printouts import RAY_NODES, as_listed, imported, iperf, nccl, ray_node, smi, topo

LAB = {
    "name": "lab",
    "nodes": [
        {"name": "big", "count": 3, "gpu": "tuned", "gpus": 4, "region": "ohio", "price_per_hour": 9},
        {"name": "desk", "gpu": "L4", "gpus": 1, "region": "paris"},
    ],
    "links": [{"between": ["ohio", "paris"], "gbps": 5, "latency_ms": 7, "per_node": True}],
    "gpu_types": {"tuned": {"like": "A100-SXM-80GB", "tflops": 250}},
    "corrections": {"tasks": {"rollout": {"tuned": 1.5}}},
}
PCIE = approx(0.145 * 32, rel=0.5)


@pytest.fixture(autouse=True)
def _folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def warned(cluster, pattern):
    return any(re.search(pattern, warning) for warning in cluster.profile.warnings)


def pairs(one, other):
    return "NV12" if one % 2 == other % 2 else "SYS"


@pytest.mark.parametrize(
    ("texts", "rate"),
    [
        ([smi(), topo()], approx(234)),
        ([smi(), topo(path=pairs)], PCIE),
        ([smi(), topo(path=lambda *_: "PHB")], PCIE),
        ([smi(2), topo(2, lambda *_: "NV4")], approx(78)),
        ([smi(2, "NVIDIA RTX A6000", 49140), topo(2, lambda *_: "NV4")], approx(43.68)),
        ([smi(), topo(path=pairs), nccl(busbw=12)], 12),
        ([smi(), topo(path=pairs), nccl(("box",) * 2)], PCIE),
        ([smi(), nccl(("box",) * 2, busbw=150)], 150),
        ([smi(), nccl(busbw=2.4, size=2**22)], approx(234)),
        ([smi(), nccl(("a", "b") * 4, busbw=20)], approx(234)),
    ],
)
def test_the_bus_is_no_faster_than_the_files_allow(texts, rate):
    assert gpu_link_gbyte_s(imported(*texts).machines[0]) == rate


@pytest.mark.parametrize(
    ("text", "warning"),
    [
        (topo(path=pairs), r"\[\[0, 2\], \[1, 3\]\]"),
        (nccl(size=2**22), "4 MiB is too small"),
        (nccl(size=2**25), "32 MiB is small"),
        (nccl(("box",) * 2), "did not run on all 4"),
        (iperf(streams=1), "lower bound"),
        (iperf(target_bitrate=9e9), "-b held"),
        (iperf(rtt_us=80_000), "80 ms suggests a link"),
        (smi(), "2 lists of like GPUs"),
        (repr([ray_node("a", 1, 2, "A100")]), "Ray has 2 of its 4"),
        (repr([ray_node("a", 1, Resources={"GPU": 4, "CPU": 2})]), "verl pool of its 4 GPUs needs 12"),
    ],
)
def test_what_may_mislead_is_warned_of(text, warning):
    assert warned(imported(smi(), text), warning)


def test_a_measurement_replaces_an_estimate_and_its_assumption():
    estimated = imported(smi(), topo(path=pairs))
    measured = imported(nccl(busbw=12), into=estimated)
    assert [len(cluster.profile.assumptions) for cluster in (estimated, measured)] == [1, 0]
    assert imported(topo(path=pairs), into=measured).nodes[0].gpu_link_gbyte_s == 12


@pytest.mark.parametrize(("typed", "rate"), [(20, 20), (235, PCIE)])
def test_a_typed_bus_stays_unless_the_wiring_rules_it_out(typed, rate):
    spec = {"nodes": [{"name": "a", "gpu": "A100-SXM-80GB", "gpus": 4, "gpu_link_gbyte_s": typed}]}
    assert imported(topo(path=pairs), into=spec).nodes[0].gpu_link_gbyte_s == rate


def test_an_all_reduce_over_hosts_gives_their_nics():
    cluster = imported(nccl(("a", "a", "b", "b"), busbw=20))
    assert [(n.name, n.gpus, n.nic_gbps, n.gpu_link_gbyte_s) for n in cluster.nodes] == [
        *(("a", 2, 160, None), ("b", 2, 160, None))
    ]


@pytest.mark.parametrize(("ranks", "figures"), [(4, (20, None)), (16, (None, 160)), (2, (None, None))])
def test_without_a_list_of_devices_the_rates_tell_how_many_took_part(ranks, figures):
    (node,) = imported(smi(), re.sub("#  Rank.*", "", nccl(("a",) * ranks, busbw=20))).nodes
    assert (node.gpu_link_gbyte_s, node.nic_gbps) == figures


def test_an_update_splits_a_count_and_keeps_the_rest():
    before, after = load_cluster(LAB), imported(smi(), nccl(), into=LAB, node="big-1")
    assert [
        (node.name, node.gpu, node.price_per_hour, node.gpu_link_gbyte_s) for node in after.nodes[:3]
    ] == [*(("big-0", "tuned", 9, None), ("big-1", "tuned", 9, 210), ("big-2", "tuned", 9, None))]
    assert (after.name, after.links, after.corrections) == (before.name, before.links, before.corrections)
    assert after.gpu_types["tuned"].tflops == 250


@pytest.mark.parametrize(("text", "node", "rate"), [(nccl(), "big", 210), (smi(), "big-1", None)])
def test_a_count_stays_whole_while_its_machines_are_alike(text, node, rate):
    big = imported(text, into=LAB, node=node).nodes[0]
    assert (big.count, big.gpu_link_gbyte_s) == (3, rate)


def test_a_saved_cluster_reads_back_and_the_same_files_change_nothing():
    texts = smi(), topo(path=pairs), nccl(size=2**25), iperf(streams=1)
    save_cluster(first := imported(*texts), "cluster.yaml")
    assert cluster_data(imported(*texts, into="cluster.yaml")) == cluster_data(first)


def test_a_new_reading_replaces_the_old_one_and_its_warning():
    cluster = imported(iperf(8), into=imported(smi(), iperf(2, streams=1)))
    assert [reading.figures.get("received_bits_per_s") for reading in cluster.profile.readings] == [None, 8e9]
    assert not cluster.profile.warnings


@pytest.mark.parametrize("ends", [("paris", "ohio"), ("big-2", "desk")])
def test_a_link_takes_the_rate_and_half_the_round_trip(ends):
    (link,) = imported(iperf(2, rtt_us=90_000), into=LAB, link=ends).links
    assert (link.gbps, link.latency_ms, link.per_node, link.measured) == (2, 45, True, ("gbps", "latency_ms"))


def test_an_all_reduce_between_regions_gives_their_link():
    cluster = imported(nccl(("x", "y"), busbw=0.5), into=LAB, link=("ohio", "paris"))
    assert (cluster.links[0].gbps, cluster.links[0].measured, len(cluster.nodes)) == (4, ("gbps",), 2)


def test_totals_over_one_node_are_that_node():
    resources = {"GPU": 2.0, "CPU": 8.0, "node:10.0.0.7": 1.0, "accelerator_type:L4": 1.0}
    assert [(n.name, n.gpu, n.gpus) for n in imported(repr(resources)).nodes] == [("10.0.0.7", "L4", 2)]


def test_a_node_comes_with_its_region_and_link():
    cluster = imported(smi(), iperf(), into=LAB, node="new", region="oslo", link=("oslo", "paris"))
    assert (cluster.nodes[-1].region, cluster.links[-1].between) == ("oslo", ("oslo", "paris"))


def test_iperf_finds_its_nodes_by_their_addresses_in_rays_list():
    assert [node.nic_gbps for node in imported(iperf(), repr(RAY_NODES)).nodes] == [None, 9, 9]


def test_a_card_with_other_memory_than_its_peers_gets_its_own_type():
    cluster = imported(smi(1, "NVIDIA L4", 24570), into=LAB, node="new", region="paris")
    desk, new = (machine.gpus[0] for machine in cluster.machines[-2:])
    assert (desk.memory_gib, new.memory_gib, new.tflops) == (approx(22.494, abs=1e-3), 23.994, desk.tflops)


@pytest.mark.parametrize(("name", "bf16"), [("GeForce GTX 1650", False), ("NVIDIA RTX A2000", True)])
def test_an_unknown_card_gets_its_memory_and_a_warning(name, bf16):
    cluster = imported(smi(1, name, 6144))
    (gpu,) = cluster.machines[0].gpus
    assert (gpu.name, gpu.memory_gib, gpu.bf16, gpu.measured) == (name, 6, bf16, ("memory_gib",))
    assert warned(cluster, "placeholder")


def test_each_gpu_option_goes_to_its_family_and_outlasts_an_update():
    kinds = "A100", "H100", "G", "L4"
    text = repr([ray_node(f"n{number}", number, kind=kind) for number, kind in enumerate(kinds)])
    first = imported(text, gpus=["RTX 4090", "H100 PCIe", "A100-SXM-40GB"])
    for cluster in (first, imported(text, into=first)):
        assert [node.gpu for node in cluster.nodes] == ["A100-SXM-40GB", "H100-PCIe", "RTX-4090", "L4"]


def test_apply_finds_each_ray_node_by_its_name():
    nodes = [ray_node("a", 1, Labels={"hetrl/node": "mine"}), ray_node("b.lab", 2), ray_node("c", 3)]
    nodes += [ray_node("c", 4), ray_node("c", 4, NodeID="id5")]
    live = [
        LiveNode(n["NodeID"], n["NodeManagerAddress"], n["NodeManagerHostname"], n.get("Labels", {}), 4, 4, 9)
        for n in nodes
    ]
    assert [find_node(node.name, live) for node in imported(repr(nodes)).nodes] == live


@pytest.mark.parametrize(
    ("texts", "options", "message"),
    [
        ([smi(), topo(8)], {}, "8 GPUs.*But node has 4 x A100"),
        ([smi(), nccl(gpu="NVIDIA L4")], {}, "But box has 4 x A100"),
        ([smi(), smi(2)], {}, "one machine at a time"),
        ([smi()], {"into": LAB}, "give --node with 'big-0'"),
        ([smi()], {"into": {"nodes": [LAB["nodes"][1]]}}, "give --node desk to replace"),
        ([smi()], {"into": LAB, "node": "new", "region": "oslo"}, "no path.*--link"),
        ([smi()], {"gpus": ["L4"]}, "--gpu: the files leave no GPU open"),
        ([smi()], {"gpus": ["L44"]}, "--gpu: unknown GPU"),
        ([smi()], {"link": ("a", "b")}, "--link: no file here measures a link"),
        ([smi()], {"node": ""}, "--node: .*0 characters"),
        ([iperf()], {"into": LAB}, "--node.*or --link"),
        ([iperf()], {"into": LAB, "node": "dsk"}, "--node: the cluster has no node 'dsk'"),
        ([iperf()], {"into": LAB, "link": ("ohio", "rome")}, "'rome' is neither"),
        ([iperf()], {"into": LAB, "link": ("ohio", "big-0")}, "needs two regions, or two nodes"),
        ([iperf()], {"into": LAB, "region": "ohio"}, "--region: no file here describes a node"),
        ([smi(), iperf(ends=["127.0.0.1"] * 2)], {}, "never left the machine"),
        ([smi(), iperf(protocol="UDP")], {}, "only shows the rate that -b asked for"),
        ([repr([ray_node("a", 1, kind="A100")])], {}, "memory or socket unknown.*A100-SXM-40GB"),
    ],
)
def test_what_does_not_add_up_is_refused(texts, options, message):
    with pytest.raises(InputError, match=message):
        imported(*texts, **options)


def labelled(*regions):
    return json.dumps([ray_node(f"n{i}", i, Labels={"region": name}) for i, name in enumerate(regions, 1)])


@pytest.mark.parametrize(
    ("texts", "regions"),
    [
        ([labelled("ohio", "ohio")], ["ohio", "ohio"]),
        ([labelled("ohio", "paris"), iperf()], ["ohio", "paris"]),
        ([labelled("ohio", "paris")], [None, None]),
    ],
)
def test_rays_regions_are_used_where_links_join_them(texts, regions):
    cluster = imported(*texts)
    assert [node.region for node in cluster.nodes] == regions
    assert warned(cluster, r"labels \(ohio, paris\) are not used") == (None in regions)


@pytest.mark.parametrize("count", [99, 100])
def test_a_list_as_long_as_rays_limit_is_warned_of(count):
    listed = json.dumps([as_listed(ray_node("", number)) for number in range(count)])
    assert warned(imported(listed), "stops.*--limit 10000") == (count == 100)


@pytest.mark.parametrize("header", ["timestamp, name, memory.total [MiB]\n", ""])
def test_a_loop_with_no_index_does_not_multiply_the_gpus(header):
    def rows(*seconds):
        return header + "".join(f"2026/01/05 10:00:{each:06.3f}, NVIDIA L4, 23034 MiB\n" for each in seconds)

    with pytest.raises(InputError, match="timestamps show a loop"):
        imported(rows(0.1, 0.102, 1.1, 1.102))
    assert warned(imported(rows(0.1, 0.102)), "if nvidia-smi looped")


def test_memory_tells_a_card_from_its_siblings():
    cluster = imported(smi(8, "NVIDIA H20", 97871))
    assert cluster.nodes[0].gpu == "H20-96GB"
    assert not warned(cluster, "not in the catalog")


def test_a_ray_node_with_no_csv_is_told_of_the_gpu_option_first():
    listed = json.dumps([ray_node("a", 1, kind="A100"), ray_node("b", 2, kind="A100")])
    with pytest.raises(InputError, match="unknown; give --gpu"):
        imported(listed, smi(), node="a")


def test_a_link_to_a_node_with_no_region_says_so():
    nodes = [{"name": "a", "gpu": "L4", "gpus": 1}]
    with pytest.raises(InputError, match="a has no region"):
        imported(smi(), iperf(), into={"nodes": nodes}, node="l", region="paris", link=("a", "l"))
