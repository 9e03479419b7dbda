"""The outputs that people paste most: nvidia-smi's for people, AMD's, Slurm's, kubectl's and perftest's."""

import json
import random
from contextlib import suppress

import pytest
import yaml

from hetrl.errors import InputError
from hetrl.profiler.importers.importer import ImportOptions, import_text
from tests.profiler.listings import (
    AMD_STATIC,
    DESCRIBED,
    H100,
    ROCM_TABLE,
    kubernetes_node,
    perftest,
    rocm,
    scontrol,
    smi_list,
    smi_query,
    smi_table,
)
from tests.profiler.printouts import imported, iperf, smi, topo
from tests.profiler.test_importers_formats import mutated

A100 = "A100-SXM-80GB"
NODES = {"apiVersion": "v1", "items": [kubernetes_node("a"), kubernetes_node("head", None, None)]}
ROCM_JSON = {f"card{i}": {"Card Series": "AMD Instinct MI325X", "GFX Version": "gfx942"} for i in range(3)}
CASES = [
    (smi_table(), {"node": (2, "H100-SXM")}),
    (smi_table("NVIDIA A100-SXM...", memory="0MiB / 40960MiB", mig="N/A"), {"node": (2, "A100-SXM-40GB")}),
    (smi_table("NVIDIA GeForce RTX 4090", 1, "9MiB / 24564MiB", "WDDM"), {"node": (1, "RTX-4090")}),
    (smi_table("NVIDIA H100 80G...") + smi_list(), {"node": (2, "H100-SXM")}),
    (smi_list(gpus=4), {"node": (4, "H100-SXM")}),
    (smi_query(), {"node": (2, "H100-SXM")}),
    ("GPU models and configuration : GPU 0: NVIDIA L4\nNvidia driver version : 570\n", {"node": (1, "L4")}),
    (
        "GPU models and configuration:\nGPU 0: NVIDIA L40S\nGPU 1: NVIDIA L40S\n" + topo(2),
        {"node": (2, "L40S")},
    ),
    (rocm(), {"node": (2, "MI300X")}),
    (rocm("Aqua Vanjaram [Instinct MI300X]"), {"node": (2, "MI300X")}),
    (rocm("N/A"), {"node": (2, "MI300X")}),
    (ROCM_TABLE, {"node": (2, "MI300X")}),
    (AMD_STATIC, {"node": (2, "MI300X")}),
    (json.dumps(ROCM_JSON), {"node": (3, "MI325X")}),
    (
        scontrol("a", "gpu:h200:8(S:0,1),shard:64") + scontrol("b", "(null)"),
        {"a": (8, "H200-SXM"), "b": (0,)},
    ),
    (scontrol("a", "gpu:nvidia_h100_80gb_hbm3:4", between=" "), {"a": (4, "H100-SXM")}),
    (scontrol("a", "gpu:l4:1,gpu:t4:2"), {"a": (3, "L4", "T4")}),
    ("g1 gpu:l40s:4(S:0-1)\ng1 gpu:l40s:4(S:0-1)\nc1 (null)\n", {"g1": (4, "L40S"), "c1": (0,)}),
    (
        "PARTITION GRES NODELIST\ngpu* gpu:l4:2 r[1-2]n[08-09],x\n",
        dict.fromkeys(["r1n08", "r1n09", "r2n08", "r2n09", "x"], (2, "L4")),
    ),
    (json.dumps(NODES, indent=4), {"a": (8, A100), "head": (0,)}),
    (yaml.dump(NODES), {"a": (8, A100), "head": (0,)}),
    (DESCRIBED, {"a": (8, A100)}),
    (
        json.dumps(kubernetes_node("a", "1", None, **{"cloud.google.com/gke-accelerator": "nvidia-l4"})),
        {"a": (1, "L4")},
    ),
    (
        json.dumps(
            kubernetes_node(
                "a", "8", "NVIDIA-L4-SHARED", **{"nvidia.com/gpu.replicas": "4", "nvidia.com/gpu.count": "2"}
            )
        ),
        {"a": (2, "L4")},
    ),
]


@pytest.fixture(autouse=True)
def _folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def gpus(cluster):
    return {
        own.name: (len(own.gpus), *dict.fromkeys(gpu.name for gpu in own.gpus)) for own in cluster.machines
    }


@pytest.mark.parametrize(("text", "expected"), CASES)
def test_each_gives_its_nodes_however_it_was_saved_or_pasted(text, expected):
    assert gpus(found := imported(text)) == expected
    typed = f"me@box:~$ some-command\n{text}\nme@box:~$ "
    assert imported(typed.replace("\n", "\r\n").encode("utf-16")) == found
    assert import_text(typed.replace("\n", "\r\n"), ImportOptions()) == found


def test_memory_and_regions_are_taken_and_nodes_that_take_no_job_are_named():
    found = imported(
        scontrol("a", "gpu:l4:1") + scontrol("b", "gpu:l4:1", "IDLE+DRAIN") + scontrol("c", "gpu:1g.10gb:7")
    )
    assert [(own.name, own.host_memory_gib) for own in found.machines] == [("a", 500)]
    assert "b (idle+drain), c (MIG slices)" in found.profile.warnings[0]
    items = [
        kubernetes_node("a", **{"topology.kubernetes.io/region": "east"}),
        kubernetes_node("b", ready="Unknown"),
    ]
    found = imported(json.dumps({"items": items}))
    assert [(own.name, own.host_memory_gib, own.region) for own in found.machines] == [("a", 1000, "east")]
    assert "b (not ready)" in found.profile.warnings[0]


def test_an_ambiguous_gres_is_asked_about_and_the_answer_is_taken():
    text = "a gpu:a100:4\nb gpu:h100:8\n"
    with pytest.raises(
        InputError, match=f"'a100' leaves the GPU's memory or socket unknown; give --gpu with .*{A100}"
    ):
        imported(text)
    assert gpus(imported(text, gpus=["H100-PCIe", A100])) == {"a": (4, A100), "b": (8, "H100-PCIe")}


@pytest.mark.parametrize(
    ("texts", "gbps"),
    [
        ([perftest((65536, 189.5))], 189.5),
        ([perftest((2, 0.1), (65536, 11000), (2**23, 11920.93), unit="MB/sec")], 100),
        ([perftest((65536, 380), title="RDMA_Write Bidirectional BW Test")], 190),
        ([perftest((65536, 150)) + perftest((65536, 190)), perftest((65536, 185), device="mlx5_1")], 375),
        ([perftest((65536, 189.5)), iperf()], 189.5),
    ],
)
def test_perftest_gives_the_sum_over_a_nodes_nics_one_way(texts, gbps):
    assert imported(smi(), *texts).nodes[0].nic_gbps == gbps


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (smi_table(mig="Enabled"), "MIG is enabled on GPU 0"),
        (smi_list(under="  MIG 3g.40gb Device 0: (UUID: MIG-1)\n"), "MIG is enabled"),
        (smi_table("NVIDIA GeForce ..."), "GPU model is missing"),
        (smi_table("NVIDIA H100 80G..."), "give --gpu with .*H100-PCIe"),
        (smi_table(H100, memory="Not Supported"), "memory .* is unknown"),
        ("GPU[0] : Card Series: AMD Instinct MI210\n", "add the output of `rocm-smi"),
        ("GPU models and configuration: AMD Instinct MI300X (gfx942)\n", "not how many .*`rocm-smi"),
        ("PARTITION AVAIL NODES STATE NODELIST\ngpu* up 2 idle g[1-2]\n", "no GRES column"),
        ("a gpu:8\n", "GPU model is missing"),
        ("NODELIST GRES\na gpu:nvidia_h100_80g\n", "is cut off"),
        ("n[1-999999999] gpu:l4:1\n", "is over 16,384 nodes"),
        ("a gpu:l4:999999999\n", "is not a number of GPUs"),
        ("NAME STATUS ROLES AGE VERSION\na Ready <none> 3d v1.31.0\n", "kubectl get nodes -o json"),
        (perftest((2, 0.1)), "no rate for messages of 4 KiB"),
        (perftest((65536, 189.5)), "189.5 Gbit/s on mlx5_0.*--into"),
    ],
)
def test_what_makes_no_cluster_is_told_what_it_lacks(text, message):
    with pytest.raises(InputError, match=message):
        imported(text)


@pytest.mark.parametrize("text", [*(text for text, _ in CASES), smi() + perftest((65536, 100))])
def test_damage_gives_a_cluster_or_an_input_error(text):
    rng, clusters = random.Random(0), []
    for _ in range(25):
        with suppress(InputError):
            clusters.append(import_text(mutated(text, rng), ImportOptions()))
    assert clusters
