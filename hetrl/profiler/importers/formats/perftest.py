"""The bandwidth tests of perftest: `ib_write_bw`, `ib_read_bw` and `ib_send_bw`."""

import re
from collections.abc import Iterator
from dataclasses import dataclass

from hetrl.errors import InputError
from hetrl.profiler.importers.tool_output import ToolOutput, ToolResult
from hetrl.spec.limits import MIB

COMMAND = "`ib_write_bw -d DEVICE --report_gbits`"

_TITLE = re.compile(r"^(?= *(?:RDMA_\w+|Send) (?:Bidirectional )?BW Test)", re.MULTILINE)
_HEADER = re.compile(r"BW average\[(Gb|MB|MiB)/sec\]")
_ROW = re.compile(r"^ *(\d{1,12})[ \t]+\d+[ \t]+[\d.]+[ \t]+(\d{1,9}(?:\.\d+)?)[ \t]+[\d.]+", re.MULTILINE)
_DEVICE = re.compile(r"Device\s*: ([\w.-]{1,60})")
_LEAST_BYTES = 4096  # with smaller messages, their rate is the limit


@dataclass(frozen=True)
class RdmaTest(ToolResult):
    tool = "perftest"

    device: str
    gbps: float  # one way

    @property
    def summary(self) -> str:
        return f"{self.gbps:g} Gbit/s on {self.device}"

    @property
    def figures(self) -> dict[str, float | None]:
        return {"gbps": self.gbps}


def parse(output: ToolOutput) -> Iterator[RdmaTest]:
    for run in _TITLE.split(output.text):
        if not (header := _HEADER.search(run)):
            if _TITLE.match(run):
                raise InputError(f"perftest has no result here; give the whole output of {COMMAND}")
            continue
        rates = [float(rate) for size, rate in _ROW.findall(run, header.end()) if int(size) >= _LEAST_BYTES]
        if not any(rates):
            raise InputError(
                f"perftest has no rate for messages of 4 KiB or more; give the output of {COMMAND}"
            )
        # Its MB is 2^20 bytes, and with -b it adds up both directions.
        gbps = max(rates) * (1 if header[1] == "Gb" else 8 * MIB / 1e9) / (1 + ("Bidirectional" in run))
        device = found[1] if (found := _DEVICE.search(run)) else "its NIC"
        yield RdmaTest(output.path, output.host, device, round(gbps, 2))
