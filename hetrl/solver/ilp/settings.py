"""What a caller asks of the `ilp` solver. Importing this loads no solver."""

from typing import NamedTuple

DEFAULT_SECONDS = 60.0
TOLERANCE = 1e-6
"""A smaller gap than this is none: the solvers' arithmetic is no finer."""


class Settings(NamedTuple):
    gap: float = 0.01
    warm_start: bool = True
    backend: str = "highs"
