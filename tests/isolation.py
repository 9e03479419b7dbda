"""Runs a file of tests where there is no route out, and where all that they start ends with them."""

import fcntl
import os
import re
import shutil
import socket
import struct
import subprocess
import sys

import pytest

ISOLATED = ["setpriv", "--pdeathsig=KILL", "unshare", "--net", "--pid", "--mount-proc", "--kill-child"]
ISOLATED += ["--uts", *["--map-root-user"] * bool(os.geteuid())]


def passed_in_isolation(path, folder):
    if not (shutil.which("setpriv") and shutil.which("unshare")):
        pytest.skip("it needs Linux's setpriv and unshare")
    if (trial := subprocess.run([*ISOLATED, "true"], capture_output=True, text=True)).returncode:
        pytest.skip(f"it cannot make a network namespace ({trial.stderr.strip()})")
    inner = [sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider", f"--basetemp={folder}"]
    reaping = ["sh", "-c", '"$@"; exit $?', "sh"]  # as the first process, which inherits every orphan
    ended = subprocess.run([*ISOLATED, *reaping, *inner, path], capture_output=True, text=True)
    assert ended.returncode == 0, ended.stdout + ended.stderr
    return int(re.search(r"(\d+) passed", ended.stdout)[1])


def raise_loopback():
    """From inside."""
    assert [name for _, name in socket.if_nameindex() if name.startswith(("en", "eth", "wl"))] == []
    with socket.socket() as probe:
        fcntl.ioctl(probe, 0x8914, struct.pack("16sH22x", b"lo", 1))  # SIOCSIFFLAGS, IFF_UP
