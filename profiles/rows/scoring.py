"""Predicted against measured, row by row and in summary."""

import statistics
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from hetrl.profiler.calibration import STEP
from rows.calibrated import calibrated_errors
from rows.gains import GAINS, Pair
from rows.reading import MEMORY_TABLES, TABLES, Table

_CALIBRATED = ("training", "generation", "rl_steps")


class Scored(NamedTuple):
    table: str
    id: str
    of: str  # what was compared
    predicted: float
    measured: float
    fits: str

    @property
    def error(self) -> float:
        return self.predicted / self.measured - 1


def score(tables: Mapping[str, Table]) -> list[Scored]:
    found = []
    for name, table in tables.items():
        for case in table.cases:
            steps = case.steps()
            what = "step" if case.scored == STEP else " + ".join(case.scored)
            fits = min(steps, key=lambda step: step.utilization).fits
            seconds = case.predicted(steps)
            found.append(Scored(name, case.row["id"], f"{what} seconds", seconds, case.seconds, fits))
            if case.peak:
                sizes = case.peak_gib(steps), case.peak.gib
                found.append(Scored(TABLES[name].memory, case.row["id"], "peak GiB", *sizes, fits))
    return found


def report(tables: Mapping[str, Table], pairs: Sequence[Pair]) -> dict[str, Any]:
    scored = score(tables)
    skipped = [(name, row, reason) for name, table in tables.items() for row, reason in table.skipped]
    peaks = (own for own in skipped if own[1]["peak_memory_gib"] or own[1]["peak_gib"])
    skipped += [(TABLES[name].memory, row, reason) for name, row, reason in peaks]
    summary: dict[str, Any] = {}
    for name in (*tables, *MEMORY_TABLES):
        errors, left_out = [s.error for s in scored if s.table == name], sum(s[0] == name for s in skipped)
        summary[name] = {"rows": len(errors) + left_out, "skipped": left_out, **_averages(errors)}
    whole = [s.error for s in scored if (s.table, s.of) == ("rl_steps", "step seconds")]
    summary["rl_steps_2026"]["not_fitting"] = sum(
        s.table == "rl_steps_2026" and s.fits == "no" for s in scored
    )
    gains = [
        Scored(name, pair.other.row["id"], "gain", gain, pair.measured, "")
        for pair in pairs
        for name, gain in pair.predicted().items()
    ]
    for name in GAINS:
        summary[name] = {
            "rows": len(pairs),
            "skipped": 0,
            **_averages([s.error for s in gains if s.table == name]),
        }
    summary["rl_steps"]["whole_steps"] = {"rows": len(whole), **_averages(whole)}
    calibrated = {
        name: calibrated_errors(table.cases) for name, table in tables.items() if name in _CALIBRATED
    }
    calibrated["all"] = [error for errors in calibrated.values() for error in errors]
    return summary | {
        "mixed_rank_correlation": _rank_correlation([s for s in scored if s.id.startswith("amp-mixed")]),
        "sync_async_pairs": _pairs(scored),
        "calibrated": {
            name: {"pairs": len(errors), **_averages(errors)} for name, errors in calibrated.items()
        },
        "skipped_rows": [{"table": name, "id": row["id"], "reason": reason} for name, row, reason in skipped],
        "scored_rows": [s._asdict() | {"error": s.error} for s in (*scored, *gains)],
    }


def _averages(errors: Sequence[float]) -> dict[str, float | None]:
    sizes = [abs(error) for error in errors]
    return {
        "median_error": statistics.median(sizes) if sizes else None,
        "mean_error": statistics.fmean(sizes) if sizes else None,
    }


def _rank_correlation(rows: Sequence[Scored]) -> float | None:
    """Spearman's, with ties given their mean rank."""

    def ranks(values: list[float]) -> list[float]:
        return [sum(other < value for other in values) + values.count(value) / 2 for value in values]

    try:
        return statistics.correlation(ranks([r.predicted for r in rows]), ranks([r.measured for r in rows]))
    except statistics.StatisticsError:  # too few rows, or all alike
        return None


def _pairs(scored: Sequence[Scored]) -> dict[str, int]:
    """Of the jobs that were run both ways, how many come out in the measured order."""
    steps = {row.id: row for row in scored if row.table == "rl_steps"}
    names = [name.removesuffix("-sync") for name in steps if name.endswith("-sync")]
    pairs = [(steps[f"{name}-sync"], steps[f"{name}-async"]) for name in names if f"{name}-async" in steps]
    agreeing = sum((a.predicted < b.predicted) == (a.measured < b.measured) for a, b in pairs)
    return {"pairs": len(pairs), "in_measured_order": agreeing}
