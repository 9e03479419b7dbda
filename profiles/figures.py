"""Write the accuracy figures, their plot and the table of constants into `docs/`."""

import re
import tomllib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from hetrl.cost.fitted import TABLE
from rows.reading import TABLES, read_cases, read_pairs
from rows.scoring import report
from rows.table import BUNDLED

DOCS = Path(__file__).resolve().parent.parent / "docs"
_TITLES = {
    "training": "Training iteration",
    "generation": "Generation",
    "rl_steps": "RL step",
    "memory": "Peak training memory",
    "rl_steps_2026": "RL step of 2026",
    "weight_sync": "Weight sync",
    "trainer_only": "Trainer of 2026",
    "trainer_memory": "Its peak memory",
}
_GAINS = {"async_gain": "Gain of async", "async_gain_blind": "The same, at one length"}
_WORST = 10


def tables(results: dict[str, Any]) -> dict[str, dict[str, list[str]]]:
    """The lines of each generated table, by page and by the name of its place there."""
    fitted = tomllib.loads(TABLE.read_text(encoding="utf-8"))
    return {
        "accuracy.md": {"errors": list(_errors(results, fitted["errors"])), "worst": list(_worst(results))},
        "cost-model.md": {"constants": list(_constants(fitted["constants"]))},
    }


def _errors(results: dict[str, Any], held_out: dict[str, dict[str, float]]) -> Iterator[str]:
    def line(title: str, name: str, table: dict[str, Any], calibrated: float | None) -> str:
        errors = table["median_error"], table["mean_error"], *held_out[name].values(), calibrated
        cells = title, table["rows"] - table.get("skipped", 0), *(f"{e:.1%}" if e else "" for e in errors)
        return f"| {' | '.join(map(str, cells))} |"

    yield "| Rows | Scored | Median | Mean | Held out: median | Held out: 2 in 3 | Calibrated: median |"
    yield "| --- " * 7 + "|"
    for name, title in (_TITLES | _GAINS).items():
        yield line(title, name, results[name], results["calibrated"].get(name, {}).get("median_error"))
        if name == "rl_steps":
            yield line(
                "of which whole steps",
                "whole_steps",
                results[name]["whole_steps"],
                held_out["calibrated"]["median"],
            )
    fits = [row["fits"] for row in results["scored_rows"] if row["table"] in TABLES]
    pooled, pairs = results["calibrated"]["all"], results["sync_async_pairs"]
    yield ""
    yield "- Calibrated, the first three tables: {median_error:.1%}, over {pairs:,} pairs of rows.".format(
        **pooled
    )
    yield "- Spearman's correlation on AMP's mixed GPUs: {mixed_rank_correlation:.2f}.".format(**results)
    yield "- NeMo-RL's sync and async pairs in the measured order: {in_measured_order} of {pairs}.".format(
        **pairs
    )
    yield f"- Runs that are predicted not to fit, though they ran: {fits.count('no')} of {len(fits)}."


def _worst(results: dict[str, Any]) -> Iterator[str]:
    yield from ("| Row | Figure | Predicted | Measured | Error |", "| --- " * 5 + "|")
    for row in sorted(results["scored_rows"], key=lambda row: -abs(row["error"]))[:_WORST]:
        yield "| `{id}` | {of} | {predicted:.1f} | {measured:.1f} | {error:+.0%} |".format(**row)


def _constants(entries: dict[str, dict[str, Any]]) -> Iterator[str]:
    yield from ("| Constant | Value | Rows | Meaning | Evidence for its prior |", "| --- " * 5 + "|")
    for name, entry in entries.items():
        cells = f"`{name}`", f"{entry['value']:g}", entry["rows"], entry["meaning"], entry.get("evidence", "")
        yield f"| {' | '.join(map(str, cells))} |"


def with_tables(page: str, places: dict[str, list[str]]) -> str:
    for name, lines in places.items():
        before, rest = page.split(f"<!-- {name} -->\n")
        after = rest.partition("<!-- end -->")[2]
        page = "\n".join([f"{before}<!-- {name} -->", *lines, f"<!-- end -->{after}"])
    return page


def plot(results: dict[str, Any], path: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(16, 8.5), layout="constrained")
    for place, (name, title) in enumerate(_TITLES.items()):
        rows = [row for row in results["scored_rows"] if row["table"] == name]
        axes = figure.add_subplot(2, 4, place + 1, xscale="log", yscale="log", aspect="equal", title=title)
        figures = [row[key] for row in rows for key in ("measured", "predicted")]
        low, high = min(figures) / 1.5, max(figures) * 1.5
        axes.fill_between(
            [low, high], [low / 1.2, high / 1.2], [low * 1.2, high * 1.2], color="0.9", label="within 20%"
        )
        for study in dict.fromkeys(map(_study, rows)):
            own = [row for row in rows if _study(row) == study]
            axes.scatter(
                [row["measured"] for row in own], [row["predicted"] for row in own], s=12, label=study
            )
        unit = "GiB" if "memory" in name else "s"
        axes.set(xlim=(low, high), ylim=(low, high), xlabel=f"measured, {unit}", ylabel=f"predicted, {unit}")
        axes.legend(frameon=False)
    figure.savefig(path, dpi=100, metadata={"Software": None})


def _study(row: dict[str, Any]) -> str:
    return re.split("[-:]", row["id"])[0]


def main() -> None:
    results = report(read_cases(BUNDLED), read_pairs(BUNDLED))
    for name, places in tables(results).items():
        page = DOCS / name
        page.write_text(with_tables(page.read_text(encoding="utf-8"), places), encoding="utf-8")
    plot(results, DOCS / "accuracy.png")


if __name__ == "__main__":
    main()
