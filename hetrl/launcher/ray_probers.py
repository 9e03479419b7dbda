"""A Ray actor on each free GPU, to run probes. Unlike a run, a profile goes on without a node that fails."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import Future, wait
from contextlib import ExitStack, closing, contextmanager
from importlib.metadata import version
from typing import TYPE_CHECKING, Any, NamedTuple

import ray

from hetrl.launcher.gpu_actor import ActorLocation, locate_actor
from hetrl.nodes.listing import live_nodes
from hetrl.nodes.matching import LiveNode, name_for, region_of
from hetrl.profiler.live.cluster_probe import NodeResources, Tell
from hetrl.profiler.live.measurements import GpuRef
from hetrl.profiler.live.prober_pool import ProberPool, Rendezvous, last_line
from hetrl.spec.wording import counted

if TYPE_CHECKING:
    from torch._C._distributed_c10d import Store


class RayProbers(NamedTuple):
    pool: ProberPool
    resources: Mapping[str, NodeResources]
    warnings: Sequence[str]


class _Runner:
    def run(self, function: Callable[..., Any], *arguments: object) -> Any:
        return function(*arguments)


class _RayProber:
    gpu_id = ""  # until its actor has started

    def __init__(self, node: LiveNode, gpus: int) -> None:
        remote: Any = ray.remote(_Runner)
        self._kind = remote.options(num_cpus=0, num_gpus=gpus, label_selector={"ray.io/node-id": node.id})
        self._start()

    def submit(self, function: Callable[..., Any], *arguments: object) -> Future[Any]:
        future: Future[Any] = self._actor.run.remote(function, *arguments).future()
        return future

    def restart(self) -> None:
        self.close()
        self._start()

    def close(self) -> None:
        ray.kill(self._actor)

    def _start(self) -> None:
        self._actor = self._kind.remote()
        self.location: Future[ActorLocation] = self.submit(locate_actor)


@contextmanager
def ray_probers(wait_seconds: float, tell: Tell) -> Iterator[RayProbers]:
    everyone, pool, warnings = live_nodes(), ProberPool({}, _open_store, wait_seconds), []
    nodes = dict(sorted((name_for(node, everyone), node) for node in everyone if node.alive))
    if not (declared := any(node.gpus for node in nodes.values())):
        nodes = {
            name: node._replace(gpus=1, free_gpus=min(1, node.free_cpus)) for name, node in nodes.items()
        }
        warnings.append("Ray has no GPUs. For `apply` to use a node's CPU, start its Ray with --num-gpus 1.")
    for node in everyone:
        if not node.alive and (node.gpus or not declared) and (name := name_for(node, everyone)) not in nodes:
            pool.exclude(name, "Ray lists it as dead")

    with ExitStack() as stack:
        tell(f"Asking Ray for the free GPUs of {counted(sum(n.gpus > 0 for n in nodes.values()), 'node')}.")
        started = {
            name: [
                stack.enter_context(closing(_RayProber(node, int(declared)))) for _ in range(node.free_gpus)
            ]
            for name, node in nodes.items()
            if node.gpus
        }
        wait([prober.location for own in started.values() for prober in own], wait_seconds)
        for name, own in started.items():
            if problem := _problem([prober.location for prober in own], wait_seconds):
                pool.exclude(name, problem if own or declared else "it has no free CPU")
            elif not _add_probers(pool, name, nodes[name].gpus, own) and declared:
                warnings.append(f"Ray's GPUs on {name} are not numbered from 0, as `apply` needs.")
        resources = {
            name: NodeResources(n.gpus, n.cpus_each, region_of(n.labels)) for name, n in nodes.items()
        }
        yield RayProbers(pool, resources, warnings)


def _add_probers(pool: ProberPool, node: str, gpus: int, probers: Sequence[_RayProber]) -> bool:
    """Add the probers that have started. Return whether Ray numbers their GPUs from 0, as a spec does."""
    located = {prober.location.result().gpu_id: prober for prober in probers if prober.location.done()}
    numbered = located.keys() <= set(map(str, range(gpus)))
    for index, gpu_id in enumerate(sorted(located)):
        located[gpu_id].gpu_id = gpu_id
        pool.probers[GpuRef(node, int(gpu_id) if numbered else index)] = located[gpu_id]
    return numbered


def _problem(locations: Sequence[Future[ActorLocation]], seconds: float) -> str | None:
    """Why a node cannot be probed, or None. If only some actors are missing, another job took their GPUs."""
    if not locations:
        return "all of its GPUs are busy"
    if not (done := [location for location in locations if location.done()]):
        return f"it did not answer in {seconds:g} s, which --wait sets"
    for location in done:
        if error := location.exception():
            return f"a probe could not start ({last_line(error)}); is hetrl[run] installed there?"
        if location.result().version != version("hetrl"):
            return f"it has HetRL {location.result().version}; install {version('hetrl')} there"
    return None


def _open_store(rendezvous: Rendezvous) -> Store:
    from hetrl.launcher.ray_store import RayStore

    return RayStore(rendezvous)
