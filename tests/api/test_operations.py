import json
import signal
import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest
from prometheus_client.parser import text_string_to_metric_families

from hetrl.api.store import queries
from tests.api.serving import ASYNC, ENDLESS, QUICK, problem, served, until


def figure(client, name, **labels):
    families = text_string_to_metric_families(client.get("/metrics").text)
    samples = (sample for family in families for sample in family.samples if sample.name == name)
    return sum(sample.value for sample in samples if labels.items() <= sample.labels.items())


def test_metrics_count_by_route_and_not_by_path(client):
    for number in range(3):
        client.get(f"/v1/plans/unknown-{number}")
        client.request("UNKNOWN", f"/unknown-{number}")
    assert figure(client, "hetrl_http_requests_total", route="/v1/plans/{id}", status="404") == 3
    assert figure(client, "hetrl_http_request_seconds_count", method="other", route="other") == 3
    assert "unknown" not in client.get("/metrics").text.lower()


@pytest.mark.parametrize(("given", "kept"), [("trace-7.a", True), ('"a b"', False), ("x" * 65, False)])
def test_an_answer_has_a_request_id(client, given, kept):
    identifier = client.get("/nothing", headers={"x-request-id": given}).headers["x-request-id"]
    assert identifier == given if kept else identifier.isalnum() and identifier != given


def test_a_fault_of_ours_is_500_and_only_the_log_says_how(client, monkeypatch, caplog):
    monkeypatch.setattr(queries, "get_plan", lambda *_: {}["secret"])
    assert "secret" not in problem(client.get("/v1/plans/any"), 500)["detail"]
    assert "KeyError: 'secret'" in caplog.text


def test_a_log_that_nobody_reads_stops_nothing():
    script = (
        "from hetrl.api.logs import log, logging_as_json\n"
        "with logging_as_json([]): [log('x' * 100) for _ in range(12_000)]"
    )
    with subprocess.Popen([sys.executable, "-c", script], stderr=subprocess.PIPE) as process:
        assert process.wait(60) == 0


def test_hanging_up_and_stopping(tmp_path):
    with served(tmp_path, "--workers", 2) as server, ThreadPoolExecutor() as pool:
        client, body = server.client, json.dumps(ENDLESS).encode()
        assert client.post("/v1/plans", json=QUICK, headers={"x-request-id": "mine"}).status_code == 201

        with socket.create_connection(("127.0.0.1", client.base_url.port)) as connection:
            head = f"POST /v1/plans HTTP/1.1\r\nHost: localhost\r\nContent-Length: {len(body)}\r\n\r\n"
            connection.sendall(head.encode() + body)
            until(lambda: figure(client, "hetrl_jobs", state="running") == 1)
        until(lambda: figure(client, "hetrl_jobs_finished_total", state="cancelled") == 1)

        # The first has a plan by the time that the same search, begun later, says that it has.
        searching = pool.submit(client.post, "/v1/plans", json=ENDLESS)
        until(lambda: figure(client, "hetrl_jobs", state="running") == 1)
        job = client.post("/v1/plans", json=ENDLESS, headers=ASYNC).headers["location"]
        waiting = [
            pool.submit(client.post, "/v1/plans", json=QUICK, headers=headers)
            for headers in ({}, {"Idempotency-Key": "waits"})
        ]
        until(lambda: figure(client, "hetrl_jobs", state="queued") == 2)
        until(lambda: (client.get(job).json()["progress"] or {}).get("evaluations", 0) > 200)
        workers = psutil.Process(server.process.pid).children()
        server.process.send_signal(signal.SIGTERM)
        assert server.process.wait(60) == 0

        assert searching.result().json()["search"]["stopped"] == "interrupted"
        assert all("ask again" in problem(reply.result(), 503)["detail"] for reply in waiting)
        assert len(workers) >= 3
        assert not any(worker.is_running() for worker in workers)
        lines = server.log()
    assert [line["message"] for line in lines if line.get("request_id") == "mine"] == [
        "job finished",
        "request",
    ]
    assert ({line["level"] for line in lines}, lines[-1]["message"]) == ({"info"}, "stopped")

    with served(tmp_path) as server:
        assert server.client.get(job).json()["state"] == "running"
        assert server.client.get(searching.result().headers["location"]).content == searching.result().content
        retry = server.client.post("/v1/plans", json=QUICK, headers={"Idempotency-Key": "waits"})
        assert retry.status_code == 201


def test_a_sigterm_to_every_process_loses_no_job_and_a_stalled_client_is_told(tmp_path):
    prelude = "from hetrl.api import server; server._GRACE_SECONDS = 1"
    with (
        served(tmp_path, prelude=prelude) as server,
        socket.create_connection(("127.0.0.1", server.client.base_url.port)) as stalled,
    ):
        stalled.sendall(b"POST /v1/plans HTTP/1.1\r\nHost: localhost\r\nContent-Length: 9\r\n\r\n{")
        job = server.client.post("/v1/plans", json=ENDLESS, headers=ASYNC).headers["location"]
        until(lambda: server.client.get(job).json()["progress"])
        probe = server.client.head("/healthz")
        assert (probe.status_code, probe.content) == (200, b"")
        parent = psutil.Process(server.process.pid)
        for process in (*parent.children(), parent):
            process.terminate()
        assert server.process.wait(60) == 0
        assert stalled.recv(1000).startswith(b"HTTP/1.1 503")
    with served(tmp_path) as server:
        assert server.client.get(job).json()["state"] == "running"
