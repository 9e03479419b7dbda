"""The nodes of a decoupled rollout. Each has a thread that keeps its weights new, and awaits its return."""

import time
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any

import ray
from ray.exceptions import RayError, RayTaskError

from hetrl.backends.torch.engine.training_job import DTYPE_BYTES, TrainingJob, node_of
from hetrl.backends.torch.engine.weight_copy import MISSING
from hetrl.backends.torch.engine.weight_pieces import WeightRoutes
from hetrl.errors import HetRLError, RunError
from hetrl.launcher.fleet_state import FleetState, Host
from hetrl.launcher.reservation import Companions, ReservedGpu
from hetrl.launcher.weight_mirror import LANES, WeightMirror
from hetrl.launcher.worker_group import WorkersLostError
from hetrl.nodes.listing import POLL_SECONDS

Reserve = Callable[[str], AbstractContextManager[Mapping[str, ReservedGpu]]]
"""Checks a spot node and reserves its GPUs, or raises `RunError`."""

_LOOK_SECONDS = 1  # at a node that has nothing to do
_LONGEST_PAUSE_SECONDS = 60


@dataclass
class Hosts:
    job: TrainingJob
    state: FleetState
    routes: WeightRoutes
    companions: Companions
    trainers: Mapping[str, ReservedGpu]
    tell: Callable[[str], None]

    def keep_spot(self, name: str, reserve: Reserve) -> None:
        told: set[str] = set()  # the reasons why it is away
        while True:
            began = time.monotonic()
            try:
                with reserve(name) as gpus:
                    if told:
                        self.tell(f"The spot node {name} is here, and catches up.")
                    told.clear()
                    self.keep(name, gpus)
            except RunError as error:
                # A check takes time on a trainer's node too, so one that keeps failing is made less often.
                pause = min(3 * (time.monotonic() - began), _LONGEST_PAUSE_SECONDS) * (str(error) in told)
                self.state.wait(lambda: False, max(2 * POLL_SECONDS, pause))
                if str(error) not in told:
                    told.add(str(error))
                    self.tell(
                        f"Going on without the spot node {name}: {str(error).removeprefix(f'{name}: ')}"
                    )

    def keep(self, name: str, gpus: Mapping[str, ReservedGpu]) -> None:
        """Until the node is lost."""
        own = {gpu: reserved for gpu, reserved in gpus.items() if node_of(gpu) == name}
        sizes = {index: self.routes.pieces[index].size for index in sorted(self.routes.held[name])}
        arguments = sizes, DTYPE_BYTES[self.job.weight_precision], self.job.setup.training.stall_seconds
        node = next(iter(own.values())).claim.node
        with self.companions.started(WeightMirror, node, 8 * LANES, *arguments) as mirror:
            try:
                self._follow(Host(name, own, mirror, ray.get(mirror.shared.remote())))
            except RayTaskError as error:
                if isinstance(error.cause, RunError):
                    raise RunError(f"{name}: {error.cause}") from None
                if isinstance(error.cause, HetRLError):
                    raise error.cause from None
                raise RunError(f"{name} could not take the weights ({error.cause!r})") from None
            except RayError:
                raise WorkersLostError(list(own)) from None
            finally:
                with self.state.changing():
                    self.state.hosts.pop(name, None)

    def sources(self, name: str) -> dict[str, list[int]]:
        """A new node comes after all that have whole copies, so that none of those waits for it."""
        hosts = self.state.hosts
        order = sorted(
            filter(hosts.__contains__, self.routes.nearest_first), key=lambda own: hosts[own].is_new
        )
        return self.routes.sources(name, tuple(order[: order.index(name)]))

    def _follow(self, host: Host) -> None:
        state = self.state
        with state.changing():
            state.hosts[host.name] = host
        while True:
            with state.changing(quietly=True):
                if is_behind := state.wait(lambda: self._may_update(host), _LOOK_SECONDS):
                    version, host.version = state.published, MISSING
                    sources = [(self._actor(own), pieces) for own, pieces in self.sources(host.name).items()]
            if not is_behind:
                ray.get(host.mirror.shared.remote())
            elif ray.get(host.mirror.follow.remote(sources, version)):
                with state.changing():
                    host.version, host.is_new = version, False
            else:
                state.wait(lambda: False, POLL_SECONDS / 5)

    def _may_update(self, host: Host) -> bool:
        """Not while a replica reads the copy."""
        is_read = any(own.wanted > own.version for own in self.state.replicas if host.name in own.nodes)
        return host.version < self.state.published and not is_read

    def _actor(self, source: str) -> Any:
        return self.trainers[source].actor if source != node_of(source) else self.state.hosts[source].mirror
