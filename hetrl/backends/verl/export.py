"""A plan as the command that runs it on verl, pinned to its nodes."""

import shlex
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from hetrl.backends.verl.expressing import express
from hetrl.backends.verl.job_overrides import job_warnings
from hetrl.backends.verl.learning import NO_DATA, own_folder_overrides
from hetrl.backends.verl.loose_ends import loose_ends
from hetrl.backends.verl.overrides import context_warnings, to_overrides
from hetrl.backends.verl.saving import edited_arguments, edited_script
from hetrl.backends.verl.text.arguments import Arguments
from hetrl.backends.verl.text.placeholders import as_typed
from hetrl.cost.estimate import estimate
from hetrl.cost.plan_tasks import evaluate_tasks
from hetrl.errors import InputError
from hetrl.spec.engines import FEATURES
from hetrl.spec.plan import CHECK, Plan, SavedLaunch
from hetrl.verl import VERSION
from hetrl.verl.hook import pinning_overrides, pinning_variables
from hetrl.verl.placement import Placement, decode

ENTRY = "verl.trainer.main_ppo"


class Export(NamedTuple):
    overrides: list[str]
    env: dict[str, str]
    placement: Placement
    warnings: list[str]
    entry: str = ENTRY  # the module or file that is started
    launch: SavedLaunch | None = None  # the user's own
    folder: str = ""  # that its script starts verl in

    @property
    def program(self) -> list[str]:
        """As Python's arguments."""
        return [self.entry] if self.entry.endswith(".py") else ["-m", self.entry]

    def to_dict(self) -> dict[str, object]:
        data: dict[str, object] = {"overrides": self.overrides, "env": self.env}
        if self.launch:
            changes = [
                {"key": each.key, "from": each.before, "to": each.after} for each in self.launch.changes
            ]
            data |= {"entry": self.entry, "changes": changes}
        return data

    @property
    def script(self) -> str:
        """The user's own; or else one for any POSIX shell, which holds their text only in quotes."""
        if self.launch and (own := edited_script(self.launch)):
            return own.removesuffix("\n")
        variables = [f"{name}={shlex.quote(value)}" for name, value in self.env.items()]
        command = " \\\n".join(
            [
                *variables,
                shlex.join(["python3", *self.program]),
                *(f"  {shlex.quote(o)}" for o in self.overrides),
            ]
        )
        return f"# For verl {VERSION}, with HetRL installed beside it on every node.\n{command}"


def export(plan: Plan, folders: Sequence[Path] = ()) -> Export:
    """Raises `InputError` if verl cannot run the plan as it is. Relative paths start in `folders`."""
    if plan.launch:
        exported = launch_export(plan, arguments := edited_arguments(plan))
        return exported._replace(warnings=[*exported.warnings, *loose_ends(plan.launch, arguments)])
    if plan.search and plan.search.solver == CHECK:
        remedy = "run `hetrl plan CLUSTER --verl FILE` on the launch, and export that plan"
        raise InputError(f"was saved by `check` without a launch that starts; {remedy}")
    launch, placement, evaluator, tasks = express(plan)
    warnings = [
        *estimate(evaluator, evaluate_tasks(evaluator, tasks)).warnings,
        *context_warnings(launch.workload),
        *job_warnings(launch),
    ]
    if "data" not in (plan.workload.training or {}):
        warnings.append(NO_DATA)
    if not FEATURES[plan.workload.engine].verl_choices:
        warnings.append(
            f"The plan is for the {plan.workload.engine} engine; "
            f"with `engine: {launch.workload.engine}` its times differ."
        )
    overrides = [*to_overrides(launch, folders), *pinning_overrides(placement)]
    overrides += own_folder_overrides(overrides)
    return Export(overrides, pinning_variables(placement), placement, warnings)


def launch_export(plan: Plan, arguments: Arguments) -> Export:
    """Of a plan that carries a launch. What only a shell could fill in stays as it was typed."""
    assert plan.launch
    words, env = list(map(as_typed, arguments.words)), {k: as_typed(v) for k, v in arguments.env.items()}
    warnings = list(plan.estimate.warnings if plan.estimate else ())
    entry = as_typed(arguments.entry) or ENTRY
    return Export(words, env, decode(plan.launch.placement), warnings, entry, plan.launch, arguments.folder)
