"""What reading a launch has to say about it."""

from dataclasses import dataclass, field


@dataclass
class Notes:
    broken: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)
    assumptions: list[str] = field(default_factory=list)
