"""As much of a Docker engine as check.py needs, from Linux's overlays and namespaces.

This machine's files stand in for the base image, under an overlay that takes every write. Mounts are never
undone, so the caller must have mount and process namespaces of its own.
"""

import ctypes
import json
import os
import re
import shlex
import shutil
import signal
import socket
import subprocess
import tempfile
import time
from dataclasses import dataclass, field, replace
from pathlib import Path
from string import Template
from typing import Any

_BASE_PATH = "/usr/local/bin:/usr/local/sbin:/usr/sbin:/usr/bin:/sbin:/bin"
_FOR_PIP = re.compile(r"PIP_\w+|(https?|no)_proxy|SSL_CERT_\w+|\w+_CA_BUNDLE", re.IGNORECASE)
_CLONE_NEWNET = 0x40000000
_SUBNET = "192.0.2"  # reserved for documentation
_RAY_PROBE = "8.8.8.8"  # Ray learns its own address by a socket towards this, so the bridge stands in for it
_START_SECONDS = 180


class CheckError(Exception):
    pass


def run(*command: str | Path, env: dict[str, str] | None = None) -> str:
    ended = subprocess.run(command, env=env, capture_output=True, text=True)
    if ended.returncode:
        raise CheckError(f"{shlex.join(map(str, command))} failed:\n{ended.stdout}{ended.stderr}")
    return ended.stdout


@dataclass(frozen=True)
class Image:
    layers: tuple[Path, ...] = (Path("/"),)
    environment: dict[str, str] = field(default_factory=lambda: {"PATH": _BASE_PATH})
    folder: str = "/"
    user: str = "0:0"
    entrypoint: tuple[str, ...] = ()
    health_check: str = "false"

    def entering(self, root: Path) -> list[str]:
        """What goes before a command."""
        user, group = self.user.split(":")
        inside = [f"--root={root}", f"--wd={self.folder}", f"--setuid={user}", f"--setgid={group}"]
        return ["unshare", "--pid", "--kill-child", "--mount-proc", *inside]


@dataclass(frozen=True)
class Container:
    name: str
    address: str
    process: subprocess.Popen[bytes]
    log: Path

    def failure(self, problem: str) -> CheckError:
        return CheckError(f"{self.name} {problem}:\n{self.log.read_text()}")

    def stop(self, seconds: float) -> int:
        """Its exit code. The signal goes to the child of `unshare`, which passes none on."""
        os.kill(int(run("pgrep", "--parent", str(self.process.pid))), signal.SIGTERM)
        try:
            return self.process.wait(seconds)
        except subprocess.TimeoutExpired:
            raise self.failure(f"did not stop in {seconds:g} s") from None


class Engine:
    def __init__(self, scratch: Path, services: dict[str, Any]) -> None:
        """`services` are as `docker compose config` gives them."""
        run("mount", "-t", "tmpfs", "scratch", scratch)  # an overlay's layers may not lie in one another
        self._scratch, self._services = scratch, services
        self._addresses = {name: f"{_SUBNET}.{number}" for number, name in enumerate(services, 2)}
        self._images: dict[str, Image] = {}

    def build(self, name: str) -> None:
        build = self._services[name]["build"]
        if build["target"] in self._images:
            return
        context, image = Path(build["context"]), Image()
        root, layer = self._overlay(image)
        _put(root / "etc/resolv.conf", Path("/etc/resolv.conf").read_text())
        variables = {key: value for key, value in os.environ.items() if _FOR_PIP.fullmatch(key)}
        for word, rest in _instructions(context / build["dockerfile"], build["target"]):
            match word:
                case "ARG":
                    key, _, default = rest.partition("=")
                    variables[key] = build.get("args", {}).get(key, default)
                case "COPY":
                    *sources, target = rest.split()
                    for source in sources:
                        _copy(context, source, root / target.lstrip("/"))
                case "ENTRYPOINT":
                    image = replace(image, entrypoint=tuple(json.loads(rest)))
                case "ENV":
                    pairs = shlex.split(Template(rest).substitute(image.environment))
                    added = dict(pair.split("=", 1) for pair in pairs)
                    image = replace(image, environment=image.environment | added)
                case "HEALTHCHECK":
                    image = replace(image, health_check=rest.partition("CMD ")[2])
                case "RUN":
                    run(*image.entering(root), "sh", "-c", rest, env=variables | image.environment)
                case "USER":
                    image = replace(image, user=rest)
                case "WORKDIR":
                    image = replace(image, folder=rest)
                case _ if word != "EXPOSE":
                    raise CheckError(f"{Path(__file__).name} does not know the Dockerfile's {word}")
        if int(image.user.split(":")[0]) == 0:
            raise CheckError(f"the target {build['target']} runs as root")
        run("umount", "--recursive", root)
        self._images[build["target"]] = replace(image, layers=(layer, *image.layers))

    def disconnect(self) -> None:
        """Moves this process to a network that has only the containers, and no route out."""
        if ctypes.CDLL(None).unshare(_CLONE_NEWNET):
            raise CheckError("cannot make a network namespace")
        run("mount", "-t", "tmpfs", "run", "/run")  # where `ip` names namespaces
        run("ip", "link", "add", "name", "hub", "up", "type", "bridge")
        for address in (f"{_SUBNET}.1/24", _RAY_PROBE):
            run("ip", "address", "add", address, "dev", "hub")

    def start(self, name: str) -> Container:
        """Returns once its health check passes. Call `disconnect` first."""
        service, address = self._services[name], self._addresses[name]
        image = self._images[service["build"]["target"]]
        root, _ = self._overlay(image)
        run("mount", "-t", "tmpfs", "-o", f"size={service.get('shm_size', '64m')}", "shm", root / "dev/shm")
        run("mount", "-t", "tmpfs", "tmp", root / "tmp")  # or this machine's own Ray would show
        for volume in service["volumes"]:
            self._attach(volume, root / volume["target"].lstrip("/"))
        hosts = {"localhost": "127.0.0.1", socket.gethostname(): address} | self._addresses
        _put(root / "etc/hosts", "".join(f"{number} {host}\n" for host, number in hosts.items()))
        _put(root / "etc/resolv.conf", "")
        run("ip", "netns", "add", name)
        peer = ["peer", "name", "eth0", "netns", name]
        run("ip", "link", "add", "name", name, "up", "master", "hub", "type", "veth", *peer)
        run("ip", "-n", name, "address", "add", f"{address}/24", "dev", "eth0")
        for interface in ("lo", "eth0"):
            run("ip", "-n", name, "link", "set", interface, "up")
        run("ip", "-n", name, "route", "add", _RAY_PROBE, "dev", "eth0")

        inside = ["nsenter", f"--net=/run/netns/{name}", *image.entering(root)]
        environment, log = image.environment | service["environment"], root.with_name("log")
        with log.open("w") as output:
            command = [*inside, *image.entrypoint, *service["command"]]
            process = subprocess.Popen(command, env=environment, stdout=output, stderr=output)
        container, deadline = Container(name, address, process, log), time.monotonic() + _START_SECONDS
        while True:
            time.sleep(1)
            try:
                run(*inside, "sh", "-c", image.health_check, env=environment)
                return container
            except CheckError as error:
                if process.poll() is not None or time.monotonic() > deadline:
                    raise container.failure(f"is not healthy, since {error}\nIts log") from None

    def _overlay(self, image: Image) -> tuple[Path, Path]:
        """Its root, and the layer that takes its writes."""
        folder = Path(tempfile.mkdtemp(dir=self._scratch))
        root, layer, work = folder / "root", folder / "layer", folder / "work"
        for each in (root, layer, work):
            each.mkdir()
        options = f"lowerdir={':'.join(map(str, image.layers))},upperdir={layer},workdir={work}"
        run("mount", "-t", "overlay", "-o", options, "overlay", root)
        for shared in ("dev", "sys"):
            run("mount", "--rbind", f"/{shared}", root / shared)
        return root, layer

    def _attach(self, volume: dict[str, Any], target: Path) -> None:
        source = self._scratch / volume["source"]  # a bind's is absolute
        if volume["type"] == "bind":
            _put(target, "")
        elif not source.exists():
            run("cp", "--archive", target, source)  # with its owner, as Docker fills a new volume
        run("mount", "--bind", "-o", "ro" if volume.get("read_only") else "rw", source, target)


def _instructions(dockerfile: Path, target: str) -> list[list[str]]:
    """Of that stage, after those of the stages that it is from."""
    stages: dict[str, list[list[str]]] = {}
    for line in re.sub(r"^\s*#.*\n|\\\n", "", dockerfile.read_text(), flags=re.MULTILINE).splitlines():
        if line.startswith("FROM "):
            _, parent, _, name = line.split()
            stages[name] = list(stages.get(parent, []))
        elif line:
            stages[name].append(line.split(maxsplit=1))
    return stages[target]


def _copy(context: Path, source: str, target: Path) -> None:
    rules = (context / ".dockerignore").read_text().splitlines()
    if f"!{source}" not in rules:
        raise CheckError(f"the Dockerfile copies {source}, which .dockerignore keeps out")
    target.mkdir(parents=True, exist_ok=True)
    if (context / source).is_dir():
        ignored = shutil.ignore_patterns(*(rule[3:] for rule in rules if rule.startswith("**/")))
        shutil.copytree(context / source, target, ignore=ignored, dirs_exist_ok=True)
    else:
        shutil.copy(context / source, target)


def _put(path: Path, text: str) -> None:
    """In place of any link, which would lead out of the overlay."""
    path.parent.mkdir(parents=True, exist_ok=True)
    path.unlink(missing_ok=True)
    path.write_text(text)
