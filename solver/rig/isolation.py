"""Runs a command where it has no route out and can leave nothing behind.

Its network and its processes are in namespaces with no name, which the kernel removes when it ends.
"""

import os
import shutil
import signal
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path

from rig import quotas

_TOOLS = ("ip", "tc", "nsenter", "setpriv", "unshare")
_ISOLATED = ["setpriv", "--pdeathsig=KILL", "unshare", "--net", "--pid", "--mount-proc", "--kill-child"]
_TRIAL = "ip link add dev hub type bridge && ip link add dev end type veth && tc qdisc add dev end root "
_TRIAL += "tbf rate 1mbit burst 4k limit 4k"


def lacking() -> str | None:
    """Why the testbed cannot be built here."""
    if sys.platform != "linux" or os.geteuid():
        return "it needs root on Linux"
    if Path("/dev/nvidiactl").exists():
        return "its nodes would all take this machine's first GPU for their own"
    if missing := [tool for tool in _TOOLS if not shutil.which(tool)]:
        return f"it needs {', '.join(missing)}, from iproute2 and util-linux"
    trial = subprocess.run([*_ISOLATED, "sh", "-c", _TRIAL], capture_output=True, text=True, check=False)
    if trial.returncode:
        return f"it cannot make a namespace with a shaped link ({trial.stderr.strip()})"
    try:
        with quotas.group():
            return None
    except OSError as error:
        return f"it cannot make a cgroup with a CPU quota ({error.strerror})"


def run_isolated(command: Sequence[str]) -> int:
    """It is given `--inside`, with a folder and a cgroup of its own."""
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    # The path of one of Ray's sockets is limited to about 100 characters.
    with tempfile.TemporaryDirectory(prefix="hb", dir="/tmp") as folder, quotas.group() as cgroup:
        process = subprocess.Popen([*_ISOLATED, *command, "--inside", folder, cgroup], start_new_session=True)
        try:
            return process.wait()
        except KeyboardInterrupt:
            process.kill()
            process.wait()
            return 128 + signal.SIGINT
