"""The arguments and options that several commands share, and errors that name them as they were typed."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Annotated, Any

import typer

from hetrl.catalog import example as example_files
from hetrl.errors import InputError

AsJson = Annotated[bool, typer.Option("--json", help="Print one JSON value, and nothing else.")]
Output = Annotated[str | None, typer.Option("-o", metavar="PLAN", help="Save the plan to this JSON file.")]

ClusterFile = Annotated[
    str | None, typer.Argument(metavar="CLUSTER", help="The machines, in a YAML or JSON file.")
]
WorkloadFile = Annotated[
    str | None, typer.Argument(metavar="WORKLOAD", help="The RL job, in a YAML or JSON file.")
]
Example = Annotated[bool, typer.Option("--example", help="Take the built-in example instead.")]
TimeLimit = Annotated[str | None, typer.Option(metavar="SECONDS", help="Stop a search after this long.")]
Evaluations = Annotated[
    str | None, typer.Option(metavar="N", help="Try at most N plans. With a seed, it repeats exactly.")
]
Seed = Annotated[str, typer.Option(metavar="N", help="The seed of the search.")]
Gap = Annotated[
    str,
    typer.Option(metavar="SHARE", help="A plan proven within this of the best is optimal, and ilp stops."),
]
Objective = Annotated[
    str, typer.Option(metavar="NAME", help="time; or cost, the price per step of the nodes that are used.")
]
MaxStepSeconds = Annotated[
    str | None, typer.Option(metavar="SECONDS", help="Accept no plan with a longer step.")
]
LAUNCH_HELP = "A list of verl's overrides, or a shell script. It is not run."


def _figure(metavar: str, text: str) -> Any:
    return typer.Option(metavar=metavar, help=f"A launch's {text}")


MeanPrompt = Annotated[str | None, _figure("N", "mean prompt. Default: its cap.")]
MeanResponse = Annotated[str | None, _figure("N", "mean response, less tools' tokens. Default: its cap.")]
ModelShape = Annotated[
    str | None,
    typer.Option("--model", metavar="NAME_OR_CONFIG", help="The shape of a launch's actor. Its path stays."),
]
RewardModelShape = Annotated[
    str | None, typer.Option(metavar="NAME_OR_CONFIG", help="The same, for its reward model.")
]
MeanTurns = Annotated[str | None, _figure("N", "mean number of turns in a response.")]
ToolSeconds = Annotated[str | None, _figure("SECONDS", "mean time for a tool call.")]
MaxToolSeconds = Annotated[str | None, _figure("SECONDS", "slowest tool call in a step. Default: the mean.")]
ToolTokens = Annotated[str | None, _figure("N", "tokens that a tool call returns.")]
Oversampling = Annotated[str | None, _figure("RATIO", "responses generated for each that is trained on.")]
RewardTokens = Annotated[str | None, _figure("N", "mean verdict, where a judge writes one.")]
RewardSeconds = Annotated[str | None, _figure("SECONDS", "time in its reward function, for one response.")]
ImageTokens = Annotated[str | None, _figure("N", "tokens of images in the mean prompt.")]

SEARCH_FLAGS = {
    "mean_prompt": "--mean-prompt",
    "mean_response": "--mean-response",
    "model": "--model",
    "reward_model": "--reward-model",
    "mean_turns": "--mean-turns",
    "tool_seconds": "--tool-seconds",
    "max_tool_seconds": "--max-tool-seconds",
    "tool_tokens": "--tool-tokens",
    "oversampling": "--oversampling",
    "reward_tokens": "--reward-tokens",
    "reward_seconds": "--reward-seconds",
    "image_tokens": "--image-tokens",
    "solver": "--solver",
    "engine": "--engine",
    "time_limit_seconds": "--time-limit",
    "evaluations": "--evaluations",
    "seed": "--seed",
    "gap": "--gap",
    "warm_start": "--no-warm-start",
    "backend": "--backend",
    "objective": "--objective",
    "max_step_seconds": "--max-step-seconds",
    "from_plan": "--from",
}


@contextmanager
def named_as_typed(flags: Mapping[str, str], files: Mapping[str, str]) -> Iterator[None]:
    """Reword an `InputError` with the flags and file names that the user typed."""
    try:
        yield
    except InputError as error:
        if error.source:
            raise InputError(error.problem, error.field, files.get(error.source, error.source)) from None
        raise InputError(error.problem, flags.get(error.field, error.field)) from None


def limits(time_limit: str | None, evaluations: str | None, seed: str, gap: str) -> dict[str, Any]:
    """The search limits, as text: the library parses and validates numbers as it does in a spec."""
    return {"time_limit_seconds": time_limit, "evaluations": evaluations, "seed": seed, "gap": gap}


def spec_files(command: str, cluster: str | None, workload: str | None, example: bool) -> dict[str, str]:
    if example:
        if cluster is not None:
            raise InputError(
                f"takes no files, but {cluster} was given; leave out one or the other", "--example"
            )
        return {"cluster": str(example_files.CLUSTER), "workload": str(example_files.WORKLOAD)}
    if cluster is None or workload is None:
        missing = "CLUSTER and WORKLOAD are" if cluster is None else "WORKLOAD is"
        remedy = f"run `hetrl {command} CLUSTER WORKLOAD`, or `hetrl {command} --example`"
        raise InputError(f"{missing} missing; {remedy}")
    return {"cluster": cluster, "workload": workload}
