"""What the service has acknowledged is never lost."""

import random
import resource
import sqlite3
import subprocess
import time
import uuid
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager, suppress
from itertools import count

import httpx2
import psutil
import pytest

from hetrl.api.store.database import DATABASE_FILE
from tests.api.serving import ASYNC, EAGER, ENDLESS, QUICK, TRAINABLE, problem, reaching, served, until


def check_sound(folder):
    with closing(sqlite3.connect(folder / DATABASE_FILE)) as database:
        assert database.execute("PRAGMA integrity_check").fetchall() == [("ok",)]


def all_ids(client, route):
    page = client.get(f"{route}?limit=1000").json()
    assert page["next_cursor"] is None
    return {item["id"] for item in page["items"]}


class Load:
    """Clients of each kind, and what they have been told. A request that was cut off is sent again."""

    def __init__(self):
        self.plans, self.jobs, self.runs, self.cancelled = {}, {}, {}, set()
        self.unanswered = {}

    def keep_asking(self, client, kind):
        with suppress(httpx2.TransportError):
            while True:
                self.ask(client, kind)

    def ask(self, client, kind):
        key = self.unanswered.setdefault(kind, uuid.uuid4().hex)
        headers = {"Idempotency-Key": key} | (ASYNC if kind in ("job", "cancel") else {})
        if kind == "run":
            reply = client.post("/v1/runs", json={"plan_id": next(iter(self.plans))}, headers=headers)
        else:
            reply = client.post("/v1/plans", json=TRAINABLE, headers={} if kind == "plain" else headers)
        assert reply.status_code in (201, 202, 429), reply.text
        if reply.status_code == 201:
            self.plans[reply.json()["id"]] = reply.content
        elif reply.status_code == 202:
            (self.runs if kind == "run" else self.jobs)[key] = reply.json()["id"]
            if kind == "cancel" and client.delete(reply.headers["location"]).json()["state"] == "cancelled":
                self.cancelled.add(reply.json()["id"])
        del self.unanswered[kind]
        time.sleep(0.1)


def test_ten_kills_under_load_lose_nothing(tmp_path, config, mock_ray):
    (tmp_path / "service.json").write_text(config.model_dump_json())
    arguments, load, chance = (
        ("--config", tmp_path / "service.json", "--workers", 1),
        Load(),
        random.Random(0),
    )
    kinds, orphans = ("plain", "keyed", "job", "cancel", "run"), []
    for turn in count():
        if turn >= 10 and min(map(len, (load.plans, load.jobs, load.runs, load.cancelled, orphans))) >= 5:
            break
        assert turn < 30, "too little was acknowledged for the kills to show anything"
        with served(tmp_path, *arguments, "--queue", 6) as server, ThreadPoolExecutor(len(kinds)) as pool:
            if not turn:
                load.ask(server.client, "plain")
            told = len(load.plans)
            clients = [pool.submit(load.keep_asking, server.client, kind) for kind in kinds]
            try:
                until(lambda told=told, turn=turn: turn % 3 == 2 or len(load.plans) > told)
                time.sleep(chance.uniform(0, 0.4))
                orphans += psutil.Process(server.process.pid).children()
            finally:
                server.process.kill()
        assert [client.result() for client in clients] == [None] * len(kinds)

    with served(tmp_path, *arguments, prelude=EAGER) as server:
        client = server.client
        for kind in kinds:
            load.ask(client, kind)
        assert {key: client.get(f"/v1/plans/{key}").content for key in load.plans} == load.plans
        for key, job_id in load.jobs.items():
            job = reaching(
                client, f"/v1/jobs/{job_id}", "cancelled" if job_id in load.cancelled else "succeeded"
            )
            assert job_id in load.cancelled or job["result"]["id"] == job["plan_id"]
            again = client.post("/v1/plans", json=TRAINABLE, headers=ASYNC | {"Idempotency-Key": key})
            assert again.json()["id"] == job_id
        assert all_ids(client, "/v1/runs") == set(load.runs.values())
        for run_id in (run["id"] for run in client.get("/v1/runs?limit=1000").json()["items"][::-1]):
            job = until(lambda run_id=run_id: mock_ray.jobs.get(f"hetrl-{run_id}"))
            assert [own for own in mock_ray.jobs.values() if own["status"] == "PENDING"] == [job]
            job["status"] = "SUCCEEDED"
        assert (len(mock_ray.jobs), mock_ray.asked["again"]) == (len(load.runs), 0)
    check_sound(tmp_path / "data")
    until(lambda: not any(map(is_alive, orphans)))


def is_alive(process):
    with suppress(psutil.NoSuchProcess):
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    return False


@contextmanager
def small_disk(folder):
    """Gives what fills it, and what frees it."""
    folder.mkdir()
    if subprocess.run(
        ["mount", "-t", "tmpfs", "-o", "size=4m", "tmpfs", folder], capture_output=True
    ).returncode:
        pytest.skip("it needs the right to mount a file system")

    def fill(_):
        with pytest.raises(OSError, match="No space left"):
            (folder / "filler").write_bytes(bytes(2**23))

    try:
        yield fill, lambda _: (folder / "filler").unlink()
    finally:
        subprocess.run(["umount", "--lazy", folder], check=True)


@contextmanager
def quota(folder):
    """The same for any user, by a limit on the size of the server's files."""
    if not hasattr(resource, "prlimit"):
        pytest.skip("it needs Linux")

    def limit(pid, size):
        resource.prlimit(pid, resource.RLIMIT_FSIZE, (size, resource.RLIM_INFINITY))

    journal = folder / f"{DATABASE_FILE}-wal"
    yield lambda pid: limit(pid, journal.stat().st_size), lambda pid: limit(pid, resource.RLIM_INFINITY)


@pytest.mark.parametrize("disk", [small_disk, quota])
def test_a_full_disk_is_507_and_leaves_the_store_sound(tmp_path, disk, config, mock_ray):
    (tmp_path / "service.json").write_text(config.model_dump_json())
    with disk(tmp_path / "data") as (fill, free):
        with served(tmp_path, "--config", tmp_path / "service.json") as server:
            client = server.client
            kept = client.post("/v1/plans", json=QUICK)
            run = client.post("/v1/runs", json={"plan_id": kept.json()["id"]}).json()
            until(lambda: run["ray_job_id"] in mock_ray.jobs)
            job = client.post("/v1/plans", json=ENDLESS | {"time_limit_seconds": 3}, headers=ASYNC)
            fill(server.process.pid)

            for headers in ({}, ASYNC) * 2:
                refusal = problem(client.post("/v1/plans", json=QUICK, headers=headers), 507)
                assert "free some space" in refusal["detail"]
            assert until(lambda: client.get(job.headers["location"]).json()["problem"])["status"] == 507
            assert client.get(kept.headers["location"]).content == kept.content
            assert client.delete(f"/v1/runs/{run['id']}").status_code == 200
            assert mock_ray.jobs.pop(run["ray_job_id"])["status"] == "STOPPED"

            free(server.process.pid)
            late = reaching(client, job.headers["location"], "succeeded")
            new = client.post("/v1/plans", json=QUICK)
            assert all_ids(client, "/v1/plans") == {kept.json()["id"], late["plan_id"], new.json()["id"]}
        check_sound(tmp_path / "data")
