"""iperf3, as text or as JSON, from its client or its server."""

import re
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from statistics import fmean
from typing import Any

from hetrl.errors import InputError
from hetrl.profiler.importers.formats.literals import amount_at, list_at, table_at, tables, text_at
from hetrl.profiler.importers.tool_output import ToolOutput, ToolResult
from hetrl.spec.wording import counted, show

COMMAND = "`iperf3 -c HOST -P 8 -J`"

_UNKNOWN_ENDS = ("(local)", "(remote)")
_AMOUNT = r"\d{1,12}(?:\.\d+)?"
_START = re.compile(r"Connecting to host |Accepted connection from ")
_ENDS = re.compile(r"local ([\w.:%-]{1,100}) port \d+ connected to ([\w.:%-]{1,100}) port")
_ERROR = re.compile(r"iperf3: ((?:error|interrupt) - .*)")
_RESULT = re.compile(
    rf"""\[\ *(?P<stream>SUM|\d+)\](?:\[(?P<way>[TR])X-[CS]\])?\s+[\d.]+-[\d.]+\s+sec\s+[\d.]+\s+\w+\s+
    (?P<rate>{_AMOUNT})\s+(?P<scale>[KMGT]?)(?P<unit>bits|Bytes)/sec
    (?:\s+(?P<retransmits>\d{{1,12}})(?!\S)|\s+[\d.]+\s+ms\s+\d+/\s*\d+\s+\((?P<loss>{_AMOUNT}(?:e-\d+)?)%\))?
    \s*(?P<side>sender|receiver)?\s*$""",
    re.VERBOSE | re.ASCII,
)


@dataclass(frozen=True)
class IperfTest(ToolResult):
    """One direction of one test."""

    tool = "iperf3"

    ends: tuple[str, ...]  # the addresses of the sender and the receiver
    bits_per_s: float
    streams: int | None  # None where only their sum was kept
    rtt_us: float | None = None
    retransmits: float | None = None
    lost_percent: float | None = None  # only over UDP
    paced: bool = False  # with -b

    @property
    def summary(self) -> str:
        rtt = f"a mean RTT of {self.rtt_us / 1e3:g} ms" if self.rtt_us else "no RTT"
        protocol = "TCP" if self.lost_percent is None else "UDP"
        streams = counted(self.streams, f"{protocol} stream") if self.streams else protocol
        return f"{self.bits_per_s / 1e9:g} Gbit/s received over {streams}, with {rtt}"

    @property
    def figures(self) -> dict[str, float | None]:
        return {
            "received_bits_per_s": self.bits_per_s,
            "mean_rtt_us": self.rtt_us,
            "streams": self.streams,
            "retransmits": self.retransmits,
            "lost_percent": self.lost_percent,
        }


def parse(output: ToolOutput) -> list[IperfTest]:
    reports = _reports(output.text)
    transfers = [transfer for report in reports for transfer in _from_json(output.path, report)]
    return transfers or [each for run in _runs(output.lines) for each in _from_text(output.path, run)]


def _failure(error: str) -> InputError:
    problem = f"failed with {show(error)}" if error else "has no final rate here"
    return InputError(f"iperf3 {problem}; give the whole output of {COMMAND}, from a run that finished")


def _reports(text: str) -> list[dict[Any, Any]]:
    """Find iperf3's JSON reports, joining the events that `--json-stream` prints."""
    reports: list[dict[Any, Any]] = []
    for table in tables(text, "test_start|intervals|sum_received|event"):
        if (event := text_at(table, "event")) == "start":
            reports.append({"start": table.get("data")})
        elif event and reports:
            reports[-1][event] = table.get("data")
        elif "end" in table or "error" in table:
            reports.append(table)
    return reports


def _from_json(path: str, report: dict[Any, Any]) -> Iterator[IperfTest]:
    end, test = table_at(report, "end"), table_at(report, "start", "test_start")
    socket = table_at(next(iter(list_at(table_at(report, "start"), "connected")), None))
    ends = text_at(socket, "local_host"), text_at(socket, "remote_host")
    ends = ends if all(ends) else _UNKNOWN_ENDS
    if bool(test.get("reverse")) != ("accepted_connection" in table_at(report, "start")):
        ends = ends[::-1]
    senders = [table_at(stream, "sender") for stream in list_at(end, "streams")]
    rtts = [rtt for sender in senders if (rtt := amount_at(sender, "mean_rtt"))]
    for way in ("", "_bidir_reverse")[: 1 + ("sum_received_bidir_reverse" in end)]:
        received, udp = table_at(end, f"sum_received{way}"), table_at(end, f"sum{way}")
        lost = amount_at(received or udp, "lost_percent") or 0
        rate = amount_at(received, "bits_per_second")
        rate = rate or (amount_at(udp, "bits_per_second") or 0) * (
            1 - lost / 100
        )  # older ones give it as sent
        if report.get("error") or rate <= 0:
            raise _failure(text_at(report, "error"))
        yield IperfTest(
            path,
            host="",
            ends=ends[::-1] if way else ends,
            bits_per_s=rate,
            streams=int(amount_at(test, "num_streams") or len(senders)) or None,
            rtt_us=fmean(rtts) if rtts else None,
            retransmits=amount_at(table_at(end, f"sum_sent{way}"), "retransmits"),
            lost_percent=lost if udp or test.get("protocol") == "UDP" else None,
            paced=bool(amount_at(test, "target_bitrate")),
        )


def _runs(lines: list[str]) -> list[list[str]]:
    runs: list[list[str]] = [[]]
    for line in lines:
        if _START.search(line):
            runs.append([])
        runs[-1].append(line)
        if line.startswith("Server output:"):  # the same test, from its other end
            break
    return [run for run in runs if any(_RESULT.search(line) or _ERROR.search(line) for line in run)]


def _from_text(path: str, lines: list[str]) -> Iterator[IperfTest]:
    text = "\n".join(lines)
    ways = defaultdict(list)
    for result in filter(None, map(_RESULT.search, lines)):
        if result["side"] or (result["loss"] and "Accepted connection" not in text):
            ways[result["way"]].append(result)
    if (error := _ERROR.search(text)) or not ways:
        raise _failure(error[1] if error else "")
    ends = socket.groups() if (socket := _ENDS.search(text)) else _UNKNOWN_ENDS
    for way, results in ways.items():
        inwards = way == "R" if way else "Reverse mode" in text or "Accepted connection" in text
        streams = max(len(_ENDS.findall(text)) // len(ways), len({result["stream"] for result in results}))
        if streams > 1 and (results[-1]["stream"] != "SUM" or results[-1]["side"] == "sender"):
            raise _failure("")
        yield _transfer(path, ends[::-1] if inwards else ends, results)


def _transfer(path: str, ends: tuple[str, ...], results: list[re.Match[str]]) -> IperfTest:
    """Parse the closing lines of one direction, in which a SUM follows its streams."""
    received = [result for result in results if result["side"] != "sender"]
    if not received or not float(received[-1]["rate"]):
        raise _failure("")
    total, streams = received[-1], {result["stream"] for result in received} - {"SUM"}
    power = " KMGT".index(total["scale"] or " ")
    rate = float(total["rate"]) * (1000**power if total["unit"] == "bits" else 8 * 1024**power)
    lost = min(float(total["loss"]), 100) if total["loss"] else None
    retransmits = [int(result["retransmits"]) for result in results if result["retransmits"]]
    return IperfTest(
        path,
        host="",
        ends=ends,
        bits_per_s=rate if total["side"] else rate * (1 - (lost or 0) / 100),
        streams=len(streams) or None,
        retransmits=max(retransmits, default=None),
        lost_percent=lost,
    )
