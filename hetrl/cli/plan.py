"""`hetrl plan`."""

import shlex
from typing import Annotated, get_args

import typer

from hetrl.cli import console
from hetrl.cli.destination import check_destination, output_plan
from hetrl.cli.shared_options import (
    LAUNCH_HELP,
    SEARCH_FLAGS,
    AsJson,
    ClusterFile,
    Evaluations,
    Example,
    Gap,
    ImageTokens,
    MaxStepSeconds,
    MaxToolSeconds,
    MeanPrompt,
    MeanResponse,
    MeanTurns,
    ModelShape,
    Objective,
    Output,
    Oversampling,
    RewardModelShape,
    RewardSeconds,
    RewardTokens,
    Seed,
    TimeLimit,
    ToolSeconds,
    ToolTokens,
    WorkloadFile,
    limits,
    named_as_typed,
    spec_files,
)
from hetrl.errors import InputError
from hetrl.spec.engines import Engine


def plan(
    cluster: ClusterFile = None,
    workload: WorkloadFile = None,
    example: Example = False,
    launch: Annotated[
        str | None, typer.Option("--verl", metavar="FILE", help=f"In place of WORKLOAD. {LAUNCH_HELP}")
    ] = None,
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
    solver: Annotated[
        str,
        typer.Option(
            metavar="NAME", help="hybrid; ilp, for a proof; or a baseline: grouped, uniform or split."
        ),
    ] = "hybrid",
    engine: Annotated[
        str | None,
        typer.Option(metavar="NAME", help=f"One of {', '.join(get_args(Engine))}. Default: the workload's."),
    ] = None,
    objective: Objective = "time",
    max_step_seconds: MaxStepSeconds = None,
    earlier: Annotated[
        str | None,
        typer.Option("--from", metavar="PLAN", help="Start from this plan, and show what moves."),
    ] = None,
    time_limit: TimeLimit = None,
    evaluations: Evaluations = None,
    seed: Seed = "0",
    gap: Gap = "0.01",
    cold: Annotated[bool, typer.Option("--no-warm-start", help="Run ilp without the hybrid's plan.")] = False,
    backend: Annotated[
        str,
        typer.Option(metavar="NAME", help="What solves ilp's programmes: highs, cbc, or another of PuLP's."),
    ] = "highs",
    output: Output = None,
    as_json: AsJson = False,
) -> None:
    """Find the fastest plan that fits, or the cheapest.

    The search stops by itself. Ctrl-C stops it sooner, with the best plan so far.
    """
    from hetrl.spec.load import load_cluster, load_workload

    if launch is not None and (cluster is None or workload is not None or example):
        raise InputError("takes the place of WORKLOAD; run `hetrl plan CLUSTER --verl FILE`", "--verl")
    files = spec_files("plan", cluster, workload if launch is None else launch, example)
    specs = load_cluster(files["cluster"]), load_workload(files["workload"]) if launch is None else None
    if output is not None:
        check_destination(output, files.values())

    from hetrl import planner
    from hetrl.cli.progress import live_progress

    options = limits(time_limit, evaluations, seed, gap)
    options.update(warm_start=not cold, backend=backend, objective=objective)
    options.update(max_step_seconds=max_step_seconds, from_plan=earlier)
    options.update(verl=launch, mean_prompt=mean_prompt, mean_response=mean_response)
    options.update(model=model, reward_model=reward_model, mean_turns=mean_turns, tool_tokens=tool_tokens)
    options.update(tool_seconds=tool_seconds, max_tool_seconds=max_tool_seconds, oversampling=oversampling)
    options.update(reward_tokens=reward_tokens, reward_seconds=reward_seconds, image_tokens=image_tokens)
    with named_as_typed(SEARCH_FLAGS, files), live_progress() as progress:
        best = planner.plan(*specs, solver=solver, engine=engine, progress=progress, **options)
    output_plan(best, output, as_json)
    if best.launch and best.launch.changes and not as_json:
        first, saved = ("", shlex.quote(output)) if output else ("add -o PLAN, and ", "PLAN")
        console.tell(f"For the changed launch, {first}run: hetrl export {saved} --to verl")
    if example and not as_json:
        console.tell("\n  ".join(["\nTo plan your own job, copy and edit:", *files.values()]))
