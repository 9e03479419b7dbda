"""The constants that were fitted to published measurements, and the errors that remain."""

import tomllib
from collections.abc import Mapping
from pathlib import Path

Constants = Mapping[str, float]
"""By name. After a dot comes the GPU architecture or the engine that one belongs to."""

TABLE = Path(__file__).with_name("fitted.toml")
_table = tomllib.loads(TABLE.read_text(encoding="utf-8"))

FITTED: Constants = {name: float(entry["value"]) for name, entry in _table["constants"].items()}
ERRORS: Mapping[str, float] = {name: entry["likely"] for name, entry in _table["errors"].items()}


def for_architecture(constants: Constants, name: str, architecture: str) -> float:
    return constants.get(f"{name}.{architecture}", constants[name])


def with_early_rocm(constants: Constants) -> Constants:
    names = ("matmul_efficiency", "cache_efficiency")
    return {**constants, **{f"{name}.cdna3": constants[f"{name}.early_rocm"] for name in names}}
