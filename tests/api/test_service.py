import asyncio
import json
from concurrent.futures import ThreadPoolExecutor, as_completed
from pathlib import Path
from threading import Event

import pytest
from fastapi.testclient import TestClient

from hetrl import planner
from hetrl.api.app import Service
from hetrl.api.bodies import GOAL_KEYS, MAX_SECONDS, REQUEST_KEYS, REQUEST_SIZE
from hetrl.api.workers import RUNNING, WAITING
from hetrl.errors import NoFitError
from hetrl.spec import model_source
from hetrl.spec.load import load_plan

API = Path(__file__).parents[2] / "api"
REQUEST = json.loads((API / "plan-request.json").read_text()) | {"evaluations": 50}


@pytest.fixture
def client():
    with TestClient(Service(), base_url="http://localhost:8000", raise_server_exceptions=False) as client:
        yield client


@pytest.fixture(scope="module")
def plan():
    return planner.plan(**REQUEST).to_dict()


def problem(reply, status):
    assert (reply.status_code, reply.headers["content-type"]) == (status, "application/problem+json")
    assert reply.json().keys() >= {"type", "title", "status", "detail"}
    assert reply.json()["status"] == status
    return reply.json()


def with_actor(document, actor):
    return document | {"workload": document["workload"] | {"actor": actor}}


def test_a_comparison_has_every_solver(client, plan):
    reply = client.post("/v1/comparisons", json=REQUEST | {"gap": 0.99})
    steps = {result["solver"]: result["step_seconds"] for result in reply.json()["results"]}
    assert reply.status_code == 200
    assert (
        steps.items() >= {"hybrid": plan["estimate"]["step_seconds"], **plan["search"]["baselines"]}.items()
    )
    assert (
        problem(client.post("/v1/comparisons", json=REQUEST | {"solver": "best"}), 422)["field"] == "solver"
    )


def test_a_plan_is_the_librarys_with_an_id(client, plan):
    reply = client.post("/v1/plans", json=REQUEST)
    assert reply.status_code == 201
    assert reply.json()["tasks"] == plan["tasks"]
    assert load_plan(reply.json()).id


def test_a_plan_takes_a_goal_and_a_comparison_does_not(client):
    limited = REQUEST | {"max_step_seconds": 1e-6}
    assert problem(client.post("/v1/plans", json=limited), 422)["type"] == "urn:hetrl:no-fit"
    assert problem(client.post("/v1/comparisons", json=limited), 422)["field"] == "max_step_seconds"


def test_an_evaluation_gives_a_fresh_estimate(client, plan):
    reply = client.post("/v1/evaluations", json=plan | {"id": "mine", "estimate": None})
    assert reply.status_code == 200
    assert reply.json() == plan | {"id": "mine"}


@pytest.mark.parametrize(
    ("change", "field", "words"),
    [
        ({"time_limit": 5}, "time_limit", "'time_limit_seconds'"),
        ({"time_limit_seconds": MAX_SECONDS + 1}, "time_limit_seconds", f"at most {MAX_SECONDS}"),
        ({"solver": "best"}, "solver", "hybrid"),
        ({"seed": [1]}, "seed", "expected a number"),
        ({"workload": None}, "workload", "missing"),
        ({"cluster": {"nodes": [{"name": "a", "gpu": "L4", "gpus": -1}]}}, "cluster.nodes[0].gpus", "-1"),
    ],
)
def test_a_mistake_names_its_field(client, change, field, words):
    document = problem(client.post("/v1/plans", json=REQUEST | change), 422)
    assert (document["type"], document["field"]) == ("urn:hetrl:bad-input", field)
    assert words in document["detail"]


@pytest.mark.parametrize("route", ["/v1/plans", "/v1/evaluations"])
@pytest.mark.parametrize("body", [b"", b'{"cluster": ', b"[1]", b'"plan.json"', b"\xff\x00\x81", b"[" * 9999])
def test_a_malformed_body_is_422(client, route, body):
    assert problem(client.post(route, content=body), 422)["type"] == "urn:hetrl:bad-input"


def test_nothing_fitting_is_422(client):
    small = REQUEST | {"cluster": {"nodes": [{"name": "small", "gpu": "L4", "gpus": 1}]}}
    document = problem(client.post("/v1/plans", json=with_actor(small, "Qwen3-32B")), 422)
    assert document["type"] == "urn:hetrl:no-fit"
    assert "GiB" in document["detail"]


@pytest.mark.parametrize("key", ["cluster", "workload"])
def test_a_spec_cannot_be_a_file(client, tmp_path, plan, key):
    (tmp_path / "spec.json").write_text(json.dumps(REQUEST[key]))
    change = {key: str(tmp_path / "spec.json")}
    assert "cannot name a file" in problem(client.post("/v1/plans", json=REQUEST | change), 422)["detail"]
    assert key in problem(client.post("/v1/evaluations", json=plan | change), 422)["field"]


def test_a_model_is_sought_neither_on_disk_nor_on_the_hub(client, monkeypatch, plan):
    sought = []
    monkeypatch.setattr(model_source, "find_config", lambda name, _: sought.append(name))
    monkeypatch.setattr(model_source, "download_config", sought.append)
    for route, body in (("/v1/plans", REQUEST), ("/v1/evaluations", plan)):
        reply = client.post(route, json=with_actor(body, "someone/model"))
        assert "not in the catalog" in problem(reply, 422)["detail"]
    assert sought == []


def test_a_body_past_the_limit_is_413(client):
    body = b" " * (REQUEST_SIZE.bytes + 1)
    assert "8 MiB" in problem(client.post("/v1/plans", content=body), 413)["detail"]
    assert "8 MiB" in problem(client.post("/v1/plans", content=iter([body])), 413)["detail"]


def test_no_such_route_or_method(client):
    assert "/v1/nothing" in problem(client.get("/v1/nothing"), 404)["detail"]
    reply = client.delete("/v1/plans")
    assert "DELETE" in problem(reply, 405)["detail"]
    assert reply.headers["allow"] == "POST"


def test_a_fault_of_ours_is_500_and_reveals_nothing(client, monkeypatch):
    monkeypatch.setattr(planner, "plan", lambda **_: {}["secret"])
    assert "secret" not in problem(client.post("/v1/plans", json=REQUEST), 500)["detail"]


@pytest.mark.parametrize(
    ("headers", "status"),
    [
        ({"host": "127.0.0.1:9"}, 200),
        ({"host": "[::1]:8000"}, 200),
        ({"origin": "http://localhost:8000"}, 200),
        ({"host": "localhost.site.invalid"}, 403),
        ({"host": ""}, 403),
        ({"origin": "http://site.invalid"}, 403),
        ({"origin": "http://localhost:9"}, 403),
        ({"origin": "null"}, 403),
    ],
)
def test_only_this_machines_own_requests_are_answered(client, headers, status):
    assert client.get("/healthz", headers=headers).status_code == status


def test_a_full_queue_is_429_while_the_rest_still_answers(client, monkeypatch):
    release = Event()

    def held(**_):
        release.wait()
        raise NoFitError("released")

    monkeypatch.setattr(planner, "plan", held)
    with ThreadPoolExecutor(RUNNING + WAITING + 1) as pool:
        try:
            asked = [
                pool.submit(client.post, "/v1/plans", json=REQUEST) for _ in range(RUNNING + WAITING + 1)
            ]
            refused = next(as_completed(asked)).result()
            assert client.get("/healthz").json() == {"status": "ok"}
        finally:
            release.set()
    assert "too many" in problem(refused, 429)["detail"]
    assert int(refused.headers["retry-after"]) > 0
    assert [reply.result().status_code for reply in asked].count(422) == RUNNING + WAITING


def test_stopping_answers_a_search_with_its_best_so_far(client, monkeypatch):
    search = planner.plan

    def stop_at_the_first_plan(progress, **arguments):
        def report(state):
            if state.step_seconds is not None:
                client.app.stopping.set()
            progress(state)

        return search(**arguments, progress=report)

    monkeypatch.setattr(planner, "plan", stop_at_the_first_plan)
    assert client.post("/v1/plans", json=REQUEST).json()["search"]["stopped"] == "interrupted"
    assert "stopped" in problem(client.post("/v1/plans", json=REQUEST), 503)["detail"]


def test_a_search_ends_when_its_client_hangs_up():
    body = json.dumps(REQUEST | {"evaluations": 10**9}).encode()
    incoming = [{"type": "http.request", "body": body}, {"type": "http.disconnect"}]
    scope = {"type": "http", "method": "POST", "path": "/v1/plans", "query_string": b""}
    sent = []

    async def receive():
        return incoming.pop(0)

    async def send(message):
        sent.append(message)

    asyncio.run(Service()(scope | {"headers": [(b"host", b"localhost")]}, receive, send))
    assert sent[0]["status"] == 503 or json.loads(sent[1]["body"])["search"]["stopped"] == "interrupted"


def test_the_saved_description_is_the_services(client):
    description = client.get("/openapi.json").json()
    assert json.loads((API / "openapi.json").read_text()) == description, "run `make openapi`"
    assert (
        tuple(description["components"]["schemas"]["PlanRequest"]["properties"]) == REQUEST_KEYS + GOAL_KEYS
    )
    assert tuple(description["components"]["schemas"]["ComparisonRequest"]["properties"]) == REQUEST_KEYS
