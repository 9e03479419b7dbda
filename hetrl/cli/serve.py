"""`hetrl serve`."""

from pathlib import Path
from typing import Annotated

import typer

from hetrl.cli.shared_options import named_as_typed
from hetrl.errors import InputError
from hetrl.nodes.cores import usable_cores

_USUAL_WORKERS = 4


def serve(
    host: Annotated[
        str, typer.Option(metavar="ADDRESS", help="Any but a loopback address needs a token.")
    ] = "127.0.0.1",
    port: Annotated[int, typer.Option(metavar="N", min=0, max=65535, help="0 takes any free port.")] = 8000,
    data_dir: Annotated[
        str, typer.Option(metavar="DIR", help="Where plans, jobs and runs are kept.")
    ] = "hetrl-data",
    config: Annotated[
        str | None, typer.Option(metavar="FILE", help="The Ray clusters, data, rewards and models for runs.")
    ] = None,
    token_file: Annotated[
        str | None, typer.Option(metavar="FILE", help="Holds the bearer token. Default: $HETRL_TOKEN.")
    ] = None,
    workers: Annotated[
        int | None,
        typer.Option(metavar="N", min=1, max=256, help="Searches at once. Default: one a core, up to four."),
    ] = None,
    queue: Annotated[int, typer.Option(metavar="N", min=0, max=10_000, help="Searches that may wait.")] = 32,
) -> None:
    """Plan, compare and apply over HTTP, with a web page."""
    from hetrl.api.config import Config, Settings, load_config, read_token
    from hetrl.api.listener import listen

    if not data_dir:
        raise InputError("is empty; name a folder", "--data-dir")
    settings = Settings(
        Path(data_dir),
        Config() if config is None else load_config(config),
        read_token(token_file),
        workers or min(usable_cores(), _USUAL_WORKERS),
        queue,
    )
    with named_as_typed(flags={"host": "--host", "port": "--port"}, files={}):
        listener = listen(host, port, has_token=bool(settings.token))

    from hetrl.api.server import serve_on

    with listener:
        serve_on(listener, settings)
