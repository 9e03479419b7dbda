"""`hetrl show`."""

from pathlib import Path
from typing import Annotated

import typer

from hetrl.cli import console
from hetrl.cli.shared_options import AsJson

app = typer.Typer(help="Say what HetRL knows of a GPU or a model.", no_args_is_help=True)


@app.command()
def gpu(
    name: Annotated[str | None, typer.Argument(metavar="NAME", help="Any usual spelling.")] = None,
    as_json: AsJson = False,
) -> None:
    """A GPU's figures and sources, or the catalog."""
    from hetrl.catalog.gpus import all_gpus, find_gpu
    from hetrl.report.gpus import gpu_facts, gpu_list, gpu_view

    if name is None and as_json:
        console.print_json([gpu_facts(entry) for entry in all_gpus()])
    elif name is None:
        console.print_view(gpu_list(all_gpus()))
    elif as_json:
        console.print_json(gpu_facts(find_gpu(name)))
    else:
        console.print_view(gpu_view(find_gpu(name)))


@app.command()
def model(
    name: Annotated[
        str | None,
        typer.Argument(metavar="NAME_OR_PATH", help="A catalog name, hub id, folder or config.json."),
    ] = None,
    as_json: AsJson = False,
) -> None:
    """A model's shape and source, or the catalog."""
    from hetrl.report.models import catalog_facts, model_facts, model_list, model_view
    from hetrl.spec.model_source import resolve_model

    if name is None and as_json:
        console.print_json(catalog_facts())
    elif name is None:
        console.print_view(model_list(catalog_facts()))
    elif as_json:
        console.print_json(model_facts(resolve_model(name, folder=Path())))
    else:
        console.print_view(model_view(model_facts(resolve_model(name, folder=Path()))))
