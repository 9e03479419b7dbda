"""The command that Ray runs for a run."""

import shlex

from hetrl.api.config import RayCluster
from hetrl.api.runs.admission import PLAN_NAME
from hetrl.verl.quoting import quoted


def apply_command(cluster: RayCluster, folder: str, steps: int | None, on_verl: bool) -> str:
    """Ray gives it to a shell. Of a request it holds only `steps`, which is a number."""
    command = [cluster.python, "-m", "hetrl", "apply", PLAN_NAME, "--ray", "auto", "--tell-records"]
    command += ["-o", folder, "--wait", str(cluster.wait_seconds)]
    command += ["--steps", str(steps)] if steps else []
    if on_verl:
        command += ["--python", cluster.verl_python] if cluster.verl_python else []
        # By default all of verl's runs share one folder, and each would resume from another's checkpoint.
        command += ["--", f"trainer.default_local_dir={quoted(f'{folder}/checkpoints')}"]
        command += [f"trainer.max_{model}_ckpt_to_keep=2" for model in ("actor", "critic")]
    return shlex.join(command)
