"""A private Ray on this machine, which talks to nothing but itself."""

import json
import os
import secrets
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

from hetrl.errors import RunError
from hetrl.launcher.connection import LOOPBACK_ONLY
from hetrl.nodes.matching import LiveNode

# These rest on Ray's internals, which is why its version is pinned. `local_main.py` has more.
QUIET = LOOPBACK_ONLY | {"RAY_USAGE_STATS_ENABLED": "0", "RAY_USAGE_STATS_REPORT_URL": "disabled:"}
_LEAN = {"RAY_enable_worker_prestart": "0", "RAY_prestart_worker_first_driver": "0"}
# On one machine no packet is late, so a node that does not answer a few times is dead.
_WATCHFUL = {"RAY_health_check_period_ms": "1000", "RAY_health_check_failure_threshold": "3"}


class LocalRay(NamedTuple):
    address: str
    pid: int  # of the process whose children are the nodes


@contextmanager
def local_ray(nodes: Sequence[LiveNode]) -> Iterator[LocalRay]:
    """With a head, and one node with the labels and resources of each. It ends when this process does.

    It changes this process's environment to match, so Ray must not have been imported yet.
    """
    os.environ.update(QUIET, RAY_AUTH_MODE="token")  # or any user of this machine could run code on it
    os.environ.setdefault("RAY_AUTH_TOKEN", secrets.token_hex(32))
    request = [{"labels": node.labels, "num_gpus": node.gpus, "num_cpus": node.free_cpus} for node in nodes]
    with (
        tempfile.TemporaryFile() as errors,
        subprocess.Popen(
            [sys.executable, "-P", "-m", "hetrl.launcher.local_main", json.dumps(request)],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=errors,
            env=environment(),
            start_new_session=True,  # so that Ctrl-C reaches the driver alone, which then stops it
        ) as process,
    ):
        assert process.stdout
        if not (address := process.stdout.readline().decode().strip()):
            errors.seek(0)
            reason = errors.read().decode(errors="replace").strip().rpartition("\n")[2]
            raise RunError(f"Ray did not start on this machine ({reason})")
        yield LocalRay(address, process.pid)


def environment() -> dict[str, str]:
    """Its nodes declare GPUs that need not be there. They get another HOME, and keep the user's models."""
    inherited = {
        key: value for key, value in os.environ.items() if key not in ("CUDA_VISIBLE_DEVICES", "RAY_ADDRESS")
    }
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    defaults = _LEAN | _WATCHFUL | {"HF_HOME": str(cache / "huggingface")}
    return defaults | inherited | QUIET | {"PYTHONPATH": os.pathsep.join(filter(None, sys.path))}
