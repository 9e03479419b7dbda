"""`hetrl check`."""

from typing import Annotated

import typer

from hetrl.cli import console
from hetrl.cli.destination import check_destination, is_standard_output
from hetrl.cli.options import AsJson, Output
from hetrl.errors import NoFitError
from hetrl.spec.limits import MAX_TOKENS
from hetrl.spec.wording import within


def check(
    cluster: Annotated[str, typer.Argument(metavar="CLUSTER", help="The machines, in a YAML or JSON file.")],
    launch: Annotated[
        str,
        typer.Option("--verl", metavar="FILE", help="A list of overrides, or a shell script. It is not run."),
    ],
    mean_prompt: Annotated[
        str | None, typer.Option(metavar="N", help="Tokens in the mean prompt. Default: its cap.")
    ] = None,
    mean_response: Annotated[
        str | None, typer.Option(metavar="N", help="Tokens in the mean response. Default: its cap.")
    ] = None,
    placement: Annotated[
        str | None,
        typer.Option(metavar="FILE", help="What `export` printed. Default: verl places its own pools."),
    ] = None,
    output: Output = None,
    as_json: AsJson = False,
) -> None:
    """Say whether a verl launch will start and fit, how long its step takes, and what could be gained."""
    from hetrl.spec.load import load_cluster

    means, nodes = (
        (_mean("--mean-prompt", mean_prompt), _mean("--mean-response", mean_response)),
        load_cluster(cluster),
    )
    if output is not None:
        check_destination(output, [cluster, launch, *filter(None, [placement])])
        if is_standard_output(output):
            output, as_json = None, True

    from hetrl.cli.progress import live_progress
    from hetrl.report.check import check_view
    from hetrl.verl import checking

    pinned = None if placement is None else checking.read_placement(placement)
    with live_progress() as progress:
        plan, phases = checking.check(nodes, launch, means, pinned, progress)
    if output is not None:
        plan.save(output)
    console.print_json(plan.to_dict()) if as_json else console.print_view(check_view(plan, phases))
    assert plan.estimate
    if plan.estimate.fits == "no":
        raise NoFitError("\n  ".join(["this launch will run out of memory", *plan.estimate.warnings]))
    for warning in plan.estimate.warnings:
        console.tell(f"Warning: {warning}")


def _mean(option: str, text: str | None) -> float | None:
    from hetrl.spec.fields import read_number

    with within(option):
        return None if text is None else read_number(text, 1, MAX_TOKENS)
