import pytest
from pydantic import ValidationError

from hetrl.catalog.gpus import find_gpu
from hetrl.errors import InputError
from hetrl.spec.load import load_cluster

TINY = {"tflops": 0.01, "memory_gib": 0.05, "memory_gbyte_s": 1}


def node(name="a", **keys):
    return {"name": name, "gpu": "L4", "gpus": 2} | keys


def link(a, b, **keys):
    return {"between": [a, b], "gbps": 5} | keys


def two_regions(*links):
    return {"nodes": [node(region="ohio"), node("b", region="paris")], "links": list(links)}


def test_expands_counts():
    cluster = load_cluster({"nodes": [node(count=2, price_per_hour=0), node("b", count=1), node("c")]})
    assert [machine.name for machine in cluster.machines] == ["a-0", "a-1", "b-0", "c"]
    first = cluster.machines[0]
    assert (first.gpus, first.region, first.nic_gbps, first.price_per_hour) == (
        (find_gpu("L4"),) * 2,
        "",
        None,
        0,
    )


def test_mixed_and_cpu_only_nodes():
    nodes = [{"name": "a", "gpu": ["L4", "L40S"], "region": "ohio"}, {"name": "head", "gpus": 0}]
    machines = load_cluster({"nodes": nodes}).machines
    assert [[gpu.name for gpu in machine.gpus] for machine in machines] == [["L4", "L40S"], []]


def test_an_override_holds_under_every_spelling():
    cluster = load_cluster({"nodes": [node(gpu="NVIDIA L4")], "gpu_types": {"l4": {"tflops": 99}}})
    gpu = cluster.machines[0].gpus[0]
    assert (gpu.name, gpu.tflops, gpu.memory_gib) == ("L4", 99, find_gpu("L4").memory_gib)
    assert dict(gpu.sources)["tflops"] == "the cluster's gpu_types"


def test_new_types():
    types = {"tiny": TINY, "given": TINY | {"host_gbyte_s": 4}, "slice": {"like": "L40S", "memory_gib": 10}}
    cluster = load_cluster({"nodes": [node(gpu=["Tiny", "given", "slice"], gpus=3)], "gpu_types": types})
    tiny, given, piece = cluster.machines[0].gpus
    assert (tiny.name, tiny.tflops, tiny.memory_gib) == ("tiny", 0.01, 0.05)
    assert set(tiny.assumed) - set(given.assumed) == {"host_gbyte_s"}
    assert (piece.name, piece.memory_gib, piece.tflops) == ("slice", 10, find_gpu("L40S").tflops)


def test_a_region_with_no_node_can_carry_traffic():
    cluster = load_cluster(
        two_regions(link("ohio", "hub", latency_ms=0), link("hub", "paris", per_node="Yes"))
    )
    assert [(hop.latency_ms, hop.per_node) for hop in cluster.links] == [(0, False), (None, True)]


def test_loads_at_the_limits():
    nodes = [node(f"n{i}", count=256, gpus=1, region=f"r{i}") for i in range(64)]
    links = [link(f"r{i}", f"r{i + 1}", gbps=0.001) for i in range(63)]
    assert len(load_cluster({"nodes": nodes, "links": links}).machines) == 16_384


def test_is_frozen_and_a_copy_has_its_own_machines():
    cluster = load_cluster({"nodes": [node(), node("b")]})
    with pytest.raises(ValidationError, match="frozen"):
        cluster.name = "other"
    assert len(cluster.model_copy(update={"nodes": cluster.nodes[:1]}).machines) == 1


@pytest.mark.parametrize(
    ("nodes", "field", "words"),
    [
        ([], "nodes", "no GPU"),
        ([{"name": "head", "gpus": 0}], "nodes", "no GPU"),
        (node(), "nodes", "expected a list"),
        (["a"], "nodes[0]", "expected keys with values, not 'a'"),
        ([{"name": "a", "gpu": "L4"}], "nodes[0].gpus", "missing; add it, as in `gpus: 8`"),
        ([node(gpu=None)], "nodes[0].gpu", "missing"),
        ([node(gpus=0)], "nodes[0].gpus", "CPU-only"),
        ([node(gpu=["L4"])], "nodes[0].gpus", "is 2, but gpu lists 1"),
        ([node(), node("b", gpu="A100")], "nodes[1].gpu", "A100-SXM-40GB"),
        ([node(nic_gpbs=1)], "nodes[0].nic_gpbs", "nearest known one is 'nic_gbps'"),
        ([node(nic_gbps=0)], "nodes[0].nic_gbps", "0 is too small"),
        ([node(count=-1)], "nodes[0].count", "-1 is too small"),
        ([node("a:1")], "nodes[0].name", "has a ':'"),
        ([node(count=2), node("a-1")], "nodes[1].name", "nodes[0] already has a node named 'a-1'"),
        ([node("\xe9"), node("e\u0301")], "nodes[1].name", "already has"),
        ([node(region="ohio"), node("b")], "nodes[1].region", "give it a region too"),
        ([node(region="ohio"), node("b", region="Ohio")], "nodes[1].region", "unless you meant 'ohio'"),
        ([node(count=8193)], "nodes", "16,386 GPUs are over the limit of 16,384"),
        ([node(count="8193")], "nodes", "16,386 GPUs are over the limit of 16,384"),
        ([node(), node("b", gpu=None, gpus=0, count=16_384)], "nodes", "16,385 nodes"),
        ([node(f"n{i}", region=f"r{i}") for i in range(65)], "nodes", "65 regions"),
    ],
)
def test_refuses_bad_nodes(nodes, field, words):
    with pytest.raises(InputError) as caught:
        load_cluster({"nodes": nodes})
    assert (caught.value.source, caught.value.field) == ("cluster", field)
    assert words in caught.value.problem


@pytest.mark.parametrize(
    ("links", "field", "words"),
    [
        ([], "nodes[1].region", "'paris' has no path to 'ohio'"),
        ([link("ohio", "pariss")], "nodes[1].region", "is 'paris', but links[0].between has 'pariss'"),
        ([link("ohio", "paris"), link("ohio", "pariss")], "links[1].between", "did you mean 'paris'?"),
        ([link("ohio", "ohio")], "links[0].between", "to itself"),
        ([link("ohio", "paris"), link("paris", "ohio")], "links[1].between", "links[0] already joins"),
        ([{"between": "ohio", "gbps": 1}], "links[0].between", "expected two regions"),
        ([link("ohio", "paris", per_node=2)], "links[0].per_node", "true or false"),
    ],
)
def test_refuses_bad_links(links, field, words):
    with pytest.raises(InputError) as caught:
        load_cluster(two_regions(*links))
    assert caught.value.field == field
    assert words in caught.value.problem


@pytest.mark.parametrize(
    ("types", "field", "words"),
    [
        ({"my-gpu": {"tflops": 1}}, "gpu_types.my-gpu", "add memory_gib and memory_gbyte_s"),
        ({"my-gpu": {"like": "A100"}}, "gpu_types.my-gpu.like", "A100-SXM-40GB"),
        ({"L4": TINY, "NVIDIA L4": TINY}, "gpu_types.NVIDIA L4", "also describes L4"),
        (dict.fromkeys(range(257), TINY), "gpu_types", "257 types are over the limit of 256"),
        ({"my-gpus": TINY}, "nodes[0].gpu", "did you mean 'my-gpus'"),
    ],
)
def test_refuses_bad_gpu_types(types, field, words):
    with pytest.raises(InputError) as caught:
        load_cluster({"nodes": [node(gpu="my-gpu")], "gpu_types": types})
    assert caught.value.field == field
    assert words in caught.value.problem
