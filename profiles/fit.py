"""Fit the cost model's constants to the measured rows, and write them to `hetrl/cost/fitted.toml`.

The rows' plans depend a little on the constants, so after a change to the model run it twice.
"""

import argparse
import math
import re
import statistics
import tomllib
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from hetrl.cost.fitted import FITTED, TABLE
from hetrl.profiler.calibration import STEP
from rows.calibrated import calibrated_errors
from rows.fitting import Fit, Free, Point
from rows.reading import MEMORY_TABLES, TABLES, Table, read_cases, read_pairs
from rows.table import BUNDLED

# A likely error is one that this share of held-out rows stay within.
LIKELY = 2 / 3
ENTRIES: dict[str, dict[str, Any]] = tomllib.loads(TABLE.read_text(encoding="utf-8"))["constants"]


def fitted(tables: Mapping[str, Table], without: str | None, rounds: int) -> Fit:
    cases = [case for table in tables.values() for case in table.cases]
    free = {
        name: Free(e["prior"], e.get("doubt", 2), e.get("most", math.inf))
        for name, e in ENTRIES.items()
        if name != without
    }
    start = {**FITTED, without: ENTRIES[without]["without"]} if without else FITTED
    return Fit(cases, free, start, rounds)


def errors_by_table(tables: Mapping[str, Table], found: Sequence[Point]) -> dict[str, list[float]]:
    cases = [(name, case) for name, table in tables.items() for case in table.cases]
    errors: dict[str, list[float]] = {name: [] for name in (*tables, *MEMORY_TABLES, "whole_steps", "mixed")}
    for index, kind, log_ratio in found:
        table, case = cases[index]
        subsets = {
            "mixed": case.row.flag("mixed_gpus"),
            "whole_steps": table == "rl_steps" and case.scored == STEP,
        }
        scored = [table, *(name for name, belongs in subsets.items() if belongs)]
        for name in {"scored": scored, "memory": [TABLES[table].memory], "phase": []}[kind]:
            errors[name].append(abs(math.expm1(log_ratio)))
    return errors


def held_out_line(label: str, tables: Mapping[str, Table], found: Sequence[Point]) -> str:
    medians = (
        f"{name} {statistics.median(e):5.1%}" for name, e in errors_by_table(tables, found).items() if e
    )
    overall = statistics.fmean(abs(point.log_ratio) for point in found)
    return f"{label:34} mean |log| {overall:.4f}  medians: {'  '.join(medians)}"


def forms(tables: Mapping[str, Table]) -> Iterator[str]:
    for without in (None, *(name for name, entry in ENTRIES.items() if "without" in entry)):
        label = f"without {without}" if without else "the whole model"
        yield held_out_line(label, tables, fitted(tables, without, rounds=1).held_out())


def write(fit: Fit, errors: Mapping[str, Sequence[float]]) -> None:
    text = TABLE.read_text(encoding="utf-8")
    for name, rows in fit.rows.items():
        fields = f"value = {fit.constants[name]:.3g}, rows = {rows}"
        text = re.sub(
            rf'(?m)^("?{re.escape(name)}"? = {{ )value = [^,]+, rows = \d+', rf"\g<1>{fields}", text
        )
    for name, found in errors.items():
        if found:
            median, likely = np.quantile(found, [0.5, LIKELY])
            text = re.sub(
                rf"(?m)^{name} = .*", f"{name} = {{ median = {median:.3f}, likely = {likely:.3f} }}", text
            )
    TABLE.write_text(text, encoding="utf-8")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, default=BUNDLED, help="a folder of tables")
    parser.add_argument(
        "--forms", action="store_true", help="write nothing, and try the model without each term"
    )
    options = parser.parse_args()
    tables = read_cases(options.data)
    if options.forms:
        for line in forms(tables):
            print(line, flush=True)
        return
    fit = fitted(tables, None, rounds=2)
    unseen = fit.held_out()
    print(held_out_line("with each source left out", tables, unseen))
    whole_steps = [case for case in tables["rl_steps"].cases if case.scored == STEP]
    others = {"calibrated": calibrated_errors(whole_steps)}
    for pair in read_pairs(options.data):
        for name, gain in pair.predicted(fit.without.get(pair.sync.row.source, fit.constants)).items():
            others.setdefault(name, []).append(abs(gain / pair.measured - 1))
    write(fit, errors_by_table(tables, unseen) | others)


if __name__ == "__main__":
    main()
