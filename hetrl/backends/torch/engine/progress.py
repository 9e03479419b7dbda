"""What the launcher sees of a worker: what it is doing, whether it gets anywhere, and its libraries' log."""

from dataclasses import dataclass
from pathlib import Path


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
