"""The cases of the benchmarks of `hybrid`, with the best step and bound that are known for each."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import yaml

from irregular import SEEDS, irregular_case
from runs import GRID, specs

BEST_KNOWN = Path(__file__).with_name("best_known.json")
PAPER_GRID, IRREGULAR = "the paper grid", "irregular"
FLEETS = ("fleet-512", "fleet-5120")


class Case(NamedTuple):
    group: str
    cluster: dict[str, Any]
    workload: Path

    @property
    def name(self) -> str:
        return f"{self.cluster['name']}.{self.workload.stem}"

    def files(self, folder: Path) -> tuple[Path, Path]:
        """Its cluster is written into `folder`."""
        path = folder / f"{self.name}.cluster.json"
        path.write_text(json.dumps(self.cluster))
        return path, self.workload


class Known(NamedTuple):
    """All are predictions. The quick bound changes with the cost model, and so tells when they are stale."""

    step_seconds: float
    bound_seconds: float
    quick_bound_seconds: float


def cases(only: str = "") -> list[Case]:
    return [case for case in _every_case() if only in f"{case.group} {case.name}"]


def _every_case() -> Iterator[Case]:
    named = [(PAPER_GRID, *pair) for pair in GRID] + [(fleet, fleet, "qwen3-32b-fleet") for fleet in FLEETS]
    for group, *pair in named:
        cluster, workload = specs(*pair)
        yield Case(group, yaml.safe_load(cluster.read_text()), workload)
    for nodes, job in map(irregular_case, SEEDS):
        yield Case(IRREGULAR, nodes, specs("", job)[1])


def read_known() -> dict[str, Known]:
    return {name: Known(**figures) for name, figures in json.loads(BEST_KNOWN.read_text()).items()}


def write_known(known: dict[str, Known]) -> None:
    rows = (f"  {json.dumps(name)}: {json.dumps(known[name]._asdict())}" for name in sorted(known))
    BEST_KNOWN.write_text("{\n" + ",\n".join(rows) + "\n}\n")
