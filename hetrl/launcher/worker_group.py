"""Reserves the planned GPUs, starts an actor on each, and calls them as a group.

Ray cannot be asked for a GPU by its index. So each GPU gets its own placement group, whose actor reports
which one it got. More are reserved until all the planned ones have turned up, and the rest are released.
"""

from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from importlib.metadata import version
from pathlib import Path
from typing import Any, NamedTuple

import ray
from ray.exceptions import GetTimeoutError, RayError, RayTaskError
from ray.util.placement_group import PlacementGroup, placement_group, remove_placement_group
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

from hetrl.backends.torch.engine.training_job import TrainingJob
from hetrl.errors import HetRLError, RunError
from hetrl.launcher.claims import Claim
from hetrl.launcher.gpu_actor import ActorLocation, GpuActor
from hetrl.launcher.manifest import ERROR_FILE, temporary_path, unused_path
from hetrl.nodes.cores import threads_each

_GRANT_SECONDS, _START_SECONDS = 30, 180

_RENDEZVOUS_SECONDS, _ANSWER_SECONDS = 300, 30


class ReservedGpu(NamedTuple):
    claim: Claim
    actor: Any
    location: ActorLocation


@contextmanager
def reserved(claims: Sequence[Claim]) -> Iterator[dict[str, ReservedGpu]]:
    """Reserve the claimed GPUs, keyed by their names in the plan. Ray frees them if this process dies."""
    groups: list[PlacementGroup] = []
    try:
        yield _reserve_all(claims, groups)
    finally:
        for group in groups:
            remove_placement_group(group)  # which ends its actor


def _reserve_all(claims: Sequence[Claim], groups: list[PlacementGroup]) -> dict[str, ReservedGpu]:
    def reserve(claim: Claim, resource: str, amount: int) -> PlacementGroup:
        pin = {"ray.io/node-id": claim.node.id}
        groups.append(placement_group([{resource: amount}], bundle_label_selector=[pin]))
        return groups[-1]

    _await_grants(
        [(claim, reserve(claim, "CPU", claim.node.cpus_each * len(claim.indexes))) for claim in claims]
    )
    reserved_gpus: dict[str, ReservedGpu] = {}
    unwanted = []

    def missing(claim: Claim) -> list[int]:
        return [index for index in claim.indexes if f"{claim.name}:{index}" not in reserved_gpus]

    while any(map(missing, claims)):
        asked = []
        for claim in filter(missing, claims):
            tried = [
                reserved_gpu.location.gpu_id
                for reserved_gpu in reserved_gpus.values()
                if reserved_gpu.claim is claim
            ]
            if len(missing(claim)) > claim.node.free_gpus - len(tried):
                lacking, free = ", ".join(map(str, missing(claim))), ", ".join(sorted(tried))
                raise RunError(
                    f"{claim.name}: GPU {lacking} is taken or is not Ray's; the free ones include {free}"
                )
            asked += [(claim, reserve(claim, "GPU", 1)) for _ in missing(claim)]
        _await_grants(asked)
        for (claim, group), reserved_gpu in zip(asked, _start(asked), strict=True):
            reserved_gpus[f"{claim.name}:{reserved_gpu.location.gpu_id}"] = reserved_gpu
            if reserved_gpu.location.gpu_id not in map(str, claim.indexes):
                unwanted.append(group)
    for group in unwanted:
        remove_placement_group(group)
    return {
        name: reserved_gpus[name] for c in claims for name in (f"{c.name}:{index}" for index in c.indexes)
    }


def _await_grants(asked: Sequence[tuple[Claim, PlacementGroup]]) -> None:
    for claim, group in asked:
        if not group.wait(_GRANT_SECONDS):
            ((resource, amount),) = group.bundle_specs[0].items()
            problem = f"Ray did not grant {amount:g} {resource} in {_GRANT_SECONDS} s"
            raise RunError(f"{claim.name}: {problem}; another job may have taken it, or a part of it")


def _start(asked: Sequence[tuple[Claim, PlacementGroup]]) -> Iterator[ReservedGpu]:
    # A second thread answers while the first is stuck in a collective.
    remote: Any = ray.remote(GpuActor)
    options = {"num_cpus": 0, "num_gpus": 1, "max_concurrency": 2}
    actors = [
        remote.options(**options, scheduling_strategy=PlacementGroupSchedulingStrategy(group, 0)).remote()
        for _, group in asked
    ]
    for (claim, _), actor, answer in zip(asked, actors, [a.location.remote() for a in actors], strict=True):
        try:
            location: ActorLocation = ray.get(answer, timeout=_START_SECONDS)
        except RayError as error:
            reason = (
                "it did not answer" if isinstance(error, GetTimeoutError) else str(error).splitlines()[-1]
            )
            remedy = "is hetrl[run] installed on every node?"
            raise RunError(f"{claim.name}: a worker could not start ({reason}); {remedy}") from None
        if location.node_id != claim.node.id:
            raise RunError(
                f"{claim.name}: its worker started on {location.host_name}, Ray's {location.node_id}"
            )
        if location.version != version("hetrl"):
            raise RunError(f"{claim.name}: it has HetRL {location.version}; install {version('hetrl')} there")
        yield ReservedGpu(claim, actor, location)


class WorkersLostError(RunError):
    """Workers have died, perhaps with their nodes."""

    def __init__(self, gpus: Sequence[str]) -> None:
        super().__init__(f"the worker on {', '.join(gpus)} died, with its node or perhaps for lack of memory")


class WorkerGroup:
    def __init__(self, reserved_gpus: Mapping[str, ReservedGpu], gpus: Sequence[str], scratch: Path) -> None:
        """`gpus` are in rank order. `scratch` is a folder that all workers must be able to see."""
        self._gpus, self._scratch = {gpu: reserved_gpus[gpu] for gpu in gpus}, scratch
        self._actors = [reserved_gpu.actor for reserved_gpu in self._gpus.values()]

    def prepare(self, devices: Sequence[str] | None = None) -> str:
        """Start PyTorch on every worker, and return `cuda` or `cpu`. `devices` are the GPUs for `--local`."""
        seen = self._results([actor.sees.remote(self._scratch) for actor in self._actors])
        if without_access := self._nodes_without(seen):
            raise RunError(
                f"{without_access} cannot see {self._scratch.parent}; put -o on storage that all nodes share"
            )
        neighbours = Counter(reserved_gpu.location.host_name for reserved_gpu in self._gpus.values())
        calls = []
        for rank, (claim, actor, location) in enumerate(self._gpus.values()):
            threads = threads_each(claim.node.cpus_each, location.cores, neighbours[location.host_name])
            calls.append(
                actor.prepare.remote(threads, None if devices is None else "".join(devices[rank:][:1]))
            )
        cuda = self._results(calls)
        if any(cuda) and not all(cuda):
            raise RunError(
                f"PyTorch finds no GPU on {self._nodes_without(cuda)}; check its build and the driver"
            )
        return "cuda" if all(cuda) else "cpu"

    def load(
        self, job: TrainingJob, device: str, checkpoint: Path | None = None, steps_done: int = 0
    ) -> None:
        shared, rendezvous = ray.put(job), temporary_path(self._scratch)
        joins = [
            actor.join.remote(shared, rank, device, rendezvous) for rank, actor in enumerate(self._actors)
        ]
        self._results(joins, _RENDEZVOUS_SECONDS)
        self._results([actor.load.remote(checkpoint, steps_done) for actor in self._actors])

    def call(self, action: str | Callable[..., Any], *arguments: object) -> list[Any]:
        """Call a method, or a function, on every `GpuWorker`. Return the results in rank order."""
        return self._results([actor.call.remote(action, *arguments) for actor in self._actors])

    def _results(self, calls: list[Any], seconds: float | None = None) -> list[Any]:
        gpus, results = dict(zip(calls, self._gpus, strict=True)), {}
        while waiting := [call for call in calls if call not in results]:
            if not (ready := ray.wait(waiting, timeout=seconds)[0]):
                late = ", ".join(gpus[call] for call in waiting)
                raise RunError(
                    f"{late} did not join the others in {seconds} s; nodes must reach each other's ports"
                )
            try:
                results[ready[0]] = ray.get(ready[0])
            except RayError as error:
                raise self._cause(gpus[ready[0]], error) from None
        return [results[call] for call in calls]

    def _cause(self, gpu: str, error: RayError) -> HetRLError:
        """Find the root cause of a failed call. A worker's peers often fail before its own death is known."""
        if isinstance(error, RayTaskError) and isinstance(error.cause, HetRLError):
            return error.cause
        answers = {name: reserved_gpu.actor.location.remote() for name, reserved_gpu in self._gpus.items()}
        ray.wait(list(answers.values()), num_returns=len(answers), timeout=_ANSWER_SECONDS)
        if lost := [name for name, answer in answers.items() if not _arrived(answer)]:
            return WorkersLostError(lost)
        if not isinstance(error, RayTaskError):
            return WorkersLostError([gpu])
        (log := unused_path(self._scratch.parent / ERROR_FILE)).write_text(str(error))
        summary = f"{type(error.cause).__name__}: {error.cause}".partition("\n")[0]
        return RunError(f"the worker on {gpu} failed ({summary}); its traceback is in {log}")

    def _nodes_without(self, answers: Sequence[bool]) -> str:
        reserved_gpus = zip(self._gpus.values(), answers, strict=True)
        return ", ".join(
            dict.fromkeys(reserved_gpu.claim.name for reserved_gpu, answer in reserved_gpus if not answer)
        )


def _arrived(answer: Any) -> bool:
    try:
        ray.get(answer, timeout=0)
    except RayError:
        return False
    return True
