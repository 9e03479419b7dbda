"""What `hetrl apply` prints while it runs, and at its end."""

import json
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any, Self

from rich.console import Console, Group
from rich.live import Live

from hetrl.cli import console
from hetrl.launcher.claims import Claim
from hetrl.launcher.manifest import MODEL
from hetrl.report.run import placement_view, reward_line, step_line, times, times_view
from hetrl.report.text import paragraph
from hetrl.spec.metrics import EVENT_MARK, STEP_MARK, RunEvent, StepRecord, read_metrics
from hetrl.spec.plan import Plan

_RECENT = 100


class RunMonitor:
    """Prints a run's progress. On a terminal, a live table of times stays below the scrolling lines."""

    def __init__(self, plan: Plan, tells_records: bool = False) -> None:
        self._plan, self._records, self._placement = plan, list[StepRecord](), list[dict[str, Any]]()
        self._tells_records = tells_records
        interactive = bool(sys.stderr and sys.stderr.isatty())
        self._live = (
            Live(console=Console(stderr=True), auto_refresh=False, transient=True) if interactive else None
        )

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        if self._live:
            self._live.stop()

    def tell(self, message: str) -> None:
        if self._live and self._live.is_started:
            self._live.console.print(paragraph(message))
        else:
            console.tell(message)

    def on_wait(self, lacking: str) -> None:
        self.tell(f"Waiting for {lacking}.")
        self._tell_event(RunEvent(kind="waiting", text=lacking))

    def on_start(self) -> None:
        self._tell_event(RunEvent(kind="started"))

    def on_replan(self, plan: Plan, reason: str) -> None:
        self.tell(reason)
        self._tell_event(RunEvent(kind="replanned", text=reason, plan=json.dumps(plan.to_dict())))

    def _tell_event(self, event: RunEvent) -> None:
        if self._tells_records:
            console.tell(EVENT_MARK + json.dumps(event.model_dump()))

    def on_placement(self, plan: Plan, claims: Sequence[Claim]) -> None:
        self.__exit__()
        self._plan, self._records, self._placement = plan, [], placement_rows(plan, claims)
        console.tell_view(placement_view(self._placement))

    def on_step(self, record: StepRecord, steps: int) -> None:
        self._records = [*self._records[1 - _RECENT :], record]
        self.tell(step_line(record, steps))
        if self._tells_records:
            console.tell(STEP_MARK + record.model_dump_json())
        if self._live:
            self._live.start()
            self._live.update(Group("", times_view(self._plan, self._records)), refresh=True)

    def print_summary(self, folder: Path, as_json: bool) -> None:
        history, model = list(read_metrics(folder)), folder / MODEL
        if as_json:
            last = (
                {"steps": history[-1].step, "reward": history[-1].reward, "device": history[-1].device}
                if history
                else {}
            )
            measured = times(self._plan, self._records) if self._records else {}
            console.print_json(
                {
                    "run": str(folder),
                    "model": str(model),
                    **last,
                    "times": measured,
                    "placement": self._placement,
                }
            )
            return
        if self._records:
            console.print_view(
                Group("", times_view(self._plan, self._records), "", paragraph(reward_line(history)))
            )
        console.tell(f"The trained model is in {model}")


def placement_rows(plan: Plan, claims: Sequence[Claim]) -> list[dict[str, Any]]:
    tasks: dict[str, list[str]] = {}
    for name, task in sorted(plan.tasks.items(), key=lambda entry: entry[1].order or 0):
        for gpu in (gpu for replica in task.replicas for gpu in replica.gpus):
            tasks.setdefault(gpu, []).append(name)
    gpus = [(f"{claim.name}:{index}", claim.node) for claim in claims for index in claim.indexes]
    return [
        {"gpu": gpu, "rank": rank, "address": node.address, "node_id": node.id, "tasks": tasks[gpu]}
        for rank, (gpu, node) in enumerate(gpus)
    ]
