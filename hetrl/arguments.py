"""The arguments of the library's calls, read and checked."""

from typing import NamedTuple, get_args

from hetrl.backends.registry import backend_of, evaluator_for, other_engine
from hetrl.completion import complete, is_complete
from hetrl.cost.constraints import check_constraints, names_in
from hetrl.cost.evaluator import Evaluator
from hetrl.cost.topology import can_run
from hetrl.errors import InputError
from hetrl.solver.goal import Goal, Objective
from hetrl.solver.problem import FREE_SOLVERS, SOLVERS, Options, SolverName
from hetrl.spec.cluster import Cluster
from hetrl.spec.engines import Engine
from hetrl.spec.fields import read_choice, read_flag, read_number, read_text, read_whole
from hetrl.spec.load import Source, load_cluster, load_plan, load_training, load_workload, source_name
from hetrl.spec.plan import ANY_ENGINE, Plan
from hetrl.spec.wording import show, within
from hetrl.spec.workload import Workload


class Job(NamedTuple):
    evaluator: Evaluator
    notes: tuple[str, ...]  # on what was chosen for the user
    engine: str  # as it was asked for


def read_limits(time_limit_seconds: float | None, evaluations: int | None, seed: int, gap: float) -> Options:
    with within("time_limit_seconds"):
        seconds = None if time_limit_seconds is None else read_number(time_limit_seconds, 0.001, 1e9)
    with within("evaluations"):
        most = None if evaluations is None else read_whole(evaluations, 1, 10**12)
    with within("gap"):
        gap = read_number(gap, 0, 0.99)
    with within("seed"):
        return Options(seconds=seconds, evaluations=most, seed=read_whole(seed, -(2**63), 2**64), gap=gap)


def read_solver(options: Options, solver: str, warm_start: bool = True, backend: str = "highs") -> Options:
    with within("solver"):
        name: SolverName = read_choice(solver, SOLVERS)
    with within("warm_start"):
        warm_start = read_flag(warm_start)
    with within("backend"):
        backend = read_text(backend).lower()
    for field, is_given in (("warm_start", not warm_start), ("backend", backend != options.mip_solver)):
        if is_given and name != "ilp":
            raise InputError(f"is only for the ilp solver, not for {name}; leave it out", field)
    if backend != options.mip_solver:
        from hetrl.solver.ilp.mip import other_solver  # slow to import

        with within("backend"):
            other_solver(backend, seconds=1, gap=0)
    return options._replace(solver=name, warm_start=warm_start, mip_solver=backend)


def read_goal(options: Options, objective: str, max_step_seconds: float | None) -> Options:
    with within("objective"):
        chosen: Objective = read_choice(objective, get_args(Objective))
        if chosen == "cost":
            _check_searches(options.solver)
    with within("max_step_seconds"):
        most = None if max_step_seconds is None else float(read_number(max_step_seconds, 1e-9, 1e12))
    return options._replace(goal=Goal(chosen, most))


def read_earlier(solver: SolverName, plan: Source | Plan) -> Plan:
    """With every choice made."""
    with within("from_plan"):
        _check_searches(solver)
    earlier = load_plan(plan)
    if is_complete(earlier.tasks):
        return earlier
    with within("workload", source=source_name(plan, Plan)):
        evaluator = checked_evaluator(earlier.cluster, earlier.workload)
    return earlier.model_copy(update={"tasks": complete(evaluator, earlier.tasks)[0]})


def check_prices(evaluator: Evaluator, cluster: Source | Cluster) -> None:
    unpriced = {machine.name for machine in evaluator.topology.machines if machine.price_per_hour is None}
    for place, node in enumerate(evaluator.topology.cluster.nodes):
        if node.names[0] in unpriced:
            raise InputError(
                f"missing for {show(node.name)}; the cost objective needs one on every node with GPUs",
                f"nodes[{place}].price_per_hour",
                source_name(cluster, Cluster),
            )


def _check_searches(solver: SolverName) -> None:
    if solver not in FREE_SOLVERS:
        raise InputError(
            f"is only for the hybrid and ilp solvers, not for {solver}; leave one or the other out"
        )


def read_engine(engine: str | None) -> Engine | None:
    with within("engine"):
        return None if engine is None else read_choice(engine, get_args(Engine))


def read_job(
    cluster: Source | Cluster,
    workload: Source | Workload,
    engine: str | None = None,
    earlier: Plan | None = None,
) -> Job:
    """For a search, with `engine` in place of the workload's."""
    override, nodes, job = read_engine(engine), load_cluster(cluster), load_workload(workload)
    with within(source=source_name(workload, Workload)):
        load_training(job)
        chosen, note = (override, "") if override else other_engine(job) or (job.engine, "")
        evaluator = checked_evaluator(nodes, job.model_copy(update={"engine": chosen}))
        for error in backend_of(evaluator.workload).refusals(evaluator.workload):
            raise error
        check_constraints(evaluator, gone=names_in(earlier.workload) if earlier else ())
    asked = override or (job.engine if "engine" in job.model_fields_set else ANY_ENGINE)
    return Job(evaluator, (note,) if note else (), asked)


def checked_evaluator(cluster: Cluster, workload: Workload) -> Evaluator:
    if not any(can_run(gpu, workload.precision) for machine in cluster.machines for gpu in machine.gpus):
        raise InputError("is bf16, which none of the cluster's GPUs has; use fp16 or fp32", "precision")
    return evaluator_for(cluster, workload)
