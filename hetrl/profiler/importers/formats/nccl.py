"""nccl-tests, in its old and its new columns."""

import re
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

from hetrl.errors import InputError
from hetrl.profiler.importers.tool_output import GpuInfo, ToolOutput, ToolResult, tally
from hetrl.spec.fields import read_name
from hetrl.spec.limits import MIB
from hetrl.spec.wording import counted, show

COMMAND = "`all_reduce_perf -b 8 -e 4G -f 2 -g GPUS`"

_RATE = r"\d{1,6}\.\d{1,6}"
_ROW = re.compile(
    rf"""(?<![\d.])(?P<size>\d{{1,15}})\s+\d+\s+[a-z]\w+\s+
    (?:(?P<redop>[a-z]+)\s+)?(?:(?P<root>-1|\d+)\s+)?
    (?P<time>\d{{1,12}}(?:\.\d+)?|\d(?:\.\d+)?e\+0\d)\s+(?P<algbw>{_RATE})\s+(?P<busbw>{_RATE})\s+(?:N/A|\d)""",
    re.VERBOSE | re.ASCII,
)
_RANK = re.compile(
    r"""Rank\ +(?P<rank>\d{1,6})(?:\ +Group\ +(?P<group>\d+))?\ +Pid\ +\d+\ +on\ +(?P<host>[\w.-]{1,100})
    \ +device\ +(?P<device>\d{1,4})\ +\[(?P<bus>[\w:.]*)\]\ +(?P<gpu>\S.*)""",
    re.VERBOSE | re.ASCII,
)
_START = re.compile(r"nThread \d+ nGpus|Collective test starting")
_NAME = re.compile(r"Collective test starting: (\w{1,40})_perf")
_AVERAGE = re.compile(r"Avg bus bandwidth *: *(\d{1,6}(?:\.\d+)?)", re.ASCII)
_FAILURE = re.compile(r"Test (?:NCCL|CUDA) failure.*|Out of bounds values : \d+ FAILED")
_ROUNDING = 0.011  # of two rates that are printed with two decimals


class NcclRow(NamedTuple):
    size: int
    time_us: float
    algbw: float
    busbw: float
    reduces_to_all: bool  # it has an operation and no root


class Rank(NamedTuple):
    host: str
    bus: str
    device: int
    gpu: str


@dataclass(frozen=True)
class Collective(ToolResult):
    tool = "nccl-tests"

    name: str  # only newer versions print it
    rows: tuple[NcclRow, ...]
    listed: dict[int, Rank]
    average_busbw: float | None

    @property
    def largest(self) -> NcclRow:
        return max(self.rows, key=lambda row: (row.size, row.busbw))

    @property
    def ranks(self) -> int | None:
        """The number of ranks, or None if the list of devices is missing or cut off."""
        ranks = max(self.listed, default=-1) + 1
        return ranks if ranks and self.compare_ranks(ranks) <= 0 else None

    @property
    def hosts(self) -> dict[str, list[GpuInfo]]:
        """The GPUs that took part, in PCI order. Empty unless every rank is listed."""
        hosts = defaultdict(list)
        if len(self.listed) == self.ranks:
            for rank in sorted(set(self.listed.values())):
                hosts[rank.host].append(GpuInfo(rank.gpu))
        return dict(hosts)

    def compare_ranks(self, ranks: int) -> int:
        """1, 0 or -1 as more, as many or fewer took part: an all-reduce's busbw is algbw * 2(n-1)/n."""
        row = self.largest
        excess = row.busbw - row.algbw * 2 * (ranks - 1) / ranks
        slack = 2 * _ROUNDING + 1e-3 * row.busbw
        return (excess > slack) - (excess < -slack)

    @property
    def is_all_reduce(self) -> bool:
        ranks = max(self.listed, default=1) + 1
        named = self.name in ("", "all_reduce")
        return named and self.largest.reduces_to_all and self.compare_ranks(ranks) >= 0

    @property
    def summary(self) -> str:
        row = self.largest
        ranks = counted(self.ranks, "rank") if self.ranks else "an unknown number of ranks"
        gpus = tally(rank.gpu for rank in self.listed.values())
        if self.hosts:
            ranks += f" on {counted(len(self.hosts), 'host')} ({gpus})"
        elif gpus:
            ranks += f" (listed: {gpus})"
        average = "" if self.average_busbw is None else f", average over all sizes {self.average_busbw:g}"
        rates = f"{row.busbw:g} GB/s of bus bandwidth (algbw {row.algbw:g}{average})"
        return f"{rates} at {row.size} bytes ({row.size / MIB:g} MiB) among {ranks}"

    @property
    def figures(self) -> dict[str, float | None]:
        return {
            "ranks": self.ranks,
            "hosts": len(self.hosts) or None,
            "largest_bytes": self.largest.size,
            "busbw_gbyte_s": self.largest.busbw,
            "algbw_gbyte_s": self.largest.algbw,
            "average_busbw_gbyte_s": self.average_busbw,
            "time_at_8_bytes_us": next((row.time_us for row in self.rows if row.size == 8), None),
        }


def parse(output: ToolOutput) -> list[Collective]:
    """The all-reduces. Other collectives are refused only where there is none."""
    tests = [_test(output.path, lines) for lines in _runs(output.lines)]
    if tests and not any(test.is_all_reduce for test in tests):
        collective = tests[0].name or "another collective"
        raise tests[0].refusal(f"That is {collective}, not an all-reduce; give the output of {COMMAND}")
    return [test for test in tests if test.is_all_reduce]


def _runs(lines: list[str]) -> Iterator[list[str]]:
    run: list[str] = []
    has_rows = False
    for line in lines:
        if has_rows and _START.search(line):
            yield run
            run, has_rows = [], False
        run.append(line)
        has_rows = has_rows or bool(_ROW.search(line))
    if has_rows or any(_START.search(line) or _FAILURE.search(line) for line in run):
        yield run


def _test(path: str, lines: list[str]) -> Collective:
    text = "\n".join(lines)
    if failure := _FAILURE.search(text):
        raise InputError(f"nccl-tests failed with {show(failure[0])}; give the output of a run that passed")
    if not (rows := [_row(row) for row in map(_ROW.search, lines) if row]):
        raise InputError(f"nccl-tests has no results here; give the whole output of {COMMAND}")
    ranks = list(_RANK.finditer(text))
    if len({rank["group"] for rank in ranks}) > 1:
        raise InputError("nccl-tests ran in several groups; run it without NCCL_TESTS_SPLIT or its MASK")
    listed = {int(r["rank"]): Rank(r["host"], r["bus"], int(r["device"]), read_name(r["gpu"])) for r in ranks}
    hosts = {rank.host for rank in listed.values()} - {"localhost"}
    name, average = _NAME.search(text), _AVERAGE.search(text)
    return Collective(
        path,
        host=hosts.pop() if len(hosts) == 1 else "",
        name=name[1] if name else "",
        rows=tuple(rows),
        listed=listed,
        average_busbw=float(average[1]) if average else None,
    )


def _row(cells: re.Match[str]) -> NcclRow:
    reduces_to_all = cells["redop"] not in (None, "none") and cells["root"] in (None, "-1")
    time_us, algbw, busbw = map(float, cells.group("time", "algbw", "busbw"))
    return NcclRow(int(cells["size"]), time_us, algbw, busbw, reduces_to_all)
