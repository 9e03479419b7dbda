"""Ray's dashboard has more parts than we can vouch for, so its tests run where there is no route out."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

# All that runs in these namespaces ends with the command.
ISOLATED = ["setpriv", "--pdeathsig=KILL", "unshare", "--net", "--pid", "--mount-proc", "--kill-child"]
ISOLATED += ["--map-root-user"] if os.geteuid() else []


def test_runs_on_a_real_ray_through_a_real_uvicorn(tmp_path):
    if not (shutil.which("setpriv") and shutil.which("unshare")):
        pytest.skip("it needs Linux's setpriv and unshare")
    if (trial := subprocess.run([*ISOLATED, "true"], capture_output=True, text=True)).returncode:
        pytest.skip(f"it cannot make a network namespace ({trial.stderr.strip()})")
    inner = [sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider", f"--basetemp={tmp_path}"]
    ended = subprocess.run(
        [*ISOLATED, *inner, Path(__file__).with_name("on_real_ray.py")], capture_output=True, text=True
    )
    assert ended.returncode == 0, ended.stdout + ended.stderr
    assert "2 passed" in ended.stdout
