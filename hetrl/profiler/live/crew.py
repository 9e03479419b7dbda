"""A process on each GPU, asked to run probes. A node that fails or does not answer is noted and left out."""

import os
import pkgutil
import secrets
from collections.abc import Callable, Iterable, Mapping, Sequence
from concurrent.futures import Future, wait
from typing import Any, NamedTuple, Protocol

from hetrl.profiler.live.findings import Place
from hetrl.profiler.live.meeting import Meeting, OpenStore

Call = tuple[Any, ...]
"""A probe and its arguments. It is named as `module:function`, so the caller need not import PyTorch."""


class Prober(Protocol):
    """One process, which runs what it is given in order."""

    gpu_id: str  # as the driver knows it; empty where there is no GPU

    def submit(self, function: Callable[..., Any], *arguments: object) -> Future[Any]: ...
    def restart(self) -> None: ...


class Party(NamedTuple):
    """The members of one joint probe, by rank, and what each is told after its meeting and its rank."""

    places: Sequence[Place]
    arguments: tuple[Any, ...] = ()


class Crew:
    def __init__(self, probers: Mapping[Place, Prober], open_store: OpenStore, wait_seconds: float) -> None:
        self.probers, self._open_store, self._wait_seconds = dict(probers), open_store, wait_seconds
        self.lost: dict[str, str] = {}  # why each node was left out

    def on(self, node: str) -> list[Place]:
        return sorted(place for place in self.probers if place.node == node)

    @property
    def nodes(self) -> list[str]:
        return list(dict.fromkeys(place.node for place in self.probers))

    def lose(self, node: str, reason: str) -> None:
        self.lost.setdefault(node, reason)
        self.probers = {place: prober for place, prober in self.probers.items() if place.node != node}

    def ask(self, calls: Mapping[Place, Call]) -> dict[Place, Any]:
        """All at once. The answers are from the nodes that are left."""
        answers, failures = self._gather(calls)
        for place, reason in failures.items():
            self.lose(place.node, f"its GPU {place.gpu} {reason}")
        return {place: answer for place, answer in answers.items() if place in self.probers}

    def ask_together(self, probe: str, parties: Sequence[Party]) -> list[Any | None]:
        """Each party's answer, from its first member; None if it failed, though its nodes may be sound."""
        calls: dict[Place, Call] = {}
        for places, arguments in parties:
            meeting = Meeting(self._open_store, secrets.token_hex(8), len(places), self._wait_seconds / 2)
            calls |= {place: (probe, meeting, rank, *arguments) for rank, place in enumerate(places)}
        answers, failures = self._gather(calls)
        # NCCL may wait for ever, and after a failed meeting PyTorch names its groups unlike the others do.
        for place in failures:
            self.probers[place].restart()
        self.ask(dict.fromkeys(failures, ("gpu_probes:settle",)))
        return [None if failures.keys() & places else answers[places[0]] for places, _ in parties]

    def _gather(self, calls: Mapping[Place, Call]) -> tuple[dict[Place, Any], dict[Place, str]]:
        futures = {place: self._submit(place, call) for place, call in calls.items() if place in self.probers}
        wait(futures.values(), self._wait_seconds)
        answers, failures = {}, {}
        for place, future in futures.items():
            if not future.done():
                failures[place] = f"did not answer in {self._wait_seconds:g} s, which --wait sets"
            elif error := future.exception():
                failures[place] = f"failed ({last_line(error)})"
            else:
                answers[place] = future.result()
        return answers, failures

    def _submit(self, place: Place, call: Call) -> Future[Any]:
        prober = self.probers[place]
        try:
            return prober.submit(_run, prober.gpu_id, *call)
        except RuntimeError as error:  # its process has died
            (failed := Future[Any]()).set_exception(error)
            return failed


def last_line(error: BaseException) -> str:
    """Ray puts a traceback before the cause."""
    lines: Iterable[str] = filter(str.strip, reversed(str(error).splitlines()))
    return next(iter(lines), type(error).__name__).strip()[:200]


def _run(gpu_id: str, probe: str, *arguments: object) -> Any:
    os.environ.update(CUDA_DEVICE_ORDER="PCI_BUS_ID", CUDA_VISIBLE_DEVICES=gpu_id)  # as specs count them
    return pkgutil.resolve_name(f"{__package__}.{probe}")(*arguments)
