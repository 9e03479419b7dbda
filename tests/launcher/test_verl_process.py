import os
import subprocess
import sys

import pytest

from hetrl.launcher import verl_process
from hetrl.launcher.verl_process import follow
from tests.test_process import await_end

LEAVE_A_CHILD = """
import signal, subprocess, sys
signal.signal(signal.SIGTERM, signal.SIG_IGN)
print(subprocess.Popen([sys.executable, "-c", "import signal; signal.pause()"]).pid)
"""


def run(program, hear=len):
    return follow([sys.executable, "-c", program], os.environ, hear)


def test_both_streams_come_as_plain_lines_whatever_their_bytes():
    lines = []
    run(r"import os; os.write(1, b'\x1b[36m(a)\x1b[0m 1%\r2%\n'); os.write(2, b'\xff')", lines.append)
    assert lines == ["(a) 1%", "2%", "\ufffd"]


@pytest.mark.parametrize(
    ("program", "reason"),
    [
        ("import atexit; atexit.register(print, 'bye'); raise OSError('no\\n  a: b')", "OSError: no\n  a: b"),
        ("raise SystemExit('usage')", "usage"),
        ("raise SystemExit(3)", "its exit code was 3"),
        ("import os; os.kill(os.getpid(), 9)", "signal 9 ended it"),
    ],
)
def test_the_reason_is_the_last_error(program, reason):
    assert run(program).reason == reason


def test_what_it_leaves_behind_is_ended():
    await_end(int(*run(LEAVE_A_CHILD).tail))


def test_an_interrupt_ends_even_what_ignores_sigterm(monkeypatch):
    def interrupt(line):
        raise KeyboardInterrupt(line)

    monkeypatch.setattr(verl_process, "_GRACE_SECONDS", 0.1)
    with pytest.raises(KeyboardInterrupt) as interrupted:
        run(f"{LEAVE_A_CHILD}signal.pause()", interrupt)
    await_end(int(*interrupted.value.args))


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux tells a process that its parent has died")
def test_it_ends_when_its_parent_is_killed():
    child = [sys.executable, "-c", "import os, signal; print(os.getpid()); signal.pause()"]
    parent = f"from {verl_process.__name__} import follow; follow({child}, {{}}, print)"
    with subprocess.Popen([sys.executable, "-u", "-c", parent], stdout=subprocess.PIPE) as process:
        pid = int(process.stdout.readline())
        process.kill()
    await_end(pid)
