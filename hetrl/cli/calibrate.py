"""`hetrl calibrate`."""

from typing import Annotated

import typer

from hetrl.cli import console
from hetrl.cli.destination import check_destination, is_standard_output
from hetrl.cli.shared_options import AsJson

# An option takes one value, so the rest of `--from a b c` arrives as extra arguments.
SETTINGS = {"allow_extra_args": True}


def calibrate(
    context: typer.Context,
    plan: Annotated[str, typer.Argument(metavar="PLAN", help="The plan that ran: saved, or typed.")],
    logs: Annotated[
        list[str],
        typer.Option("--from", metavar="LOG_OR_RUN_DIR...", help="Folders of `apply`, or what verl printed."),
    ],
    output: Annotated[
        str | None,
        typer.Option("-o", metavar="CLUSTER", help="Save the corrected cluster, as YAML or .json."),
    ] = None,
    as_json: AsJson = False,
) -> None:
    """Correct a cluster's predictions from what a run measured.

    Without -o, it only shows the predicted times beside the measured ones.
    """
    from hetrl.spec.load import load_plan

    loaded, logs = load_plan(plan), [*logs, *context.args]
    if output is not None:
        check_destination(output, [plan, *logs], "cluster")
        if is_standard_output(output):
            output, as_json = None, True

    from hetrl.profiler.cluster_file import cluster_data, save_cluster
    from hetrl.profiler.log_comparison import compare_with_logs
    from hetrl.report.calibration import calibration_view

    comparison = compare_with_logs(loaded, logs)
    if output is not None:
        save_cluster(comparison.cluster, output)
    if as_json:
        console.print_json(cluster_data(comparison.cluster))
        console.tell_view(calibration_view(comparison))
    else:
        console.print_view(calibration_view(comparison))
    for warning in comparison.warnings:
        console.tell(f"Warning: {warning}")
    if output is not None:
        console.tell(f"Saved the corrected cluster to {output}")
    elif not as_json:
        console.tell("Nothing was saved. To plan with these corrections, add -o CLUSTER.")
