"""`hetrl apply`."""

import sys
from contextlib import redirect_stdout
from pathlib import Path
from typing import Annotated

import typer

from hetrl.cli import console
from hetrl.cli.shared_options import AsJson
from hetrl.cli.signals import sigterm_as_interrupt
from hetrl.errors import InputError
from hetrl.spec.wording import show, within


def apply(
    plan: Annotated[str, typer.Argument(metavar="PLAN", help="A saved plan, or one that you typed.")],
    overrides: Annotated[
        list[str] | None, typer.Argument(metavar="[-- OVERRIDE...]", help="For verl: further overrides.")
    ] = None,
    address: Annotated[
        str | None, typer.Option("--ray", metavar="ADDRESS", help="The Ray cluster's HOST:PORT, or auto.")
    ] = None,
    local: Annotated[bool, typer.Option("--local", help="Start a private Ray on this machine.")] = False,
    steps: Annotated[
        str | None, typer.Option(metavar="N", help="Steps in all. Default: training.steps, or the data once.")
    ] = None,
    dry_run: Annotated[
        bool, typer.Option("--dry-run", help="Show the placement, and reserve nothing.")
    ] = False,
    wait: Annotated[
        str, typer.Option(metavar="SECONDS", help="How long to wait for missing nodes or GPUs.")
    ] = "10",
    queue: Annotated[
        bool, typer.Option("--queue", help="Wait without limit for GPUs that other jobs hold.")
    ] = False,
    output: Annotated[
        str | None,
        typer.Option("-o", metavar="RUN_DIR", help="The run's folder. Default: runs/ and the plan's name."),
    ] = None,
    python: Annotated[
        str | None, typer.Option(metavar="PATH", help="For verl: the Python that has it. Default: this one.")
    ] = None,
    as_json: AsJson = False,
    tells_records: Annotated[bool, typer.Option("--tell-records", hidden=True)] = False,  # for the service
) -> None:
    """Train as a plan says, on a Ray cluster.

    The same command again resumes from the last checkpoint. A verl plan is launched on verl, pinned to its
    nodes.
    """
    from hetrl.spec.fields import read_number, read_whole

    if local == (address is not None) or address == "":
        raise InputError("give either --ray ADDRESS or --local")
    if output == "":
        raise InputError("is empty; name a folder", "-o")
    with within("--steps"):
        total = None if steps is None else read_whole(steps, 1, 10**9)
    with within("--wait"):
        seconds = read_number(wait, 0, 1e9)

    from hetrl.backends.registry import backend_of
    from hetrl.cli.run_monitor import RunMonitor, placement_rows
    from hetrl.launcher import entrypoint
    from hetrl.report.run import placement_view

    loaded, target = entrypoint.runnable(plan), entrypoint.RayTarget(address, seconds, queue)
    folder = Path(output or Path("runs", Path(plan).stem))
    if backend_of(loaded.workload).runs_on_verl:
        from hetrl.cli.apply_verl import apply_verl
        from hetrl.launcher.verl.runner import VerlRun

        program = sys.executable if python is None else python
        run = VerlRun(loaded, plan, target, folder, program, total, overrides or ())
        apply_verl(loaded, run, folder, RunMonitor(loaded, tells_records), queue, dry_run, as_json)
        return
    if overrides or python is not None:
        given = show(overrides[0]) if overrides else "--python"
        raise InputError(
            f"{given} is only for a verl plan, and this plan's engine is {loaded.workload.engine}"
        )
    assert loaded.estimate
    for warning in loaded.estimate.warnings:
        console.tell(f"Warning: {warning}")
    if dry_run:
        with sigterm_as_interrupt(), redirect_stdout(sys.stderr):
            rows = placement_rows(loaded, entrypoint.dry_run(loaded, target, folder))
        console.print_json({"placement": rows}) if as_json else console.print_view(placement_view(rows))
        return
    # Ray and reward functions print.
    with sigterm_as_interrupt(), redirect_stdout(sys.stderr), RunMonitor(loaded, tells_records) as monitor:
        entrypoint.apply(loaded, plan, target, folder, total, monitor)
    monitor.print_summary(folder, as_json)
