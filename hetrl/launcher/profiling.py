"""`hetrl profile` of a Ray cluster, or of this machine with no Ray."""

import os
import socket
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from functools import partial

from hetrl.launcher.connection import connected
from hetrl.launcher.dependencies import require_extra
from hetrl.nodes.cores import usable_cores
from hetrl.profiler.live.cluster_probe import NodeResources, Tell, probe_cluster
from hetrl.profiler.live.cluster_spec import cluster_of
from hetrl.profiler.live.measurements import GpuRef
from hetrl.profiler.live.prober_pool import ProberPool, file_store
from hetrl.profiler.live.process import LocalProber
from hetrl.spec.cluster import Cluster


def profile(address: str | None, wait_seconds: float, tell: Tell) -> Cluster:
    """`wait_seconds` is how long a node may take over any one probe."""
    return (
        _profile_machine(wait_seconds, tell) if address is None else _profile_ray(address, wait_seconds, tell)
    )


def _profile_ray(address: str, wait_seconds: float, tell: Tell) -> Cluster:
    require_extra("to profile a cluster", "psutil", "ray")
    with connected(address):
        from hetrl.launcher.ray_probers import ray_probers

        with ray_probers(wait_seconds, tell) as (pool, resources, warnings):
            return cluster_of(probe_cluster(pool, resources, tell), warnings)


def _profile_machine(wait_seconds: float, tell: Tell) -> Cluster:
    require_extra("to profile this machine", "psutil", "torch", "transformers")
    with _local_probers(wait_seconds) as pool:
        gpus = len(pool.probers)
        resources = dict.fromkeys(pool.nodes, NodeResources(gpus, max(1, usable_cores() // gpus)))
        return cluster_of(probe_cluster(pool, resources, tell))


@contextmanager
def _local_probers(wait_seconds: float) -> Iterator[ProberPool]:
    """A process for each GPU, or one for the CPU."""
    from hetrl.launcher.local_cluster import visible_gpus

    loopback = socket.if_indextoname(1)
    os.environ.update(GLOO_SOCKET_IFNAME=loopback, NCCL_SOCKET_IFNAME=f"={loopback}", NCCL_NET="Socket")
    with tempfile.TemporaryDirectory() as folder, ExitStack() as stack:
        probers = {
            GpuRef(socket.gethostname(), gpu): stack.enter_context(closing(LocalProber(gpu_id)))
            for gpu, gpu_id in enumerate(visible_gpus() or [""])
        }
        yield ProberPool(probers, partial(file_store, folder), wait_seconds)
