"""Plans for verl on the paper grid: that their exports check to their steps, and what verl's limits cost."""

import argparse
import json
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from statistics import median
from typing import Any, NamedTuple

from runs import GRID, specs


class Row(NamedTuple):
    plan_seconds: float  # of the whole process, as is the next
    check_seconds: float
    over_uniform: float | None  # times as fast
    unrestricted: float  # the same, of the torch engine's plan over this one
    comes_back: bool  # its export is checked to the same step


def timed(*arguments: object) -> tuple[Any, float]:
    began = time.perf_counter()
    printed = subprocess.check_output([sys.executable, "-m", "hetrl", *map(str, arguments), "--json"])
    return json.loads(printed), time.perf_counter() - began


def measure(cluster: Path, workload: Path, folder: Path) -> Row:
    plan, seconds = timed("plan", cluster, workload, "--engine", "verl", "-o", folder / "plan.json")
    (folder / "launch.json").write_text(json.dumps(timed("export", folder / "plan.json", "--to", "verl")[0]))
    checked, check_seconds = timed("check", cluster, "--verl", folder / "launch.json")
    step, search = plan["estimate"]["step_seconds"], plan["search"]
    return Row(
        seconds,
        check_seconds,
        search["baselines"]["uniform"] and search["baselines"]["uniform"] / step,
        step / search["alternatives"]["torch"],
        abs(checked["estimate"]["step_seconds"] / step - 1) < 1e-9,
    )


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--every", type=int, default=5, help="run one case in this many")
    options, rows = parser.parse_args(), []
    for cluster, workload in GRID[:: options.every]:
        with tempfile.TemporaryDirectory() as folder:
            rows.append(measure(*specs(cluster, workload), Path(folder)))
        print(f"{cluster:21}{workload:23}", *(f"{figure or 0:7.3f}" for figure in rows[-1]), flush=True)
    for name, column in zip(Row._fields[:-1], zip(*rows, strict=True), strict=False):
        known = [figure for figure in column if figure is not None]
        print(f"{name:14} least {min(known):7.3f}  median {median(known):7.3f}  most {max(known):7.3f}")
    return int(not all(row.comes_back for row in rows))


if __name__ == "__main__":
    sys.exit(main())
