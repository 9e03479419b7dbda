"""What the user says that the files are about."""

from collections.abc import Sequence
from dataclasses import dataclass

from hetrl.spec.fields import read_name
from hetrl.spec.wording import within


@dataclass(frozen=True)
class Subject:
    node: str | None = None
    region: str | None = None
    link: tuple[str, str] | None = None  # two regions, or two nodes
    gpus: Sequence[str] = ()  # what the GPUs are that the files do not identify

    def __post_init__(self) -> None:
        options = {"node": [self.node], "region": [self.region], "link": self.link or (), "gpu": self.gpus}
        for option, names in options.items():
            with within(f"--{option}"):
                for name in names:
                    if name is not None:
                        read_name(name)
