"""`hetrl compare`."""

from hetrl.cli import console
from hetrl.cli.shared_options import (
    SEARCH_FLAGS,
    AsJson,
    ClusterFile,
    Evaluations,
    Example,
    Gap,
    MaxStepSeconds,
    Objective,
    Seed,
    TimeLimit,
    WorkloadFile,
    limits,
    named_as_typed,
    spec_files,
)


def compare(
    cluster: ClusterFile = None,
    workload: WorkloadFile = None,
    example: Example = False,
    objective: Objective = "time",
    max_step_seconds: MaxStepSeconds = None,
    time_limit: TimeLimit = None,
    evaluations: Evaluations = None,
    seed: Seed = "0",
    gap: Gap = "0.01",
    as_json: AsJson = False,
) -> None:
    """Run every solver, and show their plans side by side.

    Each has the limits to itself. Ctrl-C shows the results so far.
    """
    from hetrl.spec.load import load_cluster, load_workload

    files = spec_files("compare", cluster, workload, example)
    specs = load_cluster(files["cluster"]), load_workload(files["workload"])

    from hetrl import comparer
    from hetrl.cli.progress import live_progress
    from hetrl.report.solvers import solvers_view

    options = limits(time_limit, evaluations, seed, gap)
    options.update(objective=objective, max_step_seconds=max_step_seconds)
    with named_as_typed(SEARCH_FLAGS, files), live_progress() as progress:
        comparison = comparer.compare(*specs, progress=progress, **options)
    if as_json:
        console.print_json(comparison.to_dict())
    else:
        console.print_view(solvers_view(comparison))
