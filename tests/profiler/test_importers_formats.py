import json
import pprint
import random
import re
from contextlib import suppress

import pytest
import yaml
from pytest import approx

from hetrl.errors import InputError
from tests.profiler.printouts import (
    A100,
    IPERF_TEXT,
    RAY_NODES,
    RAY_STATUS,
    as_listed,
    imported,
    iperf,
    nccl,
    smi,
    topo,
)

MACHINE = [smi(), topo(), nccl(), iperf()]
LISTED = list(map(as_listed, RAY_NODES))
UDP = {"sum_received": None, "sum": {"bits_per_second": 12e9, "lost_percent": 25}}


@pytest.fixture(autouse=True)
def _folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def prefixed(prefix):
    return lambda text: "".join(prefix + line for line in text.splitlines(keepends=True))


@pytest.mark.parametrize(
    "save",
    [
        lambda text: text.replace("\n", "\r\n").encode("utf-16"),
        lambda text: f"me@box:~$ nvidia-smi --query-gpu=index,name,memory.total --format=csv\n{text}\n$ exit",
        prefixed("[1,0]<stdout>:"),
        prefixed("2026-01-05T10:00:00.123456789Z "),
        prefixed("[2026-01-05 10:00:00,123] INFO: "),
        prefixed("\x1b[36m(Probe pid=12, ip=10.0.0.1)\x1b[0m "),
        prefixed("[pod/probe-1/main] "),
        prefixed(" 0: "),
        prefixed("box: "),
    ],
)
@pytest.mark.parametrize(
    "texts", [MACHINE, [smi(), IPERF_TEXT], [yaml.dump(LISTED)], [pprint.pformat(RAY_NODES)]]
)
def test_how_a_file_was_saved_does_not_matter(save, texts):
    assert imported(*map(save, texts)) == imported(*texts)


def test_files_may_come_in_any_order_or_as_one():
    assert imported(*MACHINE[::-1]) == imported("\n".join(MACHINE)) == imported(*MACHINE)


@pytest.mark.parametrize(
    "text",
    [
        "name, memory.total [MiB]\nTesla T4, 15360 MiB\nNVIDIA L4, 23034 MiB",
        "memory.free [MiB], memory.total [MiB], name, index\n9, 23034, NVIDIA L4, 1\n9, 15360, Tesla T4, 0",
        "gpu_name;Memory Total (MiB);pci.bus_id\nNVIDIA L4;23034;0000:B1:00.0\nTesla T4;15360;0000:1a:00.0",
        "Tesla T4, 100 MiB, 15360 MiB, P0\nNVIDIA L4, 22000 MiB, 23034 MiB, P8",
        "1, 1590, NVIDIA L4, 23034, 1324021044556\n0, 1590, Tesla T4, 15360, 1324021044557",
        "0, Tesla T4, 15360\n1, NVIDIA L4, 23034\n" * 3,
    ],
)
def test_csv_columns_are_found_by_header_or_by_content(text):
    (machine,) = imported(text).machines
    assert [(gpu.name, gpu.memory_gib, gpu.measured) for gpu in machine.gpus] == [
        ("T4", 15, ("memory_gib",)),
        ("L4", 22.494, ("memory_gib",)),
    ]


def test_lines_of_several_hosts_are_several_nodes():
    cluster = imported(prefixed("a: ")(smi(2)) + prefixed("b: ")(smi(3)))
    assert [(node.name, node.gpus) for node in cluster.nodes] == [("a", 2), ("b", 3)]


@pytest.mark.parametrize("text", [nccl(), nccl(old=True), nccl(share=1, busbw=99) + nccl()])
def test_the_bus_is_the_all_reduce_at_its_largest_size(text):
    (node,) = imported(text).nodes
    assert (node.name, node.gpu, node.gpus) == ("box", "A100-SXM-80GB", 4)
    assert (node.gpu_link_gbyte_s, node.measured) == (210, ("gpu_link_gbyte_s",))


@pytest.mark.parametrize(
    ("text", "gbps"),
    [
        (iperf(), 9),
        (iperf(end={"sum_received_bidir_reverse": {"bits_per_second": 4e9}}), 4),
        (iperf(end=UDP), 9),
        (iperf(2, streams=1) + iperf(8) + iperf(7, reverse=1), 7),
        ("\n".join(json.dumps({"event": k, "data": v}) for k, v in json.loads(iperf()).items()), 9),
        (IPERF_TEXT, 9),
        (IPERF_TEXT.replace("9.00 Gbits", "1000 MBytes"), 8.388608),
        (
            "[  5][TX-C]  0.00-10.00 sec  1.1 GBytes  940 Mbits/sec   receiver\n"
            "[  7][RX-C]  0.00-10.00 sec  0.5 GBytes  410 Mbits/sec   receiver",
            0.41,
        ),
        ("[  5]  0.00-10.04 sec  1.1 GBytes  950 Mbits/sec  0.012 ms  500/1000 (50%)  receiver", 0.95),
    ],
)
def test_iperf_gives_what_was_received_in_the_slower_direction(text, gbps):
    (node,) = imported(smi(), text).nodes
    assert (node.nic_gbps, node.measured) == (approx(gbps), ("nic_gbps",))


@pytest.mark.parametrize(
    ("texts", "names"),
    [
        ([f">>> ray.nodes()\n{RAY_NODES!r}"], ["head", "a", "b"]),
        ([json.dumps(LISTED), json.dumps(RAY_NODES, indent=1)], ["head", "a", "b"]),
        ([json.dumps(LISTED)], ["10.0.0.9", "10.0.0.1", "10.0.0.2"]),
        (
            [yaml.dump(LISTED, indent=4, explicit_start=True, explicit_end=True)],
            ["10.0.0.9", "10.0.0.1", "10.0.0.2"],
        ),
    ],
)
def test_ray_gives_its_living_nodes(texts, names):
    cluster = imported(*texts)
    assert [node.name for node in cluster.nodes] == names
    assert [(node.gpu, node.gpus, node.host_memory_gib) for node in cluster.nodes] == [
        *((None, 0, 100), ("L40S", 4, 100), ("L4", 2, 100))
    ]
    assert "dead" in cluster.profile.warnings[0]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "is empty"),
        ("nodes:\n  - {name: a, gpus: 0}", "give it with --into"),
        ("NVIDIA Release 24.01 (build 7)", "no table or result"),
        (f"name, mig.mode.current\n{A100}, Enabled", "MIG is enabled on GPU 0"),
        (f"{A100}, [Insufficient Permissions]", "memory of .* is unknown.*MIG"),
        (f"{A100}, 9728 MiB", "9728 may not be the total memory"),
        ("name\nNVIDIA GeForce RTX 3060", "not in the catalog, and its memory is unknown"),
        ("index, memory.total [MiB]\n0, 81920 MiB", "81920 MiB.*GPU model is missing"),
        (smi()[:-12], "line 5: has 2 columns where the table has 3"),
        (topo(), r"4 GPUs, NVLink \(NV12\).*GPU model is missing"),
        (topo().partition("GPU3\tNV")[0], "lacks rows"),
        (nccl(share=1), "not an all-reduce"),
        (nccl(root=0), "not an all-reduce"),
        (nccl(op="none"), "not an all-reduce"),
        ("# Collective test starting: sendrecv_perf\n" + nccl(("box",) * 2), "sendrecv, not an all-reduce"),
        (nccl().replace("0 OK", "7 FAILED"), "7 FAILED"),
        (nccl().partition("float")[0], "no results"),
        (iperf(), "9 Gbit/s received over 4 TCP streams, with a mean RTT of 0.3 ms.*--into"),
        (iperf()[:-30], "cut off"),
        (IPERF_TEXT.rpartition("[SUM]")[0], "no final rate"),
        ('{"intervals": [], "end": {}, "error": "unable to connect"}', "unable to connect"),
        ("iperf3: error - the server is busy", "server is busy"),
        (RAY_STATUS, "only totals: 12 GPUs and 96 CPUs on 3 nodes, no GPU model, 7 of the GPUs free"),
        (repr(RAY_NODES)[:-40], "cut off"),
        (repr(RAY_NODES[:1]), "No living node in its list has a GPU"),
    ],
)
def test_a_file_that_makes_no_cluster_is_told_what_it_lacks(text, message):
    with pytest.raises(InputError, match=f"^0.txt: .*{message}"):
        imported(text)


ODD = [
    "",
    "0",
    "-1",
    "1e999",
    "9" * 400,
    "null",
    "[]",
    "{}",
    '"x"',
    "[N/A]",
    "\n",
    ":",
    "\0",
    "٣",
    "True",
    "X",
]
SEEDS = [*MACHINE, IPERF_TEXT, RAY_STATUS, repr(RAY_NODES), yaml.dump(LISTED), nccl(("a", "a", "b", "b"))]


def mutated(text, rng):
    words = re.findall(r"[\w.]+|.", text, re.DOTALL)
    for _ in range(rng.randint(1, 4)):
        at, length = rng.randrange(len(words) + 1), rng.choice([0, 1, 1, 1, 30])
        words[at : at + length] = rng.choice(
            [[rng.choice(ODD)], words[at : at + length] * 2, rng.choices(ODD, k=2)]
        )
    return "".join(words)


@pytest.mark.parametrize("seed", range(len(SEEDS)))
def test_damage_gives_a_cluster_or_an_input_error(seed):
    rng, clusters = random.Random(seed), []
    for _ in range(60):
        with suppress(InputError):
            clusters.append(imported(mutated(SEEDS[seed], rng), smi(), node="a"))
    assert clusters
