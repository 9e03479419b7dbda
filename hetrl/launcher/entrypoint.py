"""The entry point of `hetrl apply`. Cheap checks come first, and slow imports last."""

import math
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

from hetrl import planner
from hetrl.backends.registry import backend_of
from hetrl.errors import NoFitError, RunError
from hetrl.inputs.paths import search_folders
from hetrl.launcher.callbacks import RunCallbacks
from hetrl.launcher.claims import Claim, await_claims, claims
from hetrl.launcher.connection import connected
from hetrl.launcher.dependencies import require_extra
from hetrl.launcher.local import local_ray
from hetrl.launcher.run_folder import RunFolder
from hetrl.spec.load import load_training
from hetrl.spec.plan import Plan
from hetrl.spec.wording import within


class RayTarget(NamedTuple):
    address: str | None  # of Ray's head; None for a private Ray on this machine
    wait_seconds: float  # for nodes, GPUs and CPUs that are missing
    queues: bool = False  # whether it waits without limit for GPUs that other jobs hold


def runnable(path: str) -> Plan:
    """Load and evaluate a plan, and check that it can be run."""
    plan = planner.evaluate(path)
    backend = backend_of(plan.workload)
    with within(source=path):
        backend.check_runnable(plan)
    if not backend.runs_on_verl:
        require_extra("to run a plan", "psutil", "pyarrow", "ray", "torch", "transformers")
    with within("workload", source=path):
        load_training(plan.workload)
    assert plan.estimate
    if plan.estimate.fits == "no":
        raise NoFitError(
            "\n  ".join(
                [
                    "this plan does not fit in memory; plan again, and the same -o resumes its run",
                    *plan.estimate.warnings,
                ]
            )
        )
    return plan


def dry_run(plan: Plan, target: RayTarget, output: Path) -> list[Claim]:
    if target.address:
        with connected(target.address):
            from hetrl.launcher.preflight import check_nodes  # Ray reads its settings on import

            check_nodes(plan, found := await_claims(plan, target.wait_seconds), output)
            return found
    from hetrl.launcher.local_cluster import stand_in_devices, stand_in_nodes
    from hetrl.launcher.preflight import check_this_machine

    check_this_machine(plan, output, bool(stand_in_devices(plan)))
    return claims(plan, stand_in_nodes(plan))


def apply(
    plan: Plan, source: str, target: RayTarget, output: Path, steps: int | None, callbacks: RunCallbacks
) -> None:
    """Trains until `output` has `steps` steps in all. `source` is the plan's path."""
    training = load_training(plan.workload)
    folder, steps = RunFolder(output, plan.workload, training, source), steps or training.steps
    folder.manifest.check_idle()
    if steps and folder.steps_saved >= steps and folder.manifest.has_model_of(folder.steps_saved):
        callbacks.tell(already_taken(folder.steps_saved))
        return
    folder.check_replaceable()
    with _cluster(plan, target, callbacks) as devices:
        queued = callbacks.on_wait if target.queues else None
        if not folder.checkpoint:
            await_claims(plan, target.wait_seconds, queued)
        elif queued:
            with suppress(RunError):  # a run that resumes plans again for the nodes that are left
                await_claims(plan, 0, queued)
        callbacks.on_start()
        from hetrl.launcher.driver import Driver
        from hetrl.launcher.training_inputs import prepare_inputs

        with within("workload", source=source):
            inputs = prepare_inputs(
                plan.workload, training, search_folders(source), callbacks.tell, folder.revisions
            )
        steps = steps or math.ceil(len(inputs.prompts.usable) / plan.workload.prompts_per_step)
        with folder.opened(inputs.revisions):
            try:
                Driver(inputs, folder, steps, callbacks, target.wait_seconds, devices).finish(plan)
            except RunError as error:
                if not folder.checkpoint:
                    raise
                raise RunError(f"{error}\nThe same command resumes from {folder.checkpoint}.") from None


def already_taken(steps: int) -> str:
    return f"This run has taken {steps:,} steps already. For more, raise --steps."


@contextmanager
def _cluster(plan: Plan, target: RayTarget, callbacks: RunCallbacks) -> Iterator[list[str] | None]:
    """Connect to Ray, or start a private one. For that, yield this machine's GPUs; otherwise None."""
    with ExitStack() as stack:
        address, devices = target.address, None
        if not address:
            from hetrl.launcher.local_cluster import stand_in_devices, stand_in_nodes

            devices = stand_in_devices(plan)
            callbacks.tell(f"Starting a private Ray on this machine's {'GPUs' if devices else 'CPUs'}.")
            address = stack.enter_context(local_ray(stand_in_nodes(plan))).address
        stack.enter_context(connected(address))
        yield devices
