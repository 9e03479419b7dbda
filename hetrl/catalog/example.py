"""The built-in examples, which need no other file and no network."""

from pathlib import Path
from typing import NamedTuple

_DATA = Path(__file__).parent / "data"


class Example(NamedTuple):
    title: str
    about: str
    cluster: Path
    workload: Path


def _files(stem: str) -> tuple[Path, Path]:
    return _DATA / f"{stem}-cluster.yaml", _DATA / f"{stem}-workload.yaml"


CLUSTER, WORKLOAD = _files("example")
EXAMPLES = (
    Example("Two regions", "GRPO on a 4B model, with 24 GPUs of three types", CLUSTER, WORKLOAD),
    Example("A lab's mix", "PPO's four models on 12 GPUs, large and small", *_files("example-lab")),
    Example("Across an ocean", "Async GRPO on an 8B model, over one slow link", *_files("example-async")),
    Example("Tiny and trainable", "A toy model that learns with no data set", *_files("example-run")),
)
