"""`hetrl check`."""

import shlex
from contextlib import suppress
from dataclasses import replace
from itertools import count
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from hetrl.cli import console
from hetrl.cli.destination import check_destination, is_standard_output
from hetrl.cli.shared_options import (
    LAUNCH_HELP,
    SEARCH_FLAGS,
    AsJson,
    ImageTokens,
    MaxToolSeconds,
    MeanPrompt,
    MeanResponse,
    MeanTurns,
    ModelShape,
    Output,
    Oversampling,
    RewardModelShape,
    RewardSeconds,
    RewardTokens,
    ToolSeconds,
    ToolTokens,
)
from hetrl.errors import HetRLError, NoFitError
from hetrl.spec.wording import within

if TYPE_CHECKING:
    from hetrl.backends.verl.checking import Verdict
    from hetrl.backends.verl.text.hints import Hints
    from hetrl.spec.plan import Plan


def check(
    cluster: Annotated[str, typer.Argument(metavar="CLUSTER", help="The machines, in a YAML or JSON file.")],
    launch: Annotated[str, typer.Option("--verl", metavar="FILE", help=LAUNCH_HELP)],
    mean_prompt: MeanPrompt = None,
    mean_response: MeanResponse = None,
    model: ModelShape = None,
    reward_model: RewardModelShape = None,
    mean_turns: MeanTurns = None,
    tool_seconds: ToolSeconds = None,
    max_tool_seconds: MaxToolSeconds = None,
    tool_tokens: ToolTokens = None,
    oversampling: Oversampling = None,
    reward_tokens: RewardTokens = None,
    reward_seconds: RewardSeconds = None,
    image_tokens: ImageTokens = None,
    placement: Annotated[
        str | None,
        typer.Option(metavar="FILE", help="What `export` printed. Default: verl places its own pools."),
    ] = None,
    time_limit: Annotated[
        str, typer.Option(metavar="SECONDS", help="How long to look for a better plan; 0 for not at all.")
    ] = "10",
    output: Output = None,
    as_json: AsJson = False,
) -> None:
    """Say whether a verl launch will start and fit, how long its step takes, and what could be gained."""
    from hetrl.spec.fields import read_number
    from hetrl.spec.load import load_cluster

    with within("--time-limit"):
        seconds = read_number(time_limit, 0, 1e9)
    nodes = load_cluster(cluster)
    if output is not None:
        check_destination(output, [cluster, launch, *filter(None, [placement])])
        if is_standard_output(output):
            output, as_json = None, True

    from hetrl.backends.verl import checking
    from hetrl.backends.verl.reading import read_launch
    from hetrl.backends.verl.text.hints import Hints

    pinned = None if placement is None else checking.read_placement(placement)
    hints = Hints(
        *(mean_prompt, mean_response, model, reward_model),
        *(mean_turns, tool_seconds, max_tool_seconds, tool_tokens),
        *(oversampling, reward_tokens, reward_seconds, image_tokens),
    )
    reading = read_launch(launch, hints)
    try:
        verdict = checking.check(nodes, replace(reading, placement=pinned or reading.placement), hints)
    except NoFitError as error:
        if reading.notes.refused:
            raise
        raise NoFitError(
            f"{error}\nTo look for a layout that starts: {_command(cluster, launch, hints)}"
        ) from None
    plan = verdict.plan
    if output is not None:
        plan.save(output)
    fails = _print_verdict(verdict, as_json)

    if verdict.shortened:
        hints = Hints(f"{plan.workload.prompt.mean:g}", f"{plan.workload.response.mean:g}", *hints[2:])
    if seconds and (
        better := _print_better_plan(verdict, seconds, _command(cluster, launch, hints), as_json)
    ):
        assert plan.search and better.estimate  # noqa: PT018
        search = plan.search.model_copy(update={"alternatives": {"verl": better.estimate.step_seconds}})
        plan = plan.model_copy(update={"search": search})
        if output is not None:
            plan.save(output)
    if as_json:
        console.print_json(plan.to_dict())
    if fails:
        raise typer.Exit(3)


def _print_verdict(verdict: "Verdict", as_json: bool) -> bool:
    """Print the verdict. Return whether the launch would fail."""
    from hetrl.report.check import check_view, verdict_line

    estimate, refused = verdict.plan.estimate, verdict.reading.notes.refused
    assert estimate
    console.tell(verdict_line(verdict).plain) if as_json else console.print_view(check_view(verdict))
    if refused or estimate.fits == "no":
        failure = "will not start" if refused else "will run out of memory"
        console.tell("\n  ".join([f"Error: this launch {failure}", *refused, *estimate.warnings]))
        return True
    for warning in estimate.warnings:
        console.tell(f"Warning: {warning}")
    return False


def _print_better_plan(verdict: "Verdict", seconds: float, command: str, as_json: bool) -> "Plan | None":
    from rich.console import Group

    from hetrl import planner
    from hetrl.cli.progress import live_progress
    from hetrl.report.changes import changes_view
    from hetrl.report.text import printable

    with suppress(KeyboardInterrupt):  # the verdict stands without a plan
        try:
            with live_progress() as progress:
                cluster, reading = verdict.plan.cluster, verdict.reading
                better = planner.plan(
                    cluster, verl=reading, time_limit_seconds=max(seconds, 0.001), progress=progress
                )
        except HetRLError as error:
            if not verdict.reading.notes.refused:
                console.tell(f"There is no better plan: {error}")
            return None
        assert better.launch
        view = Group("", changes_view(better))
        console.tell_view(view) if as_json else console.print_view(view)
        if better.launch.changes:
            saving = f"To save this plan: {command}"
            console.tell(saving) if as_json else console.print_line(printable(saving))
        return better
    return None


def _command(cluster: str, launch: str, hints: "Hints") -> str:
    """The `hetrl plan` command for this launch, with an output file that does not exist yet."""
    given = ((SEARCH_FLAGS[name], value) for name, value in hints._asdict().items())
    options = [word for flag, value in given if value is not None for word in (flag, str(value))]
    names = (f"plan{f'-{number}' * (number > 1)}.json" for number in count(1))
    output = next(name for name in names if not Path(name).exists())
    return shlex.join(["hetrl", "plan", cluster, "--verl", launch, *options, "-o", output])
