"""`hetrl recount`, which the service runs on a cluster whose Ray has forgotten a job."""

from pathlib import Path

from hetrl.cli import console
from hetrl.errors import RunError


def recount(folder: Path, steps: int = 0) -> None:
    """Print a run's steps again, from its folder. Fail unless it saved its model after `steps`."""
    from hetrl.launcher.manifest import LOG_FILE
    from hetrl.spec.metrics import RUN_FILE, STEP_MARK, read_metrics, read_record

    if not (folder / RUN_FILE).exists():
        raise RunError("Ray lost the job before its first step, as in a restart of its head; resume the run")
    for record in read_metrics(folder):
        console.tell(STEP_MARK + record.model_dump_json())
    if (folder / LOG_FILE).exists():
        with (folder / LOG_FILE).open(errors="replace") as log:
            console.tell("".join(line for line in log if "timing_s/step" in line))
    saved = read_record(folder / RUN_FILE).get("model_step")
    if not isinstance(saved, int) or saved < steps:
        raise RunError("Ray lost the job before it had finished, as in a restart of its head; resume the run")
    console.tell("Ray no longer knows the job, but the run's folder shows that it had finished.")
