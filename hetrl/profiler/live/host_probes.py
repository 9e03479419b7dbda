"""Probes of this host that need no CUDA context."""

import csv
import platform
import re
import socket
import subprocess
from contextlib import suppress
from pathlib import Path

import psutil

from hetrl.cost.constants import GIB
from hetrl.nodes.cores import usable_cores
from hetrl.nodes.fabric import rdma_kind
from hetrl.profiler.live.measurements import HostInfo, SmiGpu
from hetrl.spec.fields import NUMBER

_CGROUP_LIMITS = ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes")
_QUERY = "index,uuid,name,memory.total,memory.used,utilization.gpu"
_DRIVER_SECONDS = 20


def describe() -> HostInfo:
    return HostInfo(
        socket.gethostname(),
        usable_cores(),
        allowed_gib(psutil.virtual_memory().total),
        _cards(),
        rdma_kind(),
    )


def allowed_gib(size: float) -> float:
    """Cap `size` bytes at the container's memory limit, in GiB."""
    for path in _CGROUP_LIMITS:
        with suppress(OSError, ValueError):
            size = min(size, float(Path(path).read_text()))
    return size / GIB


def cpu_name() -> str:
    with suppress(OSError):
        if found := re.search(r"^model name\s*: (.+)", Path("/proc/cpuinfo").read_text(), re.MULTILINE):
            return found[1].strip()
    return platform.machine()


def _cards() -> list[SmiGpu]:
    command = ["nvidia-smi", f"--query-gpu={_QUERY}", "--format=csv,noheader,nounits"]
    try:
        lines = subprocess.check_output(
            command, text=True, stderr=subprocess.DEVNULL, timeout=_DRIVER_SECONDS
        )
    except (OSError, subprocess.SubprocessError):
        return []
    rows = [row for row in csv.reader(lines.splitlines(), skipinitialspace=True) if len(row) == 6]
    return [
        SmiGpu((index, uuid), name, _figure(total) / 1024, _figure(used) / 1024, _figure(load) / 100)
        for index, uuid, name, total, used, load in rows
    ]


def _figure(text: str) -> float:
    return float(text) if NUMBER.fullmatch(text) else 0.0
