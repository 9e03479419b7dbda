"""What a tool printed, without what terminals, launchers and loggers put in front of its lines."""

import os
import re
from collections import defaultdict
from contextlib import closing
from pathlib import Path
from typing import NamedTuple

from hetrl.errors import InputError
from hetrl.spec.limits import MIB
from hetrl.spec.text_files import read_lines

TOOLS = "nvidia-smi, nccl-tests, iperf3 or Ray"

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


class Printout(NamedTuple):
    path: str
    host: str  # "" unless the file holds the lines of several
    lines: list[str]

    @property
    def text(self) -> str:
        return "\n".join(self.lines)


def read_printouts(path: str) -> list[Printout]:
    """One, or one for each host if most lines start with their host's name."""
    lines = [_without_prefixes(line) for line in _read(path)]
    tagged = defaultdict(list)
    for line in lines:
        if tag := _TAG.match(line):
            tagged[tag[2] or f"node-{tag[1]}"].append(_without_prefixes(line[tag.end() :]))
    if 2 * sum(map(len, tagged.values())) <= sum(1 for line in lines if line):
        return [Printout(path, "", lines)]
    return [Printout(path, host if len(tagged) > 1 else "", own) for host, own in tagged.items()]


def _read(path: str) -> list[str]:
    if os.path.isdir(path):  # noqa: PTH112 - Path raises on a name that is too long
        raise InputError(f"is a folder; name the files in it, as in {Path(path) / '*'}", source=path)
    pieces, size = [], 0
    with closing(read_lines(path, TOOLS)) as lines:
        for line in lines:
            if (size := size + len(line)) > _MOST_CHARACTERS:
                raise InputError(f"is over {_MOST_CHARACTERS // MIB} MiB; is it the right file?", source=path)
            pieces.append(line)
    return _UNSEEN.sub("", "".join(pieces)).replace("\xa0", " ").split("\n")


def _without_prefixes(line: str) -> str:
    prefixes = _PREFIXES.match(line)
    return line[prefixes.end() if prefixes else 0 :].rstrip(" ")
