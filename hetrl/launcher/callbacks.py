"""Callbacks through which a run reports progress, since the library prints nothing."""

from collections.abc import Sequence
from typing import Protocol

from hetrl.launcher.claims import Claim
from hetrl.spec.metrics import StepRecord
from hetrl.spec.plan import Plan


class RunCallbacks(Protocol):
    def tell(self, message: str) -> None: ...

    def on_wait(self, lacking: str) -> None: ...

    def on_start(self) -> None:
        """Called once it waits no longer."""

    def on_replan(self, plan: Plan, reason: str) -> None: ...

    def on_placement(self, plan: Plan, claims: Sequence[Claim]) -> None:
        """Called at the start, and after each replanning."""

    def on_step(self, record: StepRecord, steps: int) -> None: ...
