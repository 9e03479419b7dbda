"""A shape as real Ray nodes: each in its own network namespace, behind a shaped link, under a CPU quota.

Each region is a bridge. The head has no GPU, and sits on the first bridge with whoever runs commands.
"""

import json
import os
import secrets
import signal
import subprocess
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

import psutil

from hetrl.launcher.local import environment
from rig import quotas
from rig.shapes import Shape

_HEAD = "10.77.0.1"
_BURST_MS, _QUEUE_MS = 4, 20  # a bucket must last from one tick of the kernel's clock to the next


@dataclass
class LiveCluster:
    shape: Shape
    variables: dict[str, str]  # for a process that is to join it
    cgroup: Path
    folder: Path
    stack: ExitStack
    address: str = ""

    def throttle(self, on: bool) -> None:
        for name, node in self.shape.nodes.items():
            quotas.limit(self.cgroup / name, node.cores if on else None)

    def shape_link(self, mbps: int | None) -> None:
        for region in self.shape.regions:
            _shape(f"to-{region}", mbps) if mbps else _run(f"tc qdisc delete dev to-{region} root")

    def bring(self, name: str, hiding: Path | None = None) -> None:
        """Start a node, for which a folder may be empty."""
        process, own = (
            self.spawn(name, "--net", "--mount"),
            f"10.77.0.{2 + list(self.shape.nodes).index(name)}",
        )
        quotas.confine(self.cgroup / name, process.pid)
        os.sched_setaffinity(process.pid, [_cores(self.shape)[name]])
        _plug_in(name, process.pid, own, self.shape.nodes[name].region, self.shape.nic_mbps)
        if hiding:
            subprocess.run(
                ["nsenter", "--mount", "--target", str(process.pid), "mount", "-t", "tmpfs", "none", hiding],
                check=True,
            )
        _answer(process, folder=str(self.folder), address=own, head=self.address, num_cpus=1, num_gpus=1)

    def lose(self, name: str) -> None:
        """Its cable is pulled first, so its peers hear nothing more, not even that its ports have closed."""
        _run(f"ip link delete port-{name}")
        while pids := (self.cgroup / name / "cgroup.procs").read_text().split():
            for pid in pids:
                with suppress(ProcessLookupError):
                    os.kill(int(pid), signal.SIGKILL)

    def spawn(self, name: str, *namespaces: str) -> subprocess.Popen[str]:
        command = ["unshare", "--uts", *namespaces, sys.executable, "-m", "rig.node_main", name]
        process = subprocess.Popen(
            command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, env=self.variables, text=True
        )
        _answer(self.stack.enter_context(process))
        return process


@contextmanager
def built(shape: Shape, folder: Path, cgroup: Path) -> Iterator[LiveCluster]:
    """Only inside `run_isolated`. The quotas are off until `throttle`."""
    if os.getpid() != 1:
        raise RuntimeError("this would take over the machine's own network")
    variables = environment() | {"RAY_AUTH_MODE": "token", "RAY_AUTH_TOKEN": secrets.token_hex(32)}
    variables |= {"OMP_NUM_THREADS": "1"}
    if shape.is_watchful:
        variables["RAY_health_check_timeout_ms"] = "2000"
    else:
        variables = {key: value for key, value in variables.items() if not key.startswith("RAY_health_check")}
    with ExitStack() as stack:
        stack.callback(_clear)
        _lay_bridges(shape)
        cluster = LiveCluster(shape, variables, cgroup, folder, stack)
        cluster.address = _answer(cluster.spawn("head"), folder=str(folder), address=_HEAD)
        for name in shape.nodes:
            cluster.bring(name)
        stack.callback(cluster.throttle, False)
        yield cluster


def _cores(shape: Shape) -> dict[str, int]:
    """One for each node. Left to the kernel, two nodes often share a core that cannot meet both quotas."""
    loads, cores = dict.fromkeys(sorted(os.sched_getaffinity(0)), 0.0), {}
    for name, node in sorted(shape.nodes.items(), key=lambda item: -item[1].cores):
        cores[name] = min(loads, key=loads.__getitem__)
        loads[cores[name]] += node.cores
    return cores


def _answer(process: subprocess.Popen[str], **settings: object) -> str:
    assert process.stdout
    if settings:
        print(json.dumps(settings), file=process.stdin, flush=True)
    if not (line := process.stdout.readline()):
        raise RuntimeError("a node did not start")
    return line.strip()


def _lay_bridges(shape: Shape) -> None:
    first, second = shape.regions
    _run("ip link set lo up")
    _run(f"ip link add to-{second} type veth peer name to-{first}")
    for own, other in ((first, second), (second, first)):
        _run(f"ip link add {own} up type bridge")
        _run(f"ip link set to-{other} master {own} up")
        _shape(f"to-{other}", shape.link_mbps)
    _run(f"ip address add {_HEAD}/24 dev {first}")


def _plug_in(name: str, pid: int, address: str, bridge: str, mbps: int) -> None:
    """Shaping acts on what leaves, so each end of the cable has its own."""
    inside = f"nsenter --net --target {pid}"
    _run(f"ip link add port-{name} up master {bridge} type veth peer name eth0 netns {pid}")
    for command in (f"address add {address}/24 dev eth0", "link set eth0 up", "link set lo up"):
        _run(f"{inside} ip {command}")
    _shape(f"port-{name}", mbps)
    _shape("eth0", mbps, inside)


def _shape(device: str, mbps: int, prefix: str = "") -> None:
    burst = mbps * 125 * _BURST_MS
    _run(
        f"{prefix} tc qdisc replace dev {device} root tbf rate {mbps}mbit burst {burst} latency {_QUEUE_MS}ms"
    )


def _clear() -> None:
    """Makes room for the next shape. As the first process of its namespace, this has adopted every orphan."""
    for process in (left := psutil.Process().children(recursive=True)):
        with suppress(psutil.NoSuchProcess):
            process.kill()
    psutil.wait_procs(left)
    for device in psutil.net_if_stats().keys() - {"lo"}:
        subprocess.run(
            ["ip", "link", "delete", device], stderr=subprocess.DEVNULL, check=False
        )  # and its peer


def _run(command: str) -> None:
    subprocess.run(command.split(), check=True)
