"""`hetrl profile`."""

import sys
from contextlib import redirect_stdout
from typing import TYPE_CHECKING, Annotated

import typer

from hetrl.cli import console
from hetrl.cli.destination import check_destination, is_standard_output
from hetrl.cli.shared_options import AsJson
from hetrl.cli.signals import sigterm_as_interrupt
from hetrl.errors import InputError
from hetrl.spec.wording import show, within

if TYPE_CHECKING:
    from hetrl.spec.cluster import Cluster

_WAIT_SECONDS = 60


def profile(
    context: typer.Context,
    address: Annotated[
        str | None,
        typer.Option("--ray", metavar="ADDRESS", help="Measure the Ray cluster at HOST:PORT, or auto."),
    ] = None,
    local: Annotated[bool, typer.Option("--local", help="Measure this machine.")] = False,
    files: Annotated[
        list[str] | None,
        typer.Option(
            "--from",
            metavar="FILE...",
            help="Read what nvidia-smi, rocm-smi, Slurm, kubectl, Ray or a network test printed.",
        ),
    ] = None,
    wait: Annotated[
        str | None,
        typer.Option(
            metavar="SECONDS", help=f"How long a node may take to answer. Default: {_WAIT_SECONDS}."
        ),
    ] = None,
    into: Annotated[
        str | None,
        typer.Option(metavar="CLUSTER", help="The spec that the files update. -o may name it too."),
    ] = None,
    node: Annotated[
        str | None, typer.Option(metavar="NAME", help="The node that the files describe.")
    ] = None,
    region: Annotated[
        str | None, typer.Option(metavar="NAME", help="The region of the nodes that the files describe.")
    ] = None,
    link: Annotated[
        tuple[str, str] | None,
        typer.Option(metavar="END END", help="The two regions, or nodes, that iperf3 ran between."),
    ] = None,
    gpu: Annotated[
        list[str] | None,
        typer.Option(
            metavar="NAME", help="What a GPU is, where the files leave that open. One for each kind."
        ),
    ] = None,
    output: Annotated[
        str | None, typer.Option("-o", metavar="CLUSTER", help="Save the cluster, as YAML or .json.")
    ] = None,
    as_json: AsJson = False,
) -> None:
    """Write a cluster spec, by measuring the cluster or from files that you have.

    With no other option, --from takes one machine's files as one node.
    """
    if [address is not None, local, files is not None].count(True) != 1 or address == "":
        raise InputError("give one of --ray ADDRESS, --local and --from FILE...")
    if files is None:
        _refuse("--from", into=into, node=node, region=region, link=link, gpu=gpu)
        if context.args:
            raise InputError(f"{show(context.args[0])} belongs to no option; to save there, put -o before it")
    else:
        _refuse("--ray or --local", wait=wait)
    paths = [*(files or ()), *context.args]
    if output is not None:
        check_destination(output, paths, "cluster")
        if is_standard_output(output):
            output, as_json = None, True

    if files is None:
        _output_cluster(_measure(address, wait), None, output, as_json)
        return

    from hetrl.profiler.importers.importer import ImportOptions, import_files
    from hetrl.spec.load import load_cluster

    earlier = None if into is None else load_cluster(into)
    _output_cluster(
        import_files(paths, ImportOptions(node, region, link, gpu or ()), earlier), earlier, output, as_json
    )


def _refuse(mode: str, **options: object) -> None:
    for name, value in options.items():
        if value is not None:
            raise InputError(f"only goes with {mode}; leave it out", f"--{name}")


def _measure(address: str | None, wait: str | None) -> "Cluster":
    from hetrl.spec.fields import read_number

    with within("--wait"):
        seconds = _WAIT_SECONDS if wait is None else read_number(wait, 1, 1e6)

    from hetrl.launcher import profiling

    with sigterm_as_interrupt(), redirect_stdout(sys.stderr):  # Ray prints
        return profiling.profile(address, seconds, console.tell)


def _output_cluster(cluster: "Cluster", earlier: "Cluster | None", output: str | None, as_json: bool) -> None:
    from hetrl.profiler.cluster_file import cluster_data, save_cluster
    from hetrl.report.cluster import cluster_view

    if output is not None:
        save_cluster(cluster, output)
    console.print_json(cluster_data(cluster)) if as_json else console.print_view(cluster_view(cluster))
    told = _warnings(earlier)
    for warning in _warnings(cluster):
        if warning not in told:
            console.tell(f"Warning: {warning}")
    if output is not None:
        console.tell(f"Saved the cluster to {output}")
    elif not as_json:
        console.tell("Nothing was saved. To plan for this cluster, add -o CLUSTER.")


def _warnings(cluster: "Cluster | None") -> tuple[str, ...]:
    return cluster.profile.warnings if cluster and cluster.profile else ()
