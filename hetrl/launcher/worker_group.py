"""Calls the workers as a group, and says which of them have failed, died or stalled."""

import time
from collections import Counter, defaultdict
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import ray
from ray.exceptions import RayError, RayTaskError

from hetrl.backends.torch.engine.progress import Progress, log_ends
from hetrl.backends.torch.engine.training_job import TrainingJob, WorkerHost
from hetrl.errors import HetRLError, RunError
from hetrl.launcher.manifest import ERROR_FILE, temporary_path, unused_path
from hetrl.launcher.reservation import ReservedGpu
from hetrl.nodes.cores import threads_each

_RENDEZVOUS_SECONDS, _ANSWER_SECONDS = 300, 30
_LOOKS = 10  # at the workers' progress, within the time that makes a stall
_SLOW_START = 3  # times as long, since vLLM may compile for minutes with nothing to show
_STALL_REMEDY = "check their links and GPUs, or raise training.stall_timeout_seconds"


class WorkersFailedError(RunError):
    """By no fault that the job itself could be told of."""


class WorkersLostError(WorkersFailedError):
    """Workers have died, perhaps with their nodes."""

    def __init__(self, gpus: Sequence[str]) -> None:
        super().__init__(f"the worker on {', '.join(gpus)} died, with its node or perhaps for lack of memory")


class WorkerGroup:
    def __init__(self, reserved_gpus: Mapping[str, ReservedGpu], gpus: Sequence[str], scratch: Path) -> None:
        """`gpus` are in rank order. `scratch` is a folder that all workers must be able to see."""
        self._gpus, self._scratch = {gpu: reserved_gpus[gpu] for gpu in gpus}, scratch
        self._actors = [reserved_gpu.actor for reserved_gpu in self._gpus.values()]
        self._devices = [reserved_gpu.location.gpu_id for reserved_gpu in self._gpus.values()]
        self._stall_seconds: float | None = None
        self._folder: Path | None = None  # where the workers meet, and their libraries log
        self._is_shared = True  # or else only the leader's node has it
        self._serving: dict[Any, str] = {}  # calls that never return, with their GPUs
        self.leader = self._actors[0]  # in a rollout replica, the rank that is asked

    def prepare(self, devices: Mapping[str, str] | None = None) -> str:
        """Start PyTorch on every worker, and return `cuda` or `cpu`. `devices` are the GPUs for `--local`."""
        if devices is not None:
            self._devices = [devices.get(gpu, "") for gpu in self._gpus]
        neighbours = Counter(reserved_gpu.location.host_name for reserved_gpu in self._gpus.values())
        calls = []
        for rank, (claim, actor, location) in enumerate(self._gpus.values()):
            threads = threads_each(claim.node.cpus_each, location.cores, neighbours[location.host_name])
            calls.append(actor.prepare.remote(threads, self._devices[rank], devices is not None))
        cuda = self._results(calls)
        if any(cuda) and not all(cuda):
            raise RunError(
                f"PyTorch finds no GPU on {self._nodes_without(cuda)}; check its build and the driver"
            )
        return "cuda" if all(cuda) else "cpu"

    def load(
        self,
        job: TrainingJob,
        device: str,
        checkpoint: Path | None = None,
        steps_done: int = 0,
        needs_shared_folder: bool = True,
    ) -> None:
        self._results(
            [
                actor.download.remote(job.models_to_read(rank, bool(checkpoint)))
                for rank, actor in enumerate(self._actors)
            ]
        )
        self.leader = self._actors[0 if job.replica is None else job.output_ranks("rollout")[0]]
        if needs_shared_folder:
            (folder := temporary_path(self._scratch)).mkdir()
        else:
            (folder,) = self._results([self.leader.own_folder.remote()])
        self._folder, self._is_shared = folder, needs_shared_folder
        places = zip(self._gpus.values(), self._devices, strict=False)
        hosts = [WorkerHost(own.location.address, gpu, own.location.rdma) for own, gpu in places]
        shared, rendezvous = ray.put(job), folder / "rendezvous"
        joins = [
            actor.join.remote(shared, rank, device, rendezvous, hosts)
            for rank, actor in enumerate(self._actors)
        ]
        self._results(joins, _RENDEZVOUS_SECONDS, "nodes must reach each other's ports")
        self._stall_seconds = job.setup.training.stall_seconds
        loads = [actor.load.remote(checkpoint, steps_done) for actor in self._actors]
        self._results(loads, _SLOW_START * self._stall_seconds)

    def call(self, action: str | Callable[..., Any], *arguments: object) -> list[Any]:
        """Call a method, or a function, on every `GpuWorker`. Return the results in rank order."""
        calls = [actor.call.remote(action, *arguments) for actor in self._actors]
        return self._results(calls, self._stall_seconds)

    def serve(self, *arguments: object) -> None:
        """Start a `ReplicaWorker`'s loop on every rank. `ask` notices if one fails."""
        self._serving = {own.actor.call.remote("serve", *arguments): gpu for gpu, own in self._gpus.items()}

    def ask(self, action: str, *arguments: object) -> Any:
        """Call a method on the leader alone."""
        return self._results([self.leader.call.remote(action, *arguments)], self._stall_seconds)[0]

    def check_progress(self, since: float) -> None:
        """Raise if the last progress, at that monotonic time, was so long ago that it is a stall."""
        if self._stall_seconds and time.monotonic() - since > self._stall_seconds:
            seen = self._progress()
            raise self._stalled(
                {gpu: seen.get(gpu) for gpu in self._gpus}, self._stall_seconds, _STALL_REMEDY
            )

    def _results(
        self,
        calls: list[Any],
        stall_seconds: float | None = None,
        remedy: str = _STALL_REMEDY,
    ) -> list[Any]:
        """A worker may wait for hours while another works, so it is a stall only when none gets anywhere."""
        gpus, results = dict(zip(calls, self._gpus, strict=False)) | self._serving, {}
        seen, since = dict[str, Progress](), time.monotonic()
        while waiting := [call for call in calls if call not in results]:
            if ready := ray.wait(
                [*self._serving, *waiting], timeout=stall_seconds and stall_seconds / _LOOKS
            )[0]:
                try:
                    results[ready[0]] = ray.get(ready[0])
                except RayError as error:
                    raise self._cause(gpus[ready[0]], error) from None
            elif (now := self._progress()) != seen:
                seen, since = now, time.monotonic()
            elif stall_seconds and time.monotonic() - since > stall_seconds:
                raise self._stalled(
                    {gpus[call]: seen.get(gpus[call]) for call in waiting}, stall_seconds, remedy
                )
        return [results[call] for call in calls]

    def _stalled(self, progress: Mapping[str, Progress | None], seconds: float, remedy: str) -> RunError:
        log = self._error_log(stuck := _activities(progress))
        problem = f"no worker has made progress for {seconds:g} s ({stuck})"
        return WorkersFailedError(f"{problem}; {remedy}. What NCCL and vLLM said is in {log}")

    def _progress(self) -> dict[str, Progress]:
        """Of the workers that answer."""
        answers = {name: reserved_gpu.actor.progress.remote() for name, reserved_gpu in self._gpus.items()}
        ray.wait(list(answers.values()), num_returns=len(answers), timeout=_ANSWER_SECONDS)
        return {name: ray.get(answer) for name, answer in answers.items() if _arrived(answer)}

    def _error_log(self, text: str) -> Path:
        """With the end of each library's log, which would go with the scratch folder."""
        for (rank, library), said in self._logs().items():
            text += f"\n\n{library} on {list(self._gpus)[rank]}:\n{said}"
        (log := unused_path(self._scratch.parent / ERROR_FILE)).write_text(text)
        return log

    def _logs(self) -> dict[tuple[int, str], str]:
        if self._is_shared:
            return log_ends(self._folder) if self._folder else {}
        try:
            found: dict[tuple[int, str], str] = ray.get(
                self.leader.logs.remote(self._folder), timeout=_ANSWER_SECONDS
            )
        except RayError:
            return {}
        return found

    def _cause(self, gpu: str, error: RayError) -> HetRLError:
        """Find the root cause of a failed call. A worker's peers often fail before its own death is known."""
        if isinstance(error, RayTaskError) and isinstance(error.cause, HetRLError):
            return error.cause
        answered = self._progress()
        if lost := [name for name in self._gpus if name not in answered]:
            return WorkersLostError(lost)
        if not isinstance(error, RayTaskError):
            return WorkersLostError([gpu])
        log = self._error_log(str(error))
        summary = f"{type(error.cause).__name__}: {error.cause}".partition("\n")[0]
        return WorkersFailedError(f"the worker on {gpu} failed ({summary}); its traceback is in {log}")

    def _nodes_without(self, answers: Sequence[bool]) -> str:
        reserved_gpus = zip(self._gpus.values(), answers, strict=True)
        return ", ".join(
            dict.fromkeys(reserved_gpu.claim.name for reserved_gpu, answer in reserved_gpus if not answer)
        )


def _activities(progress: Mapping[str, Progress | None]) -> str:
    doing = defaultdict(list)
    for gpu, own in progress.items():
        doing[own.activity if own else "not answering"].append(gpu)
    return "; ".join(f"{', '.join(gpus)} {activity}" for activity, gpus in doing.items())


def _arrived(answer: Any) -> bool:
    try:
        ray.get(answer, timeout=0)
    except RayError:
        return False
    return True
