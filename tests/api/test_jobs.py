import json
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

from hetrl.api import limits
from tests.api.serving import ASYNC, ENDLESS, QUICK, problem, reaching, until


@pytest.fixture
def start(client):
    """Gives a job's path. None is left to hold the worker."""
    paths = []

    def started(request, route="/v1/plans", **headers):
        reply = client.post(route, json=request, headers=ASYNC | headers)
        assert (reply.status_code, reply.headers["preference-applied"]) == (202, "respond-async")
        assert reply.headers["location"] == f"/v1/jobs/{reply.json()['id']}"
        paths.append(reply.headers["location"])
        return paths[-1]

    yield started
    for path in reversed(paths):
        client.delete(path)


def searcher(client, path):
    """The process that runs a job, once it has begun."""
    until(lambda: client.get(path).json()["progress"])
    [process] = [child for child in psutil.Process().children() if child.cmdline()[-1:] == ["search"]]
    return process


def plan_count(client):
    return len(client.get("/v1/plans?limit=1000").json()["items"])


def test_a_job_ends_with_its_plan(client, start):
    job = reaching(client, path := start(QUICK, Prefer="wait=5, RESPOND-ASYNC"), "succeeded")
    assert job["result"] == client.get(f"/v1/plans/{job['plan_id']}").json()
    assert client.delete(path).json() == job


def test_a_job_ends_with_its_comparison(client, start):
    job = reaching(client, start(QUICK | {"gap": 0.99}, "/v1/comparisons"), "succeeded")
    assert (job["kind"], job["plan_id"]) == ("comparison", None)
    assert job["result"]["results"][0]["solver"] == "hybrid"


def test_a_job_ends_with_its_problem(client, start):
    job = reaching(client, start(QUICK | {"max_step_seconds": 1e-6}), "failed")
    assert (job["problem"]["type"], job["result"]) == ("urn:hetrl:no-fit", None)


def test_a_full_queue_is_429_and_cancelling_makes_room(client, start):
    before, key = plan_count(client), {"Idempotency-Key": "held"}
    running, waiting, last = start(ENDLESS, **key), start(ENDLESS), start(QUICK)
    process = searcher(client, running)
    for headers in ({}, ASYNC, {"Idempotency-Key": "refused"}):
        reply = client.post("/v1/plans", json=QUICK, headers=headers)
        assert "too many" in problem(reply, 429)["detail"]
        assert int(reply.headers["retry-after"]) > 0
    assert start(ENDLESS, **key) == running
    assert 'hetrl_jobs{state="queued"} 2.0' in client.get("/metrics").text
    assert problem(client.post("/v1/evaluations", json={}), 422)  # which has workers of its own

    assert client.delete(waiting).json()["state"] == "cancelled"
    assert process.is_running()
    assert client.delete(running).json()["state"] == "cancelled"
    assert not process.is_running()
    reaching(client, last, "succeeded")
    assert plan_count(client) == before + 1
    assert "cancelled" in problem(client.post("/v1/plans", json=ENDLESS, headers=key), 409)["detail"]


def test_a_crash_fails_its_own_job_alone_and_frees_its_key(client, start):
    key = {"Idempotency-Key": "crashes"}
    doomed, following = start(ENDLESS, **key), start(QUICK)
    searcher(client, doomed).kill()
    failure = reaching(client, doomed, "failed")["problem"]
    assert (failure["status"], failure["type"]) == (500, "urn:hetrl:worker-crashed")
    assert "signal 9" in failure["detail"]
    reaching(client, following, "succeeded")
    assert start(QUICK, **key) != doomed


def test_a_search_that_overruns_is_ended(client, monkeypatch):
    monkeypatch.setattr(limits, "OVERRUN_SECONDS", 0.1 - ENDLESS["time_limit_seconds"])
    assert problem(client.post("/v1/plans", json=ENDLESS), 422)["type"] == "urn:hetrl:out-of-time"


def test_retries_with_one_key_make_one_plan(client, start):
    before, key = plan_count(client), {"Idempotency-Key": "a retry's key"}
    with ThreadPoolExecutor(6) as pool:
        replies = list(pool.map(lambda _: client.post("/v1/plans", json=QUICK, headers=key), range(6)))
    rewritten = json.dumps(QUICK, indent=4, sort_keys=True)
    replies.append(client.post("/v1/plans", content=rewritten, headers=key))
    assert {(reply.status_code, reply.content) for reply in replies} == {(201, replies[0].content)}
    assert client.get(start(QUICK, **key)).json()["plan_id"] == replies[0].json()["id"]
    assert plan_count(client) == before + 1

    for route, request in (("/v1/plans", QUICK | {"seed": 1}), ("/v1/comparisons", QUICK)):
        assert problem(client.post(route, json=request, headers=key), 422)["field"] == "Idempotency-Key"
    client.delete(replies[0].headers["location"])
    problem(client.post("/v1/plans", json=QUICK, headers=key), 404)


def test_a_refused_request_leaves_its_key_free(client):
    key = {"Idempotency-Key": "mended"}
    problem(client.post("/v1/plans", json=QUICK | {"seed": "x"}, headers=key), 422)
    assert client.post("/v1/plans", json=QUICK, headers=key).status_code == 201


@pytest.mark.parametrize("key", ["", "k" * 256, "é".encode()])
def test_a_bad_key_is_refused(client, key):
    reply = client.post("/v1/plans", json=QUICK, headers={"Idempotency-Key": key})
    assert problem(reply, 422)["field"] == "Idempotency-Key"


@pytest.mark.parametrize("method", ["GET", "DELETE"])
def test_no_such_job(client, method):
    assert "no job" in problem(client.request(method, "/v1/jobs/' OR 1 --"), 404)["detail"]
