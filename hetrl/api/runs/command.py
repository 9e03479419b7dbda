"""The command that Ray runs for a run."""

import shlex

from hetrl.api.config import RayCluster
from hetrl.api.runs.admission import PLAN_NAME


def apply_command(cluster: RayCluster, folder: str, steps: int | None, on_verl: bool) -> str:
    """Ray gives it to a shell. Of a request it holds only `steps`, which is a number."""
    command = [cluster.python, "-m", "hetrl", "apply", PLAN_NAME, "--ray", "auto", "--tell-records"]
    command += ["-o", folder, "--wait", str(cluster.wait_seconds)]
    command += ["--steps", str(steps)] if steps else []
    command += ["--python", cluster.verl_python] if on_verl and cluster.verl_python else []
    return shlex.join(command)
