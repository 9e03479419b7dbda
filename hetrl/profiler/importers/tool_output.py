"""A tool's raw output, and the base class of the results that are parsed from it."""

import os
import re
from abc import ABC, abstractmethod
from collections import Counter, defaultdict
from collections.abc import Iterable
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path
from typing import ClassVar, NamedTuple

from hetrl.errors import InputError
from hetrl.spec.limits import MIB
from hetrl.spec.text_files import read_lines

QUERY = "`nvidia-smi --query-gpu=index,name,memory.total,mig.mode.current --format=csv`"
AMD_QUERY = "`rocm-smi --showproductname --showmeminfo vram`"
ONE_AT_A_TIME = "import one machine at a time, with --into CLUSTER and --node NAME"

_SHOWN = 6

TOOLS = "nvidia-smi, rocm-smi, Slurm, kubectl, Ray or a test of the network"

_MOST_CHARACTERS = 64 * MIB
_UNSEEN = re.compile(r"\x1b\[[0-9;?]*[A-Za-z]|\[[04]m|[\ufeff\u200b\0]")  # a paste may lose the escape itself
_PREFIXES = re.compile(
    r"""(?:
        \[[^\]]{1,80}\]<std(?:out|err)>:                                     # mpirun --tag-output
      | \([^()]{0,80}pid=\d+[^()]{0,80}\)\ ?                                 # a Ray worker
      | \[?(?:\d{4}-\d\d-\d\d[T\ ])?\d\d:\d\d:\d\d(?:[.,]\d+)?(?:Z|[+-]\d\d:?\d\d)?\]?\s(?:\|\ )?
      | (?:-\ [\w.]+\ )?-\ (?:INFO|DEBUG)\ -\                                # Python's logging
      | \[?(?:INFO|DEBUG)\]?(?::\w+:|(?::|\ +[-|])?\s)
      | std(?:out|err)\ [FP]\                                                # a container's log
      | \[(?!SUM)[A-Za-z][^\]\s]{0,200}\]:?\                                 # kubectl --prefix, torchrun
    )+""",
    re.VERBOSE,
)
_TAG = re.compile(
    r"(?: *(\d{1,6})|(?!iperf3:)([\w.-]{1,100}))(?::| +\|)(?: |$)"
)  # srun -l; pdsh, docker compose


@dataclass(frozen=True)
class ToolResult(ABC):
    """One table or one test in a file."""

    tool: ClassVar[str]

    path: str
    host: str  # the one machine that it is about, if it says

    @property
    @abstractmethod
    def summary(self) -> str:
        """The result in words."""

    @property
    @abstractmethod
    def figures(self) -> dict[str, float | None]:
        """The result in numbers. None marks a missing figure."""

    def refusal(self, problem: str) -> InputError:
        return InputError(f"{self.tool} shows {self.summary}. {problem}", source=self.path)


class GpuInfo(NamedTuple):
    """A GPU as a file describes it."""

    name: str = ""
    memory_mib: float | None = None
    hidden_memory: str = ""  # what the driver printed in its place
    uuid: str = ""
    is_partial: bool = False  # the name was cut short, or is an administrator's word for it


def tally(names: Iterable[str]) -> str:
    return some(f"{count} x {name or 'unnamed GPU'}" for name, count in Counter(names).items())


def some(items: Iterable[str]) -> str:
    listed = list(items)
    return ", ".join(listed[:_SHOWN]) + (f" and {len(listed) - _SHOWN} more" if len(listed) > _SHOWN else "")


class ToolOutput(NamedTuple):
    path: str
    host: str  # "" unless the file holds the lines of several
    lines: list[str]

    @property
    def text(self) -> str:
        return "\n".join(self.lines)


def read_outputs(path: str) -> list[ToolOutput]:
    return outputs_in(_read(path), path)


def outputs_in(text: str, path: str) -> list[ToolOutput]:
    """Without terminal and logger prefixes. The text is split by host if most lines are tagged."""
    lines = list(map(_without_prefixes, _UNSEEN.sub("", text).replace("\xa0", " ").splitlines()))
    tagged = defaultdict(list)
    for line in lines:
        if tag := _TAG.match(line):
            tagged[tag[2] or f"node-{tag[1]}"].append(_without_prefixes(line[tag.end() :]))
    if 2 * sum(map(len, tagged.values())) <= sum(1 for line in lines if line):
        return [ToolOutput(path, "", lines)]
    return [ToolOutput(path, host if len(tagged) > 1 else "", own) for host, own in tagged.items()]


def _read(path: str) -> str:
    if os.path.isdir(path):  # noqa: PTH112 - Path raises on a name that is too long
        raise InputError(f"is a folder; name the files in it, as in {Path(path) / '*'}", source=path)
    pieces, size = [], 0
    with closing(read_lines(path, TOOLS)) as lines:
        for line in lines:
            if (size := size + len(line)) > _MOST_CHARACTERS:
                raise InputError(f"is over {_MOST_CHARACTERS // MIB} MiB; is it the right file?", source=path)
            pieces.append(line)
    return "".join(pieces)


def _without_prefixes(line: str) -> str:
    prefixes = _PREFIXES.match(line)
    return line[prefixes.end() if prefixes else 0 :].rstrip(" ")
