"""The errors, warnings and assumptions that come from parsing a launch."""

from dataclasses import dataclass, field


@dataclass
class Notes:
    broken: list[str] = field(default_factory=list)  # rules of its layout, which a plan may mend
    refused: list[str] = field(default_factory=list)  # what else stops it, and only its owner can mend
    warnings: list[str] = field(default_factory=list)
    assumptions: list[str] = field(default_factory=list)
    unmodelled: list[str] = field(default_factory=list)  # figures that were guessed, as noun phrases
