"""A plan as the command that runs it on verl, pinned to its nodes."""

import shlex
from typing import NamedTuple

from hetrl.cost.estimate import estimate
from hetrl.cost.reading import read_step
from hetrl.spec.plan import Plan
from hetrl.verl import VERSION
from hetrl.verl.expressing import express
from hetrl.verl.hook import pinning_overrides, pinning_variables
from hetrl.verl.overrides import context_warnings, to_overrides
from hetrl.verl.placement import Placement

ENTRY = "verl.trainer.main_ppo"


class Export(NamedTuple):
    overrides: list[str]
    env: dict[str, str]
    placement: Placement
    warnings: list[str]

    @property
    def script(self) -> str:
        """For any POSIX shell. It holds the user's text only in quotes."""
        variables = [f"{name}={shlex.quote(value)}" for name, value in self.env.items()]
        command = " \\\n".join(
            [*variables, f"python3 -m {ENTRY}", *(f"  {shlex.quote(o)}" for o in self.overrides)]
        )
        return f"# For verl {VERSION}, with HetRL installed beside it on every node.\n{command}"


def export(plan: Plan) -> Export:
    """Raises `InputError` if verl cannot run the plan as it is."""
    launch, placement, evaluator, tasks = express(plan)
    warnings = [
        *estimate(evaluator, read_step(evaluator, tasks)).warnings,
        *context_warnings(launch.workload),
    ]
    if "data" not in (plan.workload.training or {}):
        warnings.append("There is no training.data; add data.train_files and data.val_files.")
    if plan.workload.engine == "torch":
        warnings.append(
            f"The plan is for the torch engine; with `engine: {launch.workload.engine}` its times differ."
        )
    overrides = [*to_overrides(launch), *pinning_overrides(placement)]
    return Export(overrides, pinning_variables(placement), placement, warnings)
