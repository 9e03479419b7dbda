"""What the launcher sees of a worker: what it is doing, whether it gets anywhere, and its libraries' log."""

from dataclasses import dataclass
from pathlib import Path

_LOG_BYTES = 20_000


def log_file(rendezvous: Path, rank: int, library: str) -> Path:
    return rendezvous.with_name(f"{rank}.{library}.log")


@dataclass
class Progress:
    activity: str = "joining the others"
    ticks: int = 0  # one for each micro-batch, decode step, reward, tensor read or round of messages

    def tick(self) -> None:
        self.ticks += 1

    def begin(self, activity: str) -> None:
        self.activity = activity
        self.tick()


def log_ends(folder: Path) -> dict[tuple[int, str], str]:
    """Of each `log_file` there that is not empty, by rank and library."""
    ends = {}
    for file in sorted(folder.glob("*.log")):
        rank, library, _ = file.name.split(".")
        if said := file.read_bytes()[-_LOG_BYTES:].decode(errors="replace"):
            ends[int(rank), library] = said
    return ends
