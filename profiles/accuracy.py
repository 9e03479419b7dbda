"""Predict each row of some tables of published measurements, and say how far off the cost model is."""

import argparse
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from rows.gains import GAINS
from rows.reading import MEMORY_TABLES, TABLES, read_cases, read_pairs
from rows.scoring import report
from rows.table import BUNDLED

_WORST = 10


def lines(results: dict[str, Any]) -> Iterator[str]:
    def percent(error: float | None) -> str:
        return "-" if error is None else f"{error:.1%}"

    yield f"{'':18}{'rows':>6}{'skipped':>9}{'median':>9}{'mean':>9}{'median, calibrated':>20}"
    for name in (*TABLES, *MEMORY_TABLES, *GAINS):
        table, calibrated = results[name], results["calibrated"].get(name, {}).get("median_error")
        errors = (
            f"{percent(table['median_error']):>9}{percent(table['mean_error']):>9}{percent(calibrated):>20}"
        )
        yield f"{name:18}{table['rows']:6}{table['skipped']:9}{errors}"
    whole, pairs = results["rl_steps"]["whole_steps"], results["sync_async_pairs"]
    yield f"\nRL rows scored on the whole step: {whole['rows']}, median {percent(whole['median_error'])}"
    yield f"RL steps of 2026 that are predicted not to fit: {results['rl_steps_2026']['not_fitting']}"
    yield f"Calibrated on one row, pooled: median {percent(results['calibrated']['all']['median_error'])}"
    if (correlation := results["mixed_rank_correlation"]) is not None:
        yield f"Rank correlation on mixed GPUs: {correlation:.2f}"
    yield f"Sync and async pairs in the measured order: {pairs['in_measured_order']} of {pairs['pairs']}"
    yield "\nWorst rows, predicted against measured:"
    for row in sorted(results["scored_rows"], key=lambda row: -abs(row["error"]))[:_WORST]:
        yield "  {error:+5.0%}  {id}: {predicted:.4g} against {measured:.4g} ({of})".format(**row)
    yield "\nSkipped:" if results["skipped_rows"] else "\nNo row was skipped."
    for row in results["skipped_rows"]:
        yield f"  {row['id']} ({row['table']}): {row['reason']}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, default=BUNDLED, metavar="DIR", help="a folder of tables")
    parser.add_argument("--json", action="store_true", help="print one JSON object")
    options = parser.parse_args()
    files = [f"{reader.file}.csv" for reader in TABLES.values()]
    if not any((options.data / file).is_file() for file in files):
        parser.error(f"{options.data} has none of {', '.join(files)}")
    results = report(read_cases(options.data), read_pairs(options.data))
    print(json.dumps(results, indent=1) if options.json else "\n".join(lines(results)))


if __name__ == "__main__":
    main()
