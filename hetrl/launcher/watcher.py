"""How a run tells of itself, since the library prints nothing."""

from collections.abc import Sequence
from typing import Protocol

from hetrl.launcher.placement import Claim
from hetrl.spec.metrics import StepRecord
from hetrl.spec.plan import Plan


class Watcher(Protocol):
    def tell(self, message: str) -> None: ...

    def placed(self, plan: Plan, claims: Sequence[Claim]) -> None:
        """At the start, and after each loss."""

    def stepped(self, record: StepRecord, steps: int) -> None: ...
