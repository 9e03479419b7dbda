"""A private Ray on this machine, which talks to nothing but itself."""

import atexit
import os
import secrets
import shutil
import signal
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from importlib import import_module
from pathlib import Path
from typing import Any, NamedTuple
from unittest import mock

from hetrl.errors import RunError
from hetrl.launcher.connection import LOOPBACK_ONLY
from hetrl.nodes.matching import LiveNode
from hetrl.process import Worker

# These rest on Ray's internals, which is why its version is pinned. So does `start_node`.
QUIET = LOOPBACK_ONLY | {"RAY_USAGE_STATS_ENABLED": "0", "RAY_USAGE_STATS_REPORT_URL": "disabled:"}
_LEAN = {"RAY_enable_worker_prestart": "0", "RAY_prestart_worker_first_driver": "0"}
# On one machine no packet is late, so a node that does not answer a few times is dead.
_WATCHFUL = {"RAY_health_check_period_ms": "1000", "RAY_health_check_failure_threshold": "3"}
_CLEANUP_SECONDS = 60

_COMMON: dict[str, Any] = {
    "object_store_memory": 200 * 2**20,
    "include_dashboard": False,
    "include_log_monitor": False,
    "min_worker_port": 0,
    "max_worker_port": 0,
    "node_manager_port": 0,
}
_LOOPBACK = "127.0.0.1"  # with any other address, Ray listens on every interface
_NODES: list[object] = []  # they hold the pipes by which their processes know that this one lives
# A raylet must have a dashboard agent, and ends when that does. This one only ends with its raylet.
_IDLE_AGENT = "import os, time\nwhile os.getppid() == int(os.environ['RAY_RAYLET_PID']): time.sleep(0.2)"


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
    settings = [{"labels": node.labels, "num_gpus": node.gpus, "num_cpus": node.free_cpus} for node in nodes]
    worker = Worker("local-ray", environment(), output=subprocess.DEVNULL)
    try:
        try:
            started = worker.submit(start_cluster, settings).result()
        except RuntimeError as error:
            reason = str(error).strip().rpartition("\n")[2]
            raise RunError(f"Ray did not start on this machine ({reason})") from None
        yield started
    finally:
        worker.close(_CLEANUP_SECONDS)


def environment() -> dict[str, str]:
    """Its nodes declare GPUs that need not be there. They get another HOME, and keep the user's models."""
    inherited = {
        key: value for key, value in os.environ.items() if key not in ("CUDA_VISIBLE_DEVICES", "RAY_ADDRESS")
    }
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    defaults = (
        _LEAN | _WATCHFUL | {"HF_HOME": str(cache / "huggingface"), "VLLM_CACHE_ROOT": str(cache / "vllm")}
    )
    return defaults | inherited | QUIET | {"PYTHONPATH": os.pathsep.join(filter(None, sys.path))}


def start_cluster(nodes: Sequence[dict[str, Any]]) -> LocalRay:
    """Start a head and the nodes as children of this process, which removes them when it exits."""
    if sys.platform == "linux":
        # With more workers than cores, gloo's threads spin on locks that those they have preempted hold.
        os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
    # The path of a socket is limited to about 100 characters, which TMPDIR may use up.
    folder = tempfile.mkdtemp(prefix="hr", dir="/tmp" if len(tempfile.gettempdir()) > 12 else None)
    atexit.register(_remove_cluster, folder)
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(1))
    make_home(Path(folder))
    head = start_node(folder, _LOOPBACK)
    for settings in nodes:
        start_node(folder, _LOOPBACK, head, **settings)
    return LocalRay(head, os.getpid())


def make_home(folder: Path) -> None:
    """With this file in it, Ray does not ask the clouds' metadata addresses where it is."""
    (folder / "ray_bootstrap_config.yaml").write_text("{}")
    os.environ["HOME"] = str(folder)


def start_node(folder: str, address: str, head: str | None = None, **settings: Any) -> str:
    """A head, unless it is given the address of one. Gives that address. Call `make_home` first."""
    # Not through ray.cluster_utils, which makes itself the default for the user's other programs.
    from ray._private.node import Node
    from ray._private.parameter import RayParams

    settings |= {"gcs_address": head} if head else {"num_cpus": 0, "num_gpus": 0, "no_monitor": True}
    parameters = RayParams(**_COMMON, **settings, node_ip_address=address, temp_dir=folder)
    with _no_dashboard():
        _NODES.append(node := Node(parameters, head=not head, shutdown_at_exit=False))
    return str(node.gcs_address)


@contextmanager
def _no_dashboard() -> Iterator[None]:
    """Asked for none, Ray still starts its process, and an agent on each node.

    They take half of the start-up. With `ray[default]` they also serve metrics, with no token, and jobs.
    """
    from ray._private import ray_constants, services
    from ray._private.node import Node

    core = import_module("ray._raylet")  # whose stubs lack these names
    start_raylet, python = Node.start_raylet, services._build_python_executable_command_memory_profileable
    ports = core.METRICS_AGENT_PORT_NAME, core.METRICS_EXPORT_PORT_NAME, core.DASHBOARD_AGENT_LISTEN_PORT_NAME

    def start_with_no_ports(node: Node, *arguments: Any) -> None:
        for port in ports:  # the raylet waits for these, which are what the agent of a plain `ray` gives
            core.persist_port(node.get_session_dir_path(), node.node_id, port, -1)
        start_raylet(node, *arguments)

    def command(component: str, *arguments: Any) -> list[str]:
        is_agent = component == ray_constants.PROCESS_TYPE_DASHBOARD_AGENT
        return [sys.executable, "-IS", "-c", _IDLE_AGENT] if is_agent else python(component, *arguments)

    with (
        mock.patch.object(Node, "start_api_server"),
        mock.patch.object(Node, "start_raylet", start_with_no_ports),
        mock.patch.object(services, python.__name__, command),
        mock.patch("ray._private.utils.get_dashboard_dependency_error"),  # which imports them all to find out
    ):
        yield


def _remove_cluster(folder: str) -> None:
    """Agents and workers would outlive their raylets by some seconds."""
    import psutil

    for process in psutil.Process().children(recursive=True):
        with suppress(psutil.NoSuchProcess):
            process.kill()
    shutil.rmtree(folder, ignore_errors=True)
