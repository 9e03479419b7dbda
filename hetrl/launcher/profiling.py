"""`hetrl profile` of a Ray cluster, or of this machine with no Ray."""

import os
import socket
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from functools import partial

from hetrl.launcher.connection import connected
from hetrl.launcher.extra import require_extra
from hetrl.profiler.live.crew import Crew
from hetrl.profiler.live.findings import Place
from hetrl.profiler.live.meeting import file_store
from hetrl.profiler.live.process import LocalProber
from hetrl.profiler.live.survey import Listing, Tell, take_survey
from hetrl.profiler.live.writing import cluster_of
from hetrl.solver.cores import usable_cores
from hetrl.spec.cluster import Cluster


def profile(address: str | None, wait_seconds: float, tell: Tell) -> Cluster:
    """`wait_seconds` is how long a node may take over any one probe."""
    return (
        _profile_machine(wait_seconds, tell) if address is None else _profile_ray(address, wait_seconds, tell)
    )


def _profile_ray(address: str, wait_seconds: float, tell: Tell) -> Cluster:
    require_extra("to profile a cluster", "psutil", "ray")
    with connected(address):
        from hetrl.launcher.probers import ray_crew

        with ray_crew(wait_seconds, tell) as (crew, listings, warnings):
            return cluster_of(take_survey(crew, listings, tell), warnings)


def _profile_machine(wait_seconds: float, tell: Tell) -> Cluster:
    require_extra("to profile this machine", "psutil", "torch", "transformers")
    with _local_crew(wait_seconds) as crew:
        gpus = len(crew.probers)
        listings = dict.fromkeys(crew.nodes, Listing(gpus, max(1, usable_cores() // gpus)))
        return cluster_of(take_survey(crew, listings, tell))


@contextmanager
def _local_crew(wait_seconds: float) -> Iterator[Crew]:
    """A process for each GPU, or one for the CPU."""
    from hetrl.launcher.machine import visible_gpus

    os.environ.setdefault("GLOO_SOCKET_IFNAME", socket.if_indextoname(1))  # loopback
    with tempfile.TemporaryDirectory() as folder, ExitStack() as stack:
        probers = {
            Place(socket.gethostname(), gpu): stack.enter_context(closing(LocalProber(gpu_id)))
            for gpu, gpu_id in enumerate(visible_gpus() or [""])
        }
        yield Crew(probers, partial(file_store, folder), wait_seconds)
