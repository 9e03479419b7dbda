"""A node as Slurm or Kubernetes lists it."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from hetrl.errors import InputError
from hetrl.profiler.importers.tool_output import GpuInfo, ToolResult, tally
from hetrl.spec.limits import MAX_GPUS
from hetrl.spec.wording import show


@dataclass(frozen=True)
class ListedNode(ToolResult):
    cards: tuple[GpuInfo, ...]
    memory_gib: float | None = None
    flaw: str = ""  # why no job can have its GPUs
    aliases: tuple[str, ...] = ()
    labels: Mapping[str, str] = field(default_factory=dict)

    @property
    def summary(self) -> str:
        return f"{tally(card.name for card in self.cards) or 'no GPU'} on {self.host}"

    @property
    def figures(self) -> dict[str, float | None]:
        return {"gpus": len(self.cards), "memory_gib": self.memory_gib}


def repeated(card: GpuInfo, count: str) -> tuple[GpuInfo, ...]:
    if not (count.isascii() and count.isdigit() and len(count) < 6 and int(count) <= MAX_GPUS):
        raise InputError(
            f"{show(count)} is not a number of GPUs from 0 to {MAX_GPUS:,}; save the output again"
        )
    return (card,) * int(count)
