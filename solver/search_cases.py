"""The cases of the solvers' benchmarks."""

import argparse
import json
from collections.abc import Iterator
from itertools import product
from pathlib import Path
from typing import Any, NamedTuple

import yaml

from irregular import SEEDS, irregular_case
from runs import GRID, MODES, specs

MIXED, PAPER_GRID, VERL, IRREGULAR = "mixed", "the paper grid", "the grid, for verl", "irregular"
FLEETS = ("fleet-512", "fleet-5120")


class Case(NamedTuple):
    group: str
    cluster: dict[str, Any]
    workload: Path
    engine: str = "torch"

    @property
    def name(self) -> str:
        return f"{self.cluster['name']}.{self.workload.stem}.{self.engine}"

    def arguments(self, folder: Path) -> tuple[object, ...]:
        """Of `hetrl plan`. Its cluster is written into `folder`."""
        path = folder / f"{self.name}.cluster.json"
        path.write_text(json.dumps(self.cluster))
        return path, self.workload, "--engine", self.engine


def case_parser(description: str | None, every: int = 1) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--only", default="", help="run the cases whose group or name has this text")
    parser.add_argument("--every", type=int, default=every, help="run one case in this many")
    return parser


def cases(options: argparse.Namespace) -> list[Case]:
    chosen = [case for case in _every_case() if options.only in f"{case.group} {case.name}"]
    if not chosen:
        raise SystemExit(f"no case has {options.only!r} in its name")
    return chosen[:: options.every]


def _every_case() -> Iterator[Case]:
    def case(group: str, cluster: str, workload: str, engine: str = "torch") -> Case:
        paths = specs(cluster, workload)
        return Case(group, yaml.safe_load(paths[0].read_text()), paths[1], engine)

    for (cluster, size), algorithm, mode in product(
        (("mixed-8", "4b"), ("mixed-24", "8b")), ("ppo", "grpo"), MODES
    ):
        yield case(MIXED, cluster, f"qwen3-{size}-{algorithm}-{mode}")
    yield from (case(PAPER_GRID, *pair) for pair in GRID)
    yield from (case(VERL, *pair, engine) for engine in ("verl-fsdp", "verl-megatron") for pair in GRID)
    yield from (Case(IRREGULAR, nodes, specs("", job)[1]) for nodes, job in map(irregular_case, SEEDS))
    yield from (case(fleet, fleet, "qwen3-32b-fleet") for fleet in FLEETS)
