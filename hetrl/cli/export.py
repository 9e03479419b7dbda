"""`hetrl export`."""

from pathlib import Path
from typing import Annotated

import typer

from hetrl.cli import console
from hetrl.cli.shared_options import AsJson, named_as_typed
from hetrl.errors import InputError
from hetrl.spec.wording import within


def export(
    plan: Annotated[str, typer.Argument(metavar="PLAN", help="A saved plan, or one that you typed.")],
    target: Annotated[
        str | None, typer.Option("--to", metavar="TRAINER", help="verl or torch. Default: the plan's own.")
    ] = None,
    launcher: Annotated[
        str, typer.Option(metavar="NAME", help="shell; slurm, for a batch script; or kuberay, for a RayJob.")
    ] = "shell",
    image: Annotated[
        str | None, typer.Option(metavar="NAME", help="For kuberay: the image of every pod.")
    ] = None,
    volume: Annotated[
        str | None, typer.Option(metavar="CLAIM", help="For kuberay: a volume that every pod can write to.")
    ] = None,
    as_json: AsJson = False,
) -> None:
    """Print what launches a plan: verl's command, or a job for Slurm or KubeRay.

    A plan that was made from a script comes back as that script, with its changes.
    A plan that the trainer cannot run is refused, with the reason.
    """
    from hetrl.spec.load import load_plan

    loaded = load_plan(plan)

    from hetrl import exporter
    from hetrl.inputs.paths import search_folders
    from hetrl.schedulers.kuberay import Site

    with named_as_typed({"to": "--to", "launcher": "--launcher"}, {}):
        trainer, way = exporter.read_choices(loaded, target, launcher)
    site = {name: value for name, value in (("image", image), ("volume", volume)) if value}
    if site and way != "kuberay":
        raise InputError("only goes with `--launcher kuberay`; leave it out", f"--{next(iter(site))}")
    with within(source=plan):
        found = exporter.exported(loaded, trainer, way, Path(plan).stem, search_folders(plan), Site(**site))
    console.print_json(found.facts) if as_json else console.print_exactly(found.text)
    if loaded.launch and not as_json:
        from hetrl.report.changes import changes_view

        console.tell_view(changes_view(loaded))
    for warning in found.warnings:
        console.tell(f"Warning: {warning}")
