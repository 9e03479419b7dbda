import errno
import json
import re
import signal
import socket
from contextlib import closing
from http.client import HTTPConnection
from pathlib import Path

import pytest


def test_it_plans_on_a_loopback_port_until_ctrl_c(spawn):
    server = spawn("serve --port 0")
    port = int(re.search(rb"http://127\.0\.0\.1:(\d+)", server.stderr.readline())[1])
    specs = {key: json.loads(Path(f"{key}.json").read_text()) for key in ("cluster", "workload")}
    with closing(HTTPConnection("127.0.0.1", port)) as client:
        client.request("POST", "/v1/plans", json.dumps(specs | {"evaluations": 50}))
        reply = client.getresponse()
        assert (reply.status, json.load(reply)["estimate"]["fits"]) == (201, "yes")

        client.request("POST", "/v1/plans", (b" " * 2**20 for _ in range(9)))  # sent in chunks
        reply = client.getresponse()
        assert (reply.status, json.load(reply)["status"]) == (413, 413)
    server.send_signal(signal.SIGINT)
    output, log = server.communicate()
    assert (server.returncode, output, json.loads(log.splitlines()[-1])["message"]) == (0, b"", "stopped")
    assert Path("hetrl-data/hetrl.db").exists()


@pytest.mark.parametrize("host", ["0.0.0.0", "::", "planner.invalid"])
def test_a_host_beyond_loopback_is_refused_without_a_token(hetrl, monkeypatch, host):
    monkeypatch.setattr(socket, "create_server", lambda *_, **__: pytest.fail("it listened"))
    result = hetrl(f"serve --host {host}")
    assert result.code == 2
    assert f"--host: '{host}' is not a loopback address, so it needs a token" in result.err


def test_with_a_token_it_listens_where_it_is_told(hetrl, monkeypatch):
    def refuse(address, **_):
        raise OSError(errno.EADDRNOTAVAIL, f"asked for {address[0]}")

    monkeypatch.setattr(socket, "create_server", refuse)
    Path("token").write_text("0123456789abcdef\n")
    assert "(asked for 0.0.0.0)" in hetrl("serve --host 0.0.0.0 --token-file token").err


@pytest.mark.parametrize(
    ("option", "words"),
    [
        ("--data-dir cluster.json", "cannot hold the service's data"),
        ("--config cluster.json", "this is a cluster"),
        ("--config nothing.yaml", "cannot be read"),
        ("--token-file nothing", "cannot be read"),
        ("--workers 0", "--workers"),
    ],
)
def test_a_mistake_in_an_option_is_exit_code_2(hetrl, option, words):
    result = hetrl(f"serve --port 0 {option}")
    assert (result.code, words in result.err) == (2, True), result.err


def test_a_port_in_use_is_refused(hetrl):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        result = hetrl(f"serve --port {port}")
    assert result.code == 2
    assert f"--port: cannot listen on {port}" in result.err
