"""What `hetrl apply` does and prints for a verl plan."""

from pathlib import Path
from typing import Any

from rich.console import Group

from hetrl.cli import console
from hetrl.cli.run_monitor import RunMonitor, placement_rows
from hetrl.cli.signals import sigterm_as_interrupt
from hetrl.errors import InputError
from hetrl.launcher.entrypoint import already_taken
from hetrl.launcher.manifest import MODEL
from hetrl.launcher.verl.runner import VerlRun
from hetrl.profiler.log_comparison import LogComparison, compare_with_logs
from hetrl.report.calibration import calibration_view
from hetrl.report.run import placement_view
from hetrl.spec.plan import Plan


def apply_verl(
    plan: Plan, run: VerlRun, output: Path, monitor: RunMonitor, queues: bool, dry_run: bool, as_json: bool
) -> None:
    for warning in run.warnings:
        console.tell(f"Warning: {warning}")
    folder, rows = run.folder, list[dict[str, Any]]()
    with sigterm_as_interrupt():
        folder.manifest.check_idle()
        if trains := dry_run or not folder.is_finished:
            folder.manifest.check_replaceable()
            folder.check_resumable()
            run.check_python()
            pools = run.await_claims(monitor.on_wait if queues and not dry_run else None)
            rows = [row | {"pool": pool} for pool in pools for row in placement_rows(plan, pools[pool])]
        if dry_run:
            answer: dict[str, Any] = {"placement": rows, "command": run.command}
            console.print_json(answer) if as_json else console.print_view(placement_view(rows))
            return
        monitor.on_start()
        with folder.opened():
            if trains:
                console.tell_view(placement_view(rows))
                run.train(console.tell)
            else:
                console.tell(already_taken(folder.steps_saved))
            if (steps := folder.steps_saved) and not folder.manifest.has_model_of(steps):
                run.save_model()

    log, model = output / folder.log.name, str(output / MODEL) if steps else None
    comparison = _compared(plan, log) if trains else None
    if as_json:
        times = _times(comparison) if comparison else {}
        answer = {"run": str(output), "model": model, "steps": steps, "log": str(log), "times": times}
        console.print_json(answer | {"placement": rows, "command": run.command})
        return
    if comparison:
        console.print_view(Group("", calibration_view(comparison)))
        console.tell(f"To plan with these corrections, give {log} to `hetrl calibrate`.")
    absent = f"Warning: there is no model, since verl left no checkpoint in {folder.checkpoints}."
    console.tell(f"The trained model is in {model}" if model else absent)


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
