"""What every parser returns."""

from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass
from typing import ClassVar, NamedTuple

from hetrl.errors import InputError

QUERY = "`nvidia-smi --query-gpu=index,name,memory.total,mig.mode.current --format=csv`"
ONE_AT_A_TIME = "import one machine at a time, with --into CLUSTER and --node NAME"

_SHOWN = 6


@dataclass(frozen=True)
class Finding(ABC):
    """One table or one test in a file."""

    tool: ClassVar[str]

    path: str
    host: str  # the one machine that it is about, if it says

    @property
    @abstractmethod
    def summary(self) -> str:
        """What it shows, in words."""

    @property
    @abstractmethod
    def figures(self) -> dict[str, float | None]:
        """What it shows, in numbers. None is a figure that it lacks."""

    def refusal(self, problem: str) -> InputError:
        return InputError(f"{self.tool} shows {self.summary}. {problem}", source=self.path)


class Card(NamedTuple):
    """A GPU as a file describes it."""

    name: str = ""
    memory_mib: float | None = None
    hidden_memory: str = ""  # what the driver printed in its place
    uuid: str = ""


def tally(names: Iterable[str]) -> str:
    return some(f"{count} x {name or 'unnamed GPU'}" for name, count in Counter(names).items())


def some(items: Iterable[str]) -> str:
    listed = list(items)
    return ", ".join(listed[:_SHOWN]) + (f" and {len(listed) - _SHOWN} more" if len(listed) > _SHOWN else "")
