"""A decoupled rollout, as the training loop sees it: it takes batches, and publishes weights.

Its replicas are no ranks of the trainers' group, so they may run ahead, be lost and come back.

fleet_hosts.py     a thread for each node, which keeps that node's copy of the weights new
fleet_replicas.py  a thread for each replica, which gives it prompts as it has room
"""

import time
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple, Self

import ray
from ray.exceptions import RayError

from hetrl.backends.torch.engine.batch import Batch, Prompt
from hetrl.backends.torch.engine.ledger import Ledger
from hetrl.backends.torch.engine.training_job import (
    DTYPE_BYTES,
    TrainingJob,
    node_of,
    planned_nodes,
    shares_gpus,
    spot_nodes,
)
from hetrl.backends.torch.engine.weight_copy import MISSING
from hetrl.backends.torch.engine.weight_pieces import WeightRoutes
from hetrl.cost.constants import MOST_CHANGED_SHARE
from hetrl.launcher.fleet_hosts import Hosts, Reserve
from hetrl.launcher.fleet_replicas import Replicas
from hetrl.launcher.fleet_state import FleetState, Replica
from hetrl.launcher.reservation import Companions, ReservedGpu
from hetrl.launcher.training_inputs import Prompts
from hetrl.launcher.worker_group import WorkerGroup, WorkersFailedError


class NoRolloutError(WorkersFailedError):
    """Every replica is on spot nodes, and none has been there for too long."""


class Taken(NamedTuple):
    prompts: list[Prompt]
    batch: Batch
    seconds: dict[str, float]  # that each rollout GPU spent on it
    rollout_seconds: float  # that a batch like it takes them all


class Sync(NamedTuple):
    seconds: float  # for which training or rollout stood still
    received: Counter[str]  # bytes, by the node that took them from another


class Fleet:
    def __init__(
        self, job: TrainingJob, ledger: Ledger, prompts: Prompts, tell: Callable[[str], None]
    ) -> None:
        spot, replicas = set(spot_nodes(job.plan)), []
        for index, planned in enumerate(job.plan.tasks["rollout"].replicas):
            nodes = planned_nodes(job.plan, (own := job.of_replica(index)).tasks.values())
            replicas.append(Replica(own, nodes, shares_gpus(job.plan, planned), not spot.isdisjoint(nodes)))
        self._job, self._prompts, self._tell, self._spot = job, prompts, tell, spot
        self._state, self._companions = FleetState(ledger, replicas), Companions()
        self._routes, self._sends_little = WeightRoutes(job), False

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._state.close(self._companions.end_all)

    @property
    def replicas(self) -> list[WorkerGroup]:
        """The workers of those that are there, once they have the newest weights."""
        self._state.wait(self._has_arrived)
        return [own.workers for own in self._state.replicas if own.workers]

    @property
    def skipped(self) -> list[int]:
        with self._state.changing(quietly=True):
            return self._state.ledger.skipped

    @property
    def is_complete(self) -> bool:
        """Whether every replica of the plan is generating."""
        with self._state.changing(quietly=True):
            return all(own.version > MISSING for own in self._state.replicas)

    def start(
        self,
        gpus: Mapping[str, ReservedGpu],
        reserve: Reserve,
        scratch: Path,
        device: str,
        devices: Mapping[str, str] | None,
    ) -> None:
        """On the `gpus` of all but spot nodes. Returns once replicas have left the GPUs that they share."""
        state, replicas = self._state, self._state.replicas
        self._hosts = hosts = Hosts(self._job, state, self._routes, self._companions, gpus, self._tell)
        for name in self._routes.nearest_first:
            state.start(
                *((hosts.keep_spot, name, reserve) if name in self._spot else (hosts.keep, name, gpus))
            )
        keeper = Replicas(state, self._companions, self._prompts, scratch, device, devices, self._tell)
        for index in range(len(replicas)):
            state.start(keeper.keep, index)
        state.wait(lambda: all(own.workers for own in replicas if own.shares_gpus and not own.is_spot))

    def take(self) -> Taken:
        """Wait for the next step's batch."""
        state, patience = self._state, self._job.setup.training.stall_seconds
        with state.changing():
            while not state.ledger.next_positions():
                state.wait(lambda: state.ledger.next_positions() or self._is_empty())
                if not state.wait(lambda: state.ledger.next_positions() or not self._is_empty(), patience):
                    raise NoRolloutError(f"no rollout replica has been there for {patience:g} s")
            sequences, batch = state.ledger.take()
            spent = defaultdict[int, float](float)
            for index, seconds in map(state.seconds.pop, sequences):
                spent[index] += seconds
            serving = {
                index for index, own in enumerate(state.replicas) if own.version > MISSING
            } | spent.keys()
        prompts = list(
            map(self._prompts.of_sequence, sequences[:: self._job.plan.workload.responses_per_prompt])
        )
        by_gpu = {gpu: seconds for index, seconds in spent.items() for gpu in state.replicas[index].job.gpus}
        whole = max(spent.values()) if state.ledger.has_barrier else sum(spent.values()) / len(serving)
        return Taken(prompts, batch, by_gpu, whole)

    @contextmanager
    def training(self) -> Iterator[dict[str, Any]]:
        """Yields a `Turn` for each GPU that a replica shares. Meanwhile no replica starts on one."""
        state, sharing = self._state, [own for own in self._state.replicas if own.shares_gpus]
        with state.changing():
            state.wait(lambda: not any(own.is_starting for own in sharing))
            state.is_training = True
            turns = {
                gpu: partial(_paused, own.workers.leader)
                for own in sharing
                if own.workers
                for gpu in own.job.gpus
            }
        yield turns
        with state.changing():
            state.is_training = False

    def publish(self, learners: WorkerGroup) -> Sync:
        """Start the weights of the last step on their way. With a barrier, wait until they have arrived."""
        state, ledger = self._state, self._state.ledger
        if is_later := state.published > MISSING:
            state.wait(self._has_arrived)
        if waits := ledger.has_barrier and is_later:
            state.wait(lambda: not ledger.is_generating(state.published) or self._is_empty())
        began, sizes = time.perf_counter(), dict[int, int]()
        for own in learners.call("publish"):
            sizes |= own
        with state.changing():
            state.published = ledger.steps_done
            whole = DTYPE_BYTES[self._job.weight_precision] * sum(own.size for own in self._routes.pieces)
            self._sends_little = sum(sizes.values()) <= MOST_CHANGED_SHARE * whole
            received = Counter[str]()
            for name in state.hosts:
                for source, pieces in self._hosts.sources(name).items():
                    received[name] += sum(sizes.get(piece, 0) for piece in pieces) * (node_of(source) != name)
        if waits:
            state.wait(self._has_arrived)
            return Sync(time.perf_counter() - began, received)
        return Sync(time.perf_counter() - began + max(own.load_seconds for own in state.replicas), received)

    def _has_arrived(self) -> bool:
        """A new node catches up while steps go on, if they send little. With full weights it never would."""
        state = self._state
        versions = [own.version for own in state.replicas if own.wanted > MISSING or not own.is_spot]
        versions += [host.version for host in state.hosts.values() if not self._sends_little]
        return all(version == state.published for version in versions)

    def _is_empty(self) -> bool:
        return all(own.is_spot and not (own.workers or own.is_starting) for own in self._state.replicas)


@contextmanager
def _paused(leader: Any) -> Iterator[None]:
    """It runs in a trainer's process. A replica that is lost has left its GPUs too."""
    with suppress(RayError):
        ray.get(leader.call.remote("pause"))
    yield
    leader.call.remote("resume")
