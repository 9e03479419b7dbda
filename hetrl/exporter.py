"""A plan as something to launch: verl's own command, a Slurm script or a RayJob."""

from collections.abc import Sequence
from pathlib import Path
from typing import Literal, NamedTuple, get_args

from hetrl.backends.registry import backend_of
from hetrl.backends.verl import export as verl
from hetrl.backends.verl.expressing import express
from hetrl.errors import InputError
from hetrl.schedulers.kuberay import Site, ray_job
from hetrl.schedulers.slurm import slurm_script
from hetrl.spec.fields import read_choice
from hetrl.spec.plan import Plan
from hetrl.spec.wording import within

Target = Literal["verl", "torch"]
Launcher = Literal["shell", "slurm", "kuberay"]


class Exported(NamedTuple):
    text: str
    facts: dict[str, object]  # for a program
    warnings: Sequence[str]


def read_choices(plan: Plan, target: str | None, launcher: str) -> tuple[Target, Launcher]:
    """With no target, it is the plan's own engine."""
    on_verl = backend_of(plan.workload).runs_on_verl
    with within("launcher"):
        way: Launcher = read_choice(launcher, get_args(Launcher))
    with within("to"):
        engine: Target = read_choice(target or ("verl" if on_verl else "torch"), get_args(Target))
        if engine == "torch" and on_verl:
            raise InputError("is torch, but this plan is for verl; plan again with `--engine torch`")
    if engine == "torch" and way == "shell":
        remedy = "run `hetrl apply`, or give slurm or kuberay, or export it --to verl"
        raise InputError(f"a plan for the torch engine needs no shell script; {remedy}", "launcher")
    return engine, way


def exported(
    plan: Plan,
    target: Target,
    launcher: Launcher,
    stem: str,
    folders: Sequence[Path],
    site: Site | None = None,
) -> Exported:
    """`stem` names the job. Relative paths are looked for in `folders`; with none, no file is touched."""
    facts: dict[str, object] = {}
    if target == "verl":
        found = verl.export(plan, folders)
        facts, warnings = found.to_dict(), found.warnings
        if launcher == "shell":
            return Exported(found.script, facts, warnings)
        if not backend_of(plan.workload).runs_on_verl:
            _, _, evaluator, tasks = express(plan)
            plan = Plan(cluster=plan.cluster, workload=evaluator.workload, tasks=tasks)
    else:
        backend_of(plan.workload).check_runnable(plan)
        warnings = list(plan.estimate.warnings if plan.estimate else ())
    text = (
        slurm_script(plan, stem, target == "verl")
        if launcher == "slurm"
        else ray_job(plan, stem, site or Site())
    )
    return Exported(text, facts | {"script": text}, warnings)
