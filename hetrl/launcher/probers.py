"""A Ray actor on each free GPU, to run probes. Unlike a run, a profile goes on without a node that fails."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import Future, wait
from contextlib import ExitStack, contextmanager
from functools import partial
from importlib.metadata import version
from typing import TYPE_CHECKING, Any, NamedTuple

import ray

from hetrl.errors import RunError
from hetrl.launcher.host import Landing, land
from hetrl.nodes.listing import live_nodes
from hetrl.nodes.matching import LiveNode, name_for
from hetrl.profiler.live.crew import Crew, Prober, last_line
from hetrl.profiler.live.findings import Place
from hetrl.profiler.live.meeting import Meeting
from hetrl.profiler.live.survey import Listing, Tell
from hetrl.spec.wording import counted

if TYPE_CHECKING:
    from torch._C._distributed_c10d import Store

REGION_LABELS = ("hetrl/region", "ray.io/availability-region", "topology.kubernetes.io/region", "region")


class RayCrew(NamedTuple):
    crew: Crew
    listings: Mapping[str, Listing]
    warnings: Sequence[str]


class _Runner:
    def run(self, function: Callable[..., Any], *arguments: object) -> Any:
        return function(*arguments)


@contextmanager
def ray_crew(wait_seconds: float, tell: Tell) -> Iterator[RayCrew]:
    everyone, warnings = live_nodes(), []
    nodes = {name_for(node, everyone): node for node in everyone if node.alive}
    if not (declared := any(node.gpus for node in nodes.values())):
        nodes = {name: node._replace(gpus=1, free_gpus=1) for name, node in nodes.items() if node.free_cpus}
        warnings.append("Ray has no GPUs. For `apply` to use a node's CPU, start its Ray with --num-gpus 1.")
    if not nodes:
        raise RunError("Ray has no GPU, and no free CPU to stand in for one")
    nodes = dict(sorted(nodes.items()))
    crew = Crew({}, _open_store, wait_seconds)
    for node in everyone:
        if not node.alive and node.gpus and (name := name_for(node, everyone)) not in nodes:
            crew.lose(name, "Ray lists it as dead")

    with ExitStack() as stack:
        tell(f"Asking Ray for the free GPUs of {counted(sum(n.gpus > 0 for n in nodes.values()), 'node')}.")
        actors = {name: _start(node, int(declared), stack) for name, node in nodes.items() if node.gpus}
        landings = {name: [_submit(actor, land) for actor in own] for name, own in actors.items()}
        wait([landing for own in landings.values() for landing in own], wait_seconds)
        for name, own in landings.items():
            if problem := _problem(own, wait_seconds):
                crew.lose(name, problem)
                continue
            found = zip(own, actors[name], strict=True)
            submits = {
                landing.result().gpu_id: partial(_submit, actor) for landing, actor in found if landing.done()
            }
            if not (numbered := submits.keys() <= set(map(str, range(nodes[name].gpus)))) and declared:
                warnings.append(
                    f"Ray's GPUs on {name} are not numbered from 0, which `apply` needs them to be."
                )
            for gpu, (gpu_id, submit) in enumerate(sorted(submits.items())):
                crew.probers[Place(name, int(gpu_id) if numbered else gpu)] = Prober(gpu_id, submit)
        yield RayCrew(crew, {name: _listing(node) for name, node in nodes.items()}, warnings)


def _start(node: LiveNode, gpus_each: int, stack: ExitStack) -> list[Any]:
    remote: Any = ray.remote(_Runner)
    pinned = remote.options(num_cpus=0, num_gpus=gpus_each, label_selector={"ray.io/node-id": node.id})
    actors = [pinned.remote() for _ in range(node.free_gpus)]
    for actor in actors:
        stack.callback(ray.kill, actor)
    return actors


def _submit(actor: Any, function: Callable[..., Any], *arguments: object) -> Future[Any]:
    future: Future[Any] = actor.run.remote(function, *arguments).future()
    return future


def _problem(landings: Sequence[Future[Landing]], seconds: float) -> str | None:
    """If only some are missing, another job has just taken their GPUs."""
    if not landings:
        return "all of its GPUs are busy"
    if not (done := [landing for landing in landings if landing.done()]):
        return f"it did not answer in {seconds:g} s"
    for landing in done:
        if error := landing.exception():
            return f"a probe could not start ({last_line(error)}); is hetrl[run] installed there?"
        if landing.result().version != version("hetrl"):
            return f"it has HetRL {landing.result().version}; install {version('hetrl')} there"
    return None


def _listing(node: LiveNode) -> Listing:
    region = next((node.labels[key] for key in REGION_LABELS if node.labels.get(key)), "")
    return Listing(node.gpus, node.cpus_each, region)


def _open_store(meeting: Meeting) -> Store:
    from hetrl.launcher.ray_store import RayStore

    return RayStore(meeting)
