"""The workers of one plan, called as one. A failure of any ends the call, with its cause."""

from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import ray
from ray.exceptions import RayError, RayTaskError

from hetrl.backends.torch.engine.job import Job
from hetrl.errors import HetRLError, RunError
from hetrl.launcher.record import ERROR_FILE, draft_path, unused_path
from hetrl.launcher.reservation import Seat
from hetrl.solver.cores import threads_each

_MEET_SECONDS, _ANSWER_SECONDS = 300, 30


class WorkersLostError(RunError):
    """Some have died, perhaps with their nodes."""

    def __init__(self, gpus: Sequence[str]) -> None:
        super().__init__(f"the worker on {', '.join(gpus)} died, with its node or perhaps for lack of memory")


class Workers:
    def __init__(self, seats: Mapping[str, Seat], gpus: Sequence[str], scratch: Path) -> None:
        """`gpus` are by rank. `scratch` is a folder that all of them must see."""
        self._seats, self._scratch = {gpu: seats[gpu] for gpu in gpus}, scratch
        self._actors = [seat.actor for seat in self._seats.values()]

    def prepare(self, devices: Sequence[str] | None = None) -> str:
        """Gives `cuda` or `cpu`. `devices` are this machine's GPUs, where they stand in for the plan's."""
        seen = self._results([actor.sees.remote(self._scratch) for actor in self._actors])
        if blind := self._nodes_without(seen):
            raise RunError(
                f"{blind} cannot see {self._scratch.parent}; put -o on storage that all nodes share"
            )
        neighbours, calls = Counter(seat.landing.host_name for seat in self._seats.values()), []
        for rank, (claim, actor, landing) in enumerate(self._seats.values()):
            threads = threads_each(claim.node.cpus_each, landing.cores, neighbours[landing.host_name])
            calls.append(
                actor.prepare.remote(threads, None if devices is None else "".join(devices[rank:][:1]))
            )
        cuda = self._results(calls)
        if any(cuda) and not all(cuda):
            raise RunError(
                f"PyTorch finds no GPU on {self._nodes_without(cuda)}; check its build and the driver"
            )
        return "cuda" if all(cuda) else "cpu"

    def load(self, job: Job, device: str, checkpoint: Path | None = None, steps_done: int = 0) -> None:
        shared, rendezvous = ray.put(job), draft_path(self._scratch)
        joins = [
            actor.join.remote(shared, rank, device, rendezvous) for rank, actor in enumerate(self._actors)
        ]
        self._results(joins, _MEET_SECONDS)
        self._results([actor.load.remote(checkpoint, steps_done) for actor in self._actors])

    def call(self, action: str | Callable[..., Any], *arguments: object) -> list[Any]:
        """A method of every `Worker`, or a function of it. Its results are by rank."""
        return self._results([actor.call.remote(action, *arguments) for actor in self._actors])

    def _results(self, calls: list[Any], seconds: float | None = None) -> list[Any]:
        gpus, results = dict(zip(calls, self._seats, strict=True)), {}
        while waiting := [call for call in calls if call not in results]:
            if not (ready := ray.wait(waiting, timeout=seconds)[0]):
                late = ", ".join(gpus[call] for call in waiting)
                raise RunError(
                    f"{late} did not meet the others in {seconds} s; nodes must reach each other's ports"
                )
            try:
                results[ready[0]] = ray.get(ready[0])
            except RayError as error:
                raise self._cause(gpus[ready[0]], error) from None
        return [results[call] for call in calls]

    def _cause(self, gpu: str, error: RayError) -> HetRLError:
        """A worker's peers often fail before its own death is known."""
        if isinstance(error, RayTaskError) and isinstance(error.cause, HetRLError):
            return error.cause
        answers = {name: seat.actor.landing.remote() for name, seat in self._seats.items()}
        ray.wait(list(answers.values()), num_returns=len(answers), timeout=_ANSWER_SECONDS)
        if lost := [name for name, answer in answers.items() if not _arrived(answer)]:
            return WorkersLostError(lost)
        if not isinstance(error, RayTaskError):
            return WorkersLostError([gpu])
        (log := unused_path(self._scratch.parent / ERROR_FILE)).write_text(str(error))
        summary = f"{type(error.cause).__name__}: {error.cause}".partition("\n")[0]
        return RunError(f"the worker on {gpu} failed ({summary}); its traceback is in {log}")

    def _nodes_without(self, answers: Sequence[bool]) -> str:
        seats = zip(self._seats.values(), answers, strict=True)
        return ", ".join(dict.fromkeys(seat.claim.name for seat, answer in seats if not answer))


def _arrived(answer: Any) -> bool:
    try:
        ray.get(answer, timeout=0)
    except RayError:
        return False
    return True
