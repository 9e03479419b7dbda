"""What the threads of a decoupled rollout share, and how they wait for each other."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from threading import Condition, Thread
from typing import Any, TypeVar

from hetrl.backends.torch.engine.ledger import Ledger
from hetrl.backends.torch.engine.training_job import TrainingJob
from hetrl.backends.torch.engine.weight_copy import MISSING, SharedCopy
from hetrl.launcher.reservation import ReservedGpu
from hetrl.launcher.worker_group import WorkerGroup

_Found = TypeVar("_Found")
_CLOSING_SECONDS = 10


class _ClosedError(Exception):
    """Ends a thread that waits."""


@dataclass(eq=False)
class Host:
    """A rollout node, from when it joins until it is lost."""

    name: str
    gpus: Mapping[str, ReservedGpu]
    mirror: Any
    copy: SharedCopy
    version: int = MISSING  # of that copy, while it is whole
    is_new: bool = True  # until it first is


@dataclass(eq=False)
class Replica:
    job: TrainingJob
    nodes: list[str]
    shares_gpus: bool
    is_spot: bool
    is_starting: bool = False
    workers: WorkerGroup | None = None  # once they have started
    version: int = MISSING  # of the weights that it has
    wanted: int = MISSING  # and of those that it has been told to load
    has_delivered: bool = False  # an episode, since it last started
    load_seconds: float = 0.0


@dataclass
class FleetState:
    """Its fields are read and written only while `changing`, or in what `wait` is given."""

    ledger: Ledger
    replicas: list[Replica]
    hosts: dict[str, Host] = field(default_factory=dict)
    published: int = MISSING  # the newest version of the weights
    is_training: bool = False
    seconds: dict[int, tuple[int, float]] = field(
        default_factory=dict
    )  # each sequence's replica, and its time
    error: BaseException | None = None  # that ends the run
    is_closed: bool = False
    _changed: Condition = field(default_factory=Condition)
    _threads: list[Thread] = field(default_factory=list)

    @contextmanager
    def changing(self, quietly: bool = False) -> Iterator[None]:
        with self._changed:
            yield
            if not quietly:
                self._changed.notify_all()

    def wait(self, found: Callable[[], _Found], seconds: float | None = None) -> _Found:
        """Until it finds something, or the time is up. It may be called while `changing`."""
        with self._changed:
            result = self._changed.wait_for(lambda: self.is_closed or self.error or found(), seconds)
            if self.is_closed:
                raise _ClosedError
            if self.error:
                raise self.error
            return result  # type: ignore[return-value]

    def start(self, work: Callable[..., None], *arguments: object) -> None:
        """In a thread, whose error the others raise."""

        def run() -> None:
            try:
                with suppress(_ClosedError):
                    work(*arguments)
            except BaseException as error:
                with self.changing():
                    self.error = self.error or error

        self._threads.append(Thread(target=run, daemon=True))
        self._threads[-1].start()

    def close(self, interrupt: Callable[[], None]) -> None:
        """Wait for the threads, once those that wait for an actor have had their `interrupt`."""
        with self.changing():
            self.is_closed = True
        interrupt()
        for thread in self._threads:
            thread.join(_CLOSING_SECONDS)
