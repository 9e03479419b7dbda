"""What nvidia-smi, nccl-tests, iperf3 and Ray print, made up in the same forms."""

import json
from pathlib import Path

from hetrl.profiler.importers.importer import ImportOptions, import_files
from hetrl.spec.load import load_cluster

A100 = "NVIDIA A100-SXM4-80GB"
GIB = 2**30


def saved(*texts):
    for index, text in enumerate(texts):
        Path(f"{index}.txt").write_bytes(text if isinstance(text, bytes) else text.encode())
    return [f"{index}.txt" for index in range(len(texts))]


def imported(*texts, into=None, **options):
    return import_files(saved(*texts), ImportOptions(**options), into and load_cluster(into))


def smi(gpus=4, name=A100, mib=81920):
    return "index, name, memory.total [MiB]\n" + "".join(f"{i}, {name}, {mib} MiB\n" for i in range(gpus))


def topo(gpus=4, path=lambda one, other: "NV12"):
    names = [f"GPU{i}" for i in range(gpus)]
    rows = [["", *names, "NIC0", "CPU Affinity", "NUMA Affinity"]]
    for i in range(gpus):
        rows.append([names[i], *(" X " if i == j else path(i, j) for j in range(gpus)), "PXB", "0-31", "0"])
    return "\n".join(map("\t".join, [*rows, ["NIC0", *["PXB"] * gpus, " X "]])) + "\n"


def nccl(hosts=("box",) * 4, busbw=210.0, size=GIB, *, old=False, share=2, op="sum", root=-1, gpu=A100):
    """Bus bandwidth is `share` * (n - 1) / n of the algorithm's."""
    lines = ["# nThread 1 nGpus 1 minBytes 8 maxBytes 1073741824 step: 2(factor)", "# Using devices"]
    for rank, host in enumerate(hosts):
        device, group = hosts[:rank].count(host), "" if old else "Group  0 "
        lines.append(f"#  Rank {rank:2} {group}Pid  77 on {host} device {device:2} [0x{device:02x}] {gpu}")
    for bytes_, rate in ((8, 0.001), (size // 2, busbw / 2), (size, busbw)):
        algbw = rate / (share * (len(hosts) - 1) / len(hosts))
        half = f"{bytes_ / algbw / 1e3:8.0f} {algbw:7.2f} {rate:7.2f} {'2e-07' if old else 0:>6}"
        lines.append(f"{bytes_:12} {bytes_ // 4:12} float {op:>6} {'' if old else root:>6} {half} {half}")
    return "\n".join([*lines, "# Out of bounds values : 0 OK", "# Avg bus bandwidth    : 33.3", ""])


def iperf(gbps=9.0, streams=4, rtt_us=300, end=(), ends=("10.0.0.1", "10.0.0.2"), **test):
    start = {"connected": [{"local_host": ends[0], "remote_host": ends[1]}]}
    totals = {
        "streams": [{"sender": {"mean_rtt": rtt_us}}] * streams,
        "sum_sent": {"bits_per_second": 1.1e9 * gbps, "retransmits": 0},
        "sum_received": {"bits_per_second": 1e9 * gbps},
    }
    start["test_start"] = {"protocol": "TCP", "num_streams": streams} | test
    return json.dumps({"start": start, "intervals": [], "end": totals | dict(end)}, indent="\t")


IPERF_TEXT = """Connecting to host 10.0.0.2, port 5201
[  5] local 10.0.0.1 port 40001 connected to 10.0.0.2 port 5201
[  7] local 10.0.0.1 port 40002 connected to 10.0.0.2 port 5201
[ ID] Interval           Transfer     Bitrate         Retr  Cwnd
[  5]   0.00-1.00   sec   500 MBytes  4.19 Gbits/sec    3   1.10 MBytes
[  7]   0.00-1.00   sec   500 MBytes  4.19 Gbits/sec    0   1.10 MBytes
[SUM]   0.00-1.00   sec  1000 MBytes  8.39 Gbits/sec    3
- - - - - - - - - - - - - - - - - - - - - - - - -
[  5]   0.00-10.00  sec  5.36 GBytes  4.60 Gbits/sec    9             sender
[  5]   0.00-10.04  sec  5.26 GBytes  4.50 Gbits/sec                  receiver
[  7]   0.00-10.00  sec  5.36 GBytes  4.60 Gbits/sec    2             sender
[  7]   0.00-10.04  sec  5.26 GBytes  4.50 Gbits/sec                  receiver
[SUM]   0.00-10.00  sec  10.7 GBytes  9.20 Gbits/sec   11             sender
[SUM]   0.00-10.04  sec  10.5 GBytes  9.00 Gbits/sec                  receiver
"""

RAY_STATUS = """======== Autoscaler status: 2026-01-05 10:00:00.000000 ========
Active:
 1 node_aa
Idle:
 2 workers
Pending:
 1 late

Total Usage:
 2.0/96.0 CPU
 3.0/12.0 GPU (2.0 used of 4.0 reserved in placement groups)
 0B/700.00GiB memory
"""


def ray_node(host, number, gpus=4, kind="L40S", **more):
    resources = {"CPU": 48.0, "memory": 70.0 * GIB, "object_store_memory": 30.0 * GIB}
    resources |= {"GPU": float(gpus), f"accelerator_type:{kind}": 1.0} if gpus else {}
    names = {"NodeID": f"id{number}", "NodeManagerAddress": f"10.0.0.{number}", "NodeManagerHostname": host}
    return names | {"Alive": True, "Resources": resources} | more


def as_listed(node):
    """As `ray list nodes` has it."""
    return {
        "node_id": node["NodeID"],
        "node_ip": node["NodeManagerAddress"],
        "state": "ALIVE" if node["Alive"] else "DEAD",
        "resources_total": node["Resources"] | {"memory": "70.000 GiB", "object_store_memory": "30.000 GiB"},
    }


RAY_NODES = [
    ray_node("head", 9, 0),
    ray_node("a", 1),
    ray_node("b", 2, 2, "L4"),
    ray_node("c", 3, Alive=False),
]
