"""A run's timeline in Chrome's trace format, with a process for each node and a thread for each GPU."""

import json
import os
from collections.abc import Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any
from zlib import crc32

from hetrl.backends.torch.engine.report import Report
from hetrl.spec.output import write_whole

TRACE_START, _END = '{"traceEvents": [\n{"name": "trace", "ph": "M", "pid": 0}', "\n]}\n"


class Trace:
    """It is whole JSON after every step. An event has a line to itself, so a torn file loses only its end."""

    def __init__(self, path: Path, steps_done: int) -> None:
        """It forgets any later steps."""
        self._path, self._named = path, set[str]()
        kept = [event for event in _events(path) if event["args"].get("step", 0) <= steps_done]
        self._now = max((event["ts"] + event["dur"] for event in kept if "dur" in event), default=0)
        write_whole(path, TRACE_START + "".join(f",\n{json.dumps(event)}" for event in kept) + _END)

    def add(self, step: int, seconds: float, reports: Mapping[str, Report]) -> None:
        """Steps follow each other with no gap, whatever came between them."""
        events: list[dict[str, Any]] = []
        for gpu, report in reports.items():
            node, _, index = gpu.partition(":")
            where = {"pid": crc32(node.encode()) >> 1, "tid": int(index)}
            if gpu not in self._named:
                names = {"process_name": node, "thread_name": gpu}
                events += [
                    {"name": key, "ph": "M", **where, "args": {"name": name}} for key, name in names.items()
                ]
            for name, (start, end) in report.spans.items():
                times = {"ts": self._now + round(1e6 * start), "dur": round(1e6 * (end - start))}
                events.append({"name": name, "ph": "X", **times, **where, "args": {"step": step}})
        self._named.update(reports)
        self._now += round(1e6 * seconds)
        with self._path.open("r+b") as file:
            file.seek(-len(_END), os.SEEK_END)
            file.write(("".join(f",\n{json.dumps(event)}" for event in events) + _END).encode())


def _events(path: Path) -> Iterator[dict[str, Any]]:
    for line in path.read_bytes().splitlines() if path.exists() else ():
        with suppress(ValueError):
            if isinstance(event := json.loads(line.rstrip(b",")), dict) and "args" in event:
                yield event
