"""A pool of probe processes, one per GPU. A node that fails or does not answer is excluded."""

from __future__ import annotations

import os
import pkgutil
import secrets
from collections.abc import Callable, Iterable, Mapping, Sequence
from concurrent.futures import Future, wait
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol

from hetrl.profiler.live.measurements import GpuRef

if TYPE_CHECKING:
    from torch._C._distributed_c10d import Store

OpenStore = Callable[["Rendezvous"], "Store"]

Call = tuple[Any, ...]
"""A probe and its arguments. It is named as `module:function`, so the caller need not import PyTorch."""


class Rendezvous(NamedTuple):
    open_store: OpenStore
    name: str  # never used twice
    size: int
    seconds: float  # to wait for the others
    sockets: bool = False  # whether NCCL must leave RDMA alone


def file_store(folder: str, rendezvous: Rendezvous) -> Store:
    """A rendezvous store for one machine. A TCPStore would look its peers up in DNS."""
    from torch._C._distributed_c10d import FileStore

    return FileStore(str(Path(folder, rendezvous.name)), rendezvous.size)


class Prober(Protocol):
    """One process, which runs what it is given in order."""

    gpu_id: str  # as the driver knows it; empty where there is no GPU

    def submit(self, function: Callable[..., Any], *arguments: object) -> Future[Any]: ...
    def restart(self) -> None: ...


class ProbeGroup(NamedTuple):
    """The GPUs of one collective probe, in rank order, and its arguments after the rendezvous and rank."""

    gpu_refs: Sequence[GpuRef]
    arguments: tuple[Any, ...] = ()


class ProberPool:
    def __init__(self, probers: Mapping[GpuRef, Prober], open_store: OpenStore, wait_seconds: float) -> None:
        self.probers, self._open_store, self._wait_seconds = dict(probers), open_store, wait_seconds
        self.excluded: dict[str, str] = {}  # why each node was left out

    def on(self, node: str) -> list[GpuRef]:
        return sorted(gpu_ref for gpu_ref in self.probers if gpu_ref.node == node)

    @property
    def nodes(self) -> list[str]:
        return list(dict.fromkeys(gpu_ref.node for gpu_ref in self.probers))

    def exclude(self, node: str, reason: str) -> None:
        self.excluded.setdefault(node, reason)
        self.probers = {gpu_ref: prober for gpu_ref, prober in self.probers.items() if gpu_ref.node != node}

    def run(self, calls: Mapping[GpuRef, Call]) -> dict[GpuRef, Any]:
        """Run probes in parallel. Exclude the nodes that fail, and return the others' results."""
        answers, failures = self._gather(calls)
        for gpu_ref, reason in failures.items():
            self.exclude(gpu_ref.node, f"its GPU {gpu_ref.gpu} {reason}")
        return {gpu_ref: answer for gpu_ref, answer in answers.items() if gpu_ref in self.probers}

    def run_collective(
        self, probe: str, groups: Sequence[ProbeGroup], sockets: bool = False
    ) -> list[Any | None]:
        """Run a collective probe on each group. Return rank 0's result, or None where the group failed."""
        calls: dict[GpuRef, Call] = {}
        for gpu_refs, arguments in groups:
            rendezvous = Rendezvous(
                self._open_store, secrets.token_hex(8), len(gpu_refs), self._wait_seconds / 2, sockets
            )
            calls |= {gpu_ref: (probe, rendezvous, rank, *arguments) for rank, gpu_ref in enumerate(gpu_refs)}
        answers, failures = self._gather(calls)
        # NCCL may hang, and after a failed rendezvous this process would name its groups differently.
        for gpu_ref in failures:
            self.probers[gpu_ref].restart()
        self.run(dict.fromkeys(failures, ("gpu_probes:synchronize",)))
        return [None if failures.keys() & gpu_refs else answers[gpu_refs[0]] for gpu_refs, _ in groups]

    def _gather(self, calls: Mapping[GpuRef, Call]) -> tuple[dict[GpuRef, Any], dict[GpuRef, str]]:
        futures = {
            gpu_ref: self._submit(gpu_ref, call) for gpu_ref, call in calls.items() if gpu_ref in self.probers
        }
        wait(futures.values(), self._wait_seconds)
        answers, failures = {}, {}
        for gpu_ref, future in futures.items():
            if not future.done():
                failures[gpu_ref] = f"did not answer in {self._wait_seconds:g} s, which --wait sets"
            elif error := future.exception():
                failures[gpu_ref] = f"failed ({last_line(error)})"
            else:
                answers[gpu_ref] = future.result()
        return answers, failures

    def _submit(self, gpu_ref: GpuRef, call: Call) -> Future[Any]:
        prober = self.probers[gpu_ref]
        try:
            return prober.submit(_run, prober.gpu_id, *call)
        except RuntimeError as error:  # its process has died
            (failed := Future[Any]()).set_exception(error)
            return failed


def last_line(error: BaseException) -> str:
    """The last line of an error, since Ray puts a traceback before the cause."""
    lines: Iterable[str] = filter(str.strip, reversed(str(error).splitlines()))
    return next(iter(lines), type(error).__name__).strip()[:200]


def _run(gpu_id: str, probe: str, *arguments: object) -> Any:
    os.environ.update(CUDA_DEVICE_ORDER="PCI_BUS_ID", CUDA_VISIBLE_DEVICES=gpu_id)  # as specs count them
    return pkgutil.resolve_name(f"{__package__}.{probe}")(*arguments)
