"""Checks this folder with no Docker engine. README.md says what it needs, and what it cannot show."""

import argparse
import json
import os
import re
import secrets
import shlex
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import httpx2
import yaml
from stand_in import CheckError, Container, Engine, run

HERE = Path(__file__).resolve().parent
EXAMPLES = HERE.parent / "hetrl/catalog/data"
TOKENS = {name: secrets.token_hex(32) for name in ("HETRL_TOKEN", "RAY_AUTH_TOKEN")}
# All that is mounted or started in these namespaces ends with the command.
ISOLATED = ["setpriv", "--pdeathsig=KILL", "unshare", "--pid", "--mount-proc", "--kill-child"]
STEPS, RUN_SECONDS, STOP_SECONDS = 3, 400, 10


@contextmanager
def step(name: str) -> Iterator[None]:
    start = time.monotonic()
    yield
    print(f"{time.monotonic() - start:6.1f} s  {name}", flush=True)


def expect(holds: object, problem: str) -> None:
    if not holds:
        raise CheckError(problem)


def services_of(compose: str, *files: str) -> dict[str, Any]:
    """Once Compose has accepted the files, and refused them without each token."""
    command = [*shlex.split(compose), f"--env-file={os.devnull}", *(f"--file={HERE / f}" for f in files)]
    command += ["config", "--format=json"]
    services: dict[str, Any] = json.loads(run(*command, env=os.environ | TOKENS))["services"]
    for token in TOKENS:
        ended = subprocess.run(command, env=os.environ | TOKENS | {token: ""}, capture_output=True, text=True)
        expect(ended.returncode and token in ended.stderr, f"{files[-1]} does not require {token}")
    ports = [(name, port.get("host_ip")) for name in services for port in services[name].get("ports", [])]
    expect(ports == [("service", "127.0.0.1")], f"{files[-1]} publishes {ports}")
    return services


def ask(client: httpx2.Client, path: str, body: object = None) -> httpx2.Response:
    reply = client.get(path) if body is None else client.post(path, json=body)
    expect(reply.is_success, f"{path} gave {reply.status_code}: {reply.text}")
    return reply


def plan_example(client: httpx2.Client) -> str:
    specs = {
        kind: yaml.safe_load((EXAMPLES / f"example-run-{kind}.yaml").read_text())
        for kind in ("cluster", "workload")
    }
    plan_id: str = ask(client, "/v1/plans", specs | {"time_limit_seconds": 5}).json()["id"]
    expect("tiny-llama" in ask(client, f"/v1/plans/{plan_id}/report").text, "the report lacks the model")
    return plan_id


def load_page(client: httpx2.Client) -> None:
    files = re.findall(r'"/?(static/[^"]+)"', ask(client, "/").text)
    expect(files, "the page names no script or style")
    for file in files:
        ask(client, f"/{file}")


def train(client: httpx2.Client, plan_id: str) -> None:
    path = ask(client, "/v1/runs", {"plan_id": plan_id, "steps": STEPS}).headers["location"]
    deadline = time.monotonic() + RUN_SECONDS
    while not (state := ask(client, path).json())["finished_at"] and time.monotonic() < deadline:
        time.sleep(1)
    outcome = f"the run's state is {state['state']} ({state['detail']}):\n{state['logs']}"
    expect(state["state"] == "succeeded" and state["steps_done"] == STEPS, outcome)
    print(state["logs"])


def use(service: Container, trains: bool) -> None:
    headers = {"Authorization": f"Bearer {TOKENS['HETRL_TOKEN']}"}
    url = f"http://{service.address}:8000"
    with httpx2.Client(base_url=url, headers=headers, timeout=60, trust_env=False) as client:
        with step("plan the example, and draw its report"):
            plan_id = plan_example(client)
        if trains:
            with step(f"train for {STEPS} steps"):
                train(client, plan_id)
        with step("load the web page"):
            load_page(client)


def check(compose: str, stack: bool, scratch: Path) -> None:
    with step("validate both variants with Compose"):
        services = services_of(compose, "compose.yaml")
        services_of(compose, "compose.yaml", "compose.gpu.yaml")
    engine = Engine(scratch, services)
    nodes = sorted(services.keys() - {"service"}, key=lambda name: name != "head") if stack else []
    with step("install"):
        for name in (*nodes, "service"):
            engine.build(name)
    engine.disconnect()
    for name in nodes:
        with step(f"start {name}"):
            engine.start(name)
    with step("start the service"):
        service = engine.start("service")
    try:
        use(service, trains=stack)
    except (CheckError, httpx2.HTTPError) as error:
        raise service.failure(f"failed, since {error}\nIts log") from None
    with step("stop the service"):
        if code := service.stop(STOP_SECONDS):
            raise service.failure(f"stopped with exit code {code}")


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--compose", default="docker compose", metavar="COMMAND", help="default: %(default)s")
    parser.add_argument("--stack", action="store_true", help="also install and start Ray, and train on it")
    parser.add_argument("--scratch", type=Path, help=argparse.SUPPRESS)  # given once it is isolated
    options = parser.parse_args()
    try:
        if options.scratch:
            os.umask(0o022)  # as in a container
            check(options.compose, options.stack, options.scratch)
            return 0
        for program in (shlex.split(options.compose)[0], "ip", "nsenter", "pgrep", "setpriv", "unshare"):
            expect(shutil.which(program), f"it needs the program {program}")
        expect(os.geteuid() == 0, "it needs root, to make namespaces and to change user")
    except CheckError as error:
        print(f"The check failed: {error}", file=sys.stderr)
        return 1
    with tempfile.TemporaryDirectory() as scratch:
        return subprocess.run([*ISOLATED, sys.executable, *sys.argv, f"--scratch={scratch}"]).returncode


if __name__ == "__main__":
    sys.exit(main())
