"""A process on each GPU, asked to run probes. A node that fails or does not answer is noted and left out."""

import os
import pkgutil
import secrets
from collections.abc import Callable, Iterable, Mapping, Sequence
from concurrent.futures import Future, wait
from typing import Any, NamedTuple

from hetrl.profiler.live.findings import Place
from hetrl.profiler.live.meeting import Meeting, OpenStore

Submit = Callable[..., Future[Any]]
"""Runs a function with its arguments in one process, after whatever it was given before."""
Call = tuple[Any, ...]
"""A probe and its arguments. It is named as `module:function`, so the caller need not import PyTorch."""


class Prober(NamedTuple):
    gpu_id: str  # as the driver knows it; empty where there is no GPU
    submit: Submit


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
            # Members give up on each other before they are given up on, so that the sound ones are spared.
            meeting = Meeting(self._open_store, secrets.token_hex(8), len(places), self._wait_seconds / 2)
            calls |= {place: (probe, meeting, rank, *arguments) for rank, place in enumerate(places)}
        answers, failures = self._gather(calls)
        self.ask(dict.fromkeys(failures, ("computer:cpu_name",)))
        return [None if failures.keys() & places else answers[places[0]] for places, _ in parties]

    def _gather(self, calls: Mapping[Place, Call]) -> tuple[dict[Place, Any], dict[Place, str]]:
        futures = {place: self._submit(place, call) for place, call in calls.items() if place in self.probers}
        wait(futures.values(), self._wait_seconds)
        answers, failures = {}, {}
        for place, future in futures.items():
            if not future.done():
                failures[place] = f"did not answer in {self._wait_seconds:g} s"
            elif error := future.exception():
                failures[place] = f"failed ({last_line(error)})"
            else:
                answers[place] = future.result()
        return answers, failures

    def _submit(self, place: Place, call: Call) -> Future[Any]:
        gpu_id, submit = self.probers[place]
        try:
            return submit(_run, gpu_id, *call)
        except RuntimeError as error:  # its process has died
            (failed := Future[Any]()).set_exception(error)
            return failed


def last_line(error: BaseException) -> str:
    """Ray puts a traceback before the cause."""
    lines: Iterable[str] = filter(str.strip, reversed(str(error).splitlines()))
    return next(iter(lines), type(error).__name__).strip()[:200]


def _run(gpu_id: str, probe: str, *arguments: object) -> Any:
    os.environ.update(
        CUDA_DEVICE_ORDER="PCI_BUS_ID",  # as specs count them
        CUDA_VISIBLE_DEVICES=gpu_id,
        TORCH_NCCL_BLOCKING_WAIT="1",  # so that a timeout is an error, and does not end the process
    )
    return pkgutil.resolve_name(f"{__package__}.{probe}")(*arguments)
