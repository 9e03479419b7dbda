"""The replicas of a decoupled rollout. Each has a thread that starts it, feeds it and takes its episodes."""

import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from hetrl.backends.torch.engine.step_report import ReplicaNews
from hetrl.backends.torch.engine.training_job import TrainingJob
from hetrl.backends.torch.engine.weight_copy import MISSING
from hetrl.errors import InputError
from hetrl.launcher.environment import forwarded_environment
from hetrl.launcher.fleet_state import FleetState, Host, Replica
from hetrl.launcher.gpu_actor import THREADS, GpuActor
from hetrl.launcher.reservation import Companions, ReservedGpu
from hetrl.launcher.training_inputs import Prompts
from hetrl.launcher.worker_group import WorkerGroup, WorkersFailedError, WorkersLostError

_LOOK_SECONDS = 1  # at a replica that has nothing to do
_TRIES = 3  # in a row, of a spot replica whose nodes stay
_SHUTDOWN_SECONDS = 15


@dataclass
class Replicas:
    state: FleetState
    companions: Companions
    prompts: Prompts
    scratch: Path
    device: str
    devices: (
        Mapping[str, str] | None
    )  # of this machine by the plan's GPUs, where it stands in for the cluster
    tell: Callable[[str], None]

    def keep(self, index: int) -> None:
        state, replica, failures = self.state, self.state.replicas[index], list[list[Host]]()

        def usable_hosts() -> list[Host]:
            hosts = [state.hosts[name] for name in replica.nodes if name in state.hosts]
            is_free = not (replica.shares_gpus and state.is_training)
            return hosts * (len(hosts) == len(replica.nodes) and failures.count(hosts) < _TRIES and is_free)

        while True:
            with state.changing():
                hosts, replica.is_starting = state.wait(usable_hosts), True
            try:
                with self._started(replica, hosts) as workers:
                    self._feed(index, workers, hosts)
            except WorkersFailedError as error:
                if not replica.is_spot:
                    raise
                failures, problem = [*failures[-_TRIES:] * (not replica.has_delivered), hosts], str(error)
            except InputError as error:  # a node that shuts down may end the user's processes first
                if not replica.is_spot or not state.wait(partial(self._are_gone, hosts), _SHUTDOWN_SECONDS):
                    raise
                problem = str(error)
            finally:
                with state.changing():
                    replica.workers, replica.is_starting, replica.has_delivered = None, False, False
                    replica.version = replica.wanted = MISSING
                    state.ledger.give_back(index)
            # Where a node has gone, its own thread says so.
            if not state.wait(partial(self._are_gone, hosts), 3 * _LOOK_SECONDS):
                self.tell(f"The prompts of a spot replica go to the others, after this: {problem}")

    @contextmanager
    def _started(self, replica: Replica, hosts: Sequence[Host]) -> Iterator[WorkerGroup]:
        job, reserved = replica.job, {gpu: own for host in hosts for gpu, own in host.gpus.items()}
        with ExitStack() as stack:
            gpus = {gpu: stack.enter_context(self._beside(reserved[gpu], job)) for gpu in job.gpus}
            workers = WorkerGroup(gpus, job.gpus, self.scratch)
            if workers.prepare(self.devices) != self.device:
                raise WorkersFailedError(
                    f"PyTorch finds no GPU on {', '.join(replica.nodes)}, or finds one only there"
                )
            workers.load(job, self.device, needs_shared_folder=len(hosts) > 1)
            workers.serve({host.name: host.copy for host in hosts})
            with self.state.changing():
                replica.workers, replica.is_starting = workers, False
            yield workers

    @contextmanager
    def _beside(self, gpu: ReservedGpu, job: TrainingJob) -> Iterator[ReservedGpu]:
        """A process of its own, since the GPU's first may train. Each such trainer may be in `pause`."""
        threads, environment = THREADS + len(job.gpus), forwarded_environment()
        with self.companions.started(GpuActor, gpu.claim.node, threads, environment) as actor:
            yield gpu._replace(actor=actor)

    def _feed(self, index: int, workers: WorkerGroup, hosts: Sequence[Host]) -> None:
        state, replica = self.state, self.state.replicas[index]
        job, ticks, since = replica.job, None, time.monotonic()
        live = job.live_sequences(job.tasks["rollout"].replicas[0])
        # With some in its queue, it does not wait for the driver. A CPU takes them a whole batch at a time.
        room = live + (job.plan.workload.responses_per_prompt if job.uses_vllm else live)
        sequences: list[int] = []

        def is_busy() -> bool:
            if all(host.version == state.published for host in hosts):
                replica.wanted = state.published
            if replica.version > MISSING:
                absent = [
                    place
                    for place, own in enumerate(state.replicas)
                    if own.is_spot and own.version == MISSING
                ]
                sequences.extend(state.ledger.assign(index, replica.version, room, absent))
            return bool(state.ledger.running(index)) or replica.wanted > replica.version

        while not self._are_gone(hosts):
            sequences.clear()
            waits = state.wait(is_busy, _LOOK_SECONDS)
            prompts = {sequence: self.prompts.of_sequence(sequence) for sequence in sequences}
            news: ReplicaNews = workers.ask("exchange", prompts, replica.wanted, waits)
            with state.changing(quietly=not news.episodes and news.version == replica.version):
                replica.version, replica.load_seconds = news.version, news.load_seconds
                replica.has_delivered |= bool(news.episodes)
                state.ledger.finish(index, news.episodes)
                state.seconds |= {sequence: (index, seconds) for sequence, seconds in news.seconds.items()}
            if not waits or news.ticks is None or news.ticks != ticks:
                ticks, since = news.ticks, time.monotonic()
            workers.check_progress(since)
        raise WorkersLostError(job.gpus)

    def _are_gone(self, hosts: Sequence[Host]) -> bool:
        return any(self.state.hosts.get(host.name) is not host for host in hosts)
