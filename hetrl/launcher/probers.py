"""A Ray actor on each free GPU, to run probes. Unlike a run, a profile goes on without a node that fails."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import Future, wait
from contextlib import ExitStack, closing, contextmanager
from importlib.metadata import version
from typing import TYPE_CHECKING, Any, NamedTuple

import ray

from hetrl.launcher.host import Landing, land
from hetrl.nodes.listing import live_nodes
from hetrl.nodes.matching import LiveNode, name_for, region_of
from hetrl.profiler.live.crew import Crew, last_line
from hetrl.profiler.live.findings import Place
from hetrl.profiler.live.meeting import Meeting
from hetrl.profiler.live.survey import Listing, Tell
from hetrl.spec.wording import counted

if TYPE_CHECKING:
    from torch._C._distributed_c10d import Store


class RayCrew(NamedTuple):
    crew: Crew
    listings: Mapping[str, Listing]
    warnings: Sequence[str]


class _Runner:
    def run(self, function: Callable[..., Any], *arguments: object) -> Any:
        return function(*arguments)


class _RayProber:
    gpu_id = ""  # until it has landed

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
        self.landing: Future[Landing] = self.submit(land)


@contextmanager
def ray_crew(wait_seconds: float, tell: Tell) -> Iterator[RayCrew]:
    everyone, crew, warnings = live_nodes(), Crew({}, _open_store, wait_seconds), []
    nodes = dict(sorted((name_for(node, everyone), node) for node in everyone if node.alive))
    if not (declared := any(node.gpus for node in nodes.values())):
        nodes = {
            name: node._replace(gpus=1, free_gpus=min(1, node.free_cpus)) for name, node in nodes.items()
        }
        warnings.append("Ray has no GPUs. For `apply` to use a node's CPU, start its Ray with --num-gpus 1.")
    for node in everyone:
        if not node.alive and (node.gpus or not declared) and (name := name_for(node, everyone)) not in nodes:
            crew.lose(name, "Ray lists it as dead")

    with ExitStack() as stack:
        tell(f"Asking Ray for the free GPUs of {counted(sum(n.gpus > 0 for n in nodes.values()), 'node')}.")
        started = {
            name: [
                stack.enter_context(closing(_RayProber(node, int(declared)))) for _ in range(node.free_gpus)
            ]
            for name, node in nodes.items()
            if node.gpus
        }
        wait([prober.landing for own in started.values() for prober in own], wait_seconds)
        for name, own in started.items():
            if problem := _problem([prober.landing for prober in own], wait_seconds):
                crew.lose(name, problem if own or declared else "it has no free CPU")
            elif not _enlist(crew, name, nodes[name].gpus, own) and declared:
                warnings.append(f"Ray's GPUs on {name} are not numbered from 0, as `apply` needs.")
        listings = {name: Listing(n.gpus, n.cpus_each, region_of(n.labels)) for name, n in nodes.items()}
        yield RayCrew(crew, listings, warnings)


def _enlist(crew: Crew, node: str, gpus: int, probers: Sequence[_RayProber]) -> bool:
    """Those that have landed. Gives whether Ray numbers their GPUs as a spec does."""
    landed = {prober.landing.result().gpu_id: prober for prober in probers if prober.landing.done()}
    numbered = landed.keys() <= set(map(str, range(gpus)))
    for place, gpu_id in enumerate(sorted(landed)):
        landed[gpu_id].gpu_id = gpu_id
        crew.probers[Place(node, int(gpu_id) if numbered else place)] = landed[gpu_id]
    return numbered


def _problem(landings: Sequence[Future[Landing]], seconds: float) -> str | None:
    """If only some are missing, another job has just taken their GPUs."""
    if not landings:
        return "all of its GPUs are busy"
    if not (done := [landing for landing in landings if landing.done()]):
        return f"it did not answer in {seconds:g} s, which --wait sets"
    for landing in done:
        if error := landing.exception():
            return f"a probe could not start ({last_line(error)}); is hetrl[run] installed there?"
        if landing.result().version != version("hetrl"):
            return f"it has HetRL {landing.result().version}; install {version('hetrl')} there"
    return None


def _open_store(meeting: Meeting) -> Store:
    from hetrl.launcher.ray_store import RayStore

    return RayStore(meeting)
