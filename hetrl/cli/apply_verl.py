"""What `hetrl apply` does and prints for a verl plan."""

from pathlib import Path
from typing import Any

from rich.console import Group

from hetrl.cli import console
from hetrl.cli.following import placement_rows
from hetrl.cli.signals import terminable
from hetrl.errors import InputError
from hetrl.launcher.verl_run import LOG_FILE, VerlRun
from hetrl.profiler.log_comparison import LogComparison, compare_with_logs
from hetrl.report.calibration import calibration_view
from hetrl.report.run import placement_view
from hetrl.spec.plan import Plan


def apply_verl(plan: Plan, run: VerlRun, folder: Path, dry_run: bool, as_json: bool) -> None:
    for warning in run.warnings:
        console.tell(f"Warning: {warning}")
    with terminable():
        run.check_python()
        pools = run.await_claims()
        rows = [row | {"pool": pool} for pool in pools for row in placement_rows(plan, pools[pool])]
        answer: dict[str, Any] = {"placement": rows, "command": run.command}
        if dry_run:
            console.print_json(answer) if as_json else console.print_view(placement_view(rows))
            return
        console.tell_view(placement_view(rows))
        run.train(folder, console.tell)

    log = folder / LOG_FILE
    comparison = _compared(plan, log)
    if as_json:
        times = _times(comparison) if comparison else {}
        console.print_json({"run": str(folder), "log": str(log), "times": times, **answer})
    elif comparison:
        console.print_view(Group("", calibration_view(comparison)))
        console.tell(f"To plan with these corrections, give {log} to `hetrl calibrate`.")


def _compared(plan: Plan, log: Path) -> LogComparison | None:
    try:
        comparison = compare_with_logs(plan, [str(log)])
    except InputError as error:
        console.tell(f"Warning: verl finished, but no phase was measured: {error}")
        return None
    for warning in comparison.warnings:
        console.tell(f"Warning: {warning}")
    return comparison


def _times(comparison: LogComparison) -> dict[str, dict[str, float | None]]:
    return {
        row.name: {"predicted_seconds": row.predicted, "measured_seconds": row.measured}
        for row in (*comparison.phases, comparison.step)
    }
