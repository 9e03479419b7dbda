import os
import subprocess
import sys
import time
from contextlib import closing, suppress
from functools import partial

import psutil
import pytest

from hetrl.errors import InputError
from hetrl.process import Worker, WorkerDiedError
from hetrl.spec.fields import read_whole

# Its arguments: code that sets its worker up, the path that this code is given, and the worker's last call.
PARENT = """
import os, sys
from hetrl.process import Worker
worker = Worker("test")
pid = worker.submit(os.getpid).result()
worker.submit(exec, sys.argv[1], {"path": sys.argv[2]}).result()
print(pid, flush=True)
worker.submit(exec, sys.argv[3]).result()
input()
"""
CLEAN_UP = """
import atexit, os, signal, sys, time
signal.signal(signal.SIGTERM, lambda *_: sys.exit(1))
atexit.register(lambda: time.sleep(0.2) or os.remove(path))
"""


@pytest.fixture
def worker():
    with closing(Worker("test", initializer=partial(os.chdir, "/"))) as worker:
        yield worker


def await_end(pid):
    with suppress(psutil.NoSuchProcess):
        for _ in range(1200):
            if psutil.Process(pid).status() == psutil.STATUS_ZOMBIE:
                return
            time.sleep(0.05)
        psutil.Process(pid).kill()
        pytest.fail("it still runs")


def count_for_ever(progress):
    for step in range(10**9):
        progress(step)


def start_a_child():
    return os.posix_spawn(sys.executable, [sys.executable, "-c", "import signal; signal.pause()"], {})


def test_errors_come_back_and_leave_the_process_running(worker):
    pid = worker.submit(os.getpid).result()
    with pytest.raises(InputError, match="too large"):
        worker.submit(read_whole, 3, 1, 2).result()
    with pytest.raises(RuntimeError, match=r"(?s)Traceback.*ValueError"):
        worker.submit(int, "x").result()
    assert worker.submit(os.getpid).result() == pid


def test_a_process_that_died_busy_or_idle_is_replaced_and_initialised(worker):
    with pytest.raises(WorkerDiedError, match="exit code 7"):
        worker.submit(os._exit, 7).result()
    pid = worker.submit(os.getpid).result()
    psutil.Process(pid).kill()
    os.waitid(os.P_PID, pid, os.WEXITED | os.WNOWAIT)
    assert worker.submit(os.getcwd).result() == "/"


def test_the_progress_callback_can_interrupt_a_call(worker):
    with pytest.raises(InterruptedError):
        worker.submit(count_for_ever, on_progress=lambda step: step > 0).result()


def test_closing_ends_the_running_call_the_queued_ones_and_the_whole_group(worker):
    grandchild = worker.submit(start_a_child).result()
    calls = [worker.submit(time.sleep, 600) for _ in range(2)]
    worker.close()
    assert all(call.cancelled() or call.exception() for call in calls)
    await_end(grandchild)


@pytest.mark.parametrize("work", ["", "import time; time.sleep(600)"], ids=["idle", "busy"])
def test_a_worker_cleans_up_and_exits_when_its_parent_is_killed(tmp_path, work):
    (path := tmp_path / "in-use").touch()
    command = [sys.executable, "-c", PARENT, CLEAN_UP, path, work]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as parent:
        pid = int(parent.stdout.readline())
        time.sleep(0.1)
        parent.kill()
    await_end(pid)
    assert not path.exists()
