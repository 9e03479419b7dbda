import json
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from unittest.mock import AsyncMock

import pytest

from hetrl import planner
from hetrl.api import render_cache
from hetrl.api.limits import SEARCH_SECONDS
from hetrl.spec.load import load_plan
from tests.api.serving import ASYNC, QUICK, problem

REQUEST = json.loads((Path(__file__).parents[2] / "api/plan-request.json").read_text()) | {"evaluations": 50}


@pytest.fixture(scope="module")
def plan():
    return planner.plan(**REQUEST).to_dict()


def test_a_plan_is_the_librarys_with_an_id_and_is_kept(client, plan):
    reply = client.post("/v1/plans", json=REQUEST)
    assert reply.status_code == 201
    assert reply.json()["tasks"] == plan["tasks"]
    assert reply.headers["location"] == f"/v1/plans/{load_plan(reply.json()).id}"
    assert client.get(reply.headers["location"]).content == reply.content
    summary = {"id": reply.json()["id"], "gpus": 8, "step_seconds": plan["estimate"]["step_seconds"]}
    assert client.get("/v1/plans").json()["items"][0].items() >= summary.items()


def test_a_comparison_has_every_solver(client, plan):
    reply = client.post("/v1/comparisons", json=REQUEST | {"gap": 0.99, "solver": "ilp"})
    steps = {result["solver"]: result["step_seconds"] for result in reply.json()["results"]}
    assert reply.status_code == 200
    assert (
        steps.items() >= {"hybrid": plan["estimate"]["step_seconds"], **plan["search"]["baselines"]}.items()
    )
    assert problem(client.post("/v1/comparisons", json=QUICK | {"solver": "best"}), 422)["field"] == "solver"


def test_a_plan_and_a_comparison_take_a_goal(client):
    limited = QUICK | {"max_step_seconds": 1e-6}
    assert problem(client.post("/v1/plans", json=limited), 422)["type"] == "urn:hetrl:no-fit"
    assert problem(client.post("/v1/comparisons", json=limited), 422)["type"] == "urn:hetrl:no-fit"


def test_an_evaluation_gives_a_fresh_estimate(client, plan):
    reply = client.post("/v1/evaluations", json=plan | {"id": "mine", "estimate": None})
    assert reply.status_code == 200
    assert reply.json() == plan | {"id": "mine"}
    problem(client.get("/v1/plans/mine"), 404)


def test_a_report_has_names_as_text(client):
    cluster = QUICK["cluster"] | {"name": "<script>alert(1)</script>"}
    path = client.post("/v1/plans", json=QUICK | {"cluster": cluster}).headers["location"]
    reply = client.get(f"{path}/report")
    assert reply.headers["content-type"] == "text/html; charset=utf-8"
    assert "&lt;script&gt;alert(1)" in reply.text
    assert "<script" not in reply.text
    assert "default-src 'none'" in reply.headers["content-security-policy"]


def test_a_report_is_drawn_once_while_there_is_room_and_goes_with_its_plan(client, monkeypatch):
    first, second = (client.post("/v1/plans", json=QUICK).headers["location"] for _ in range(2))
    document_pool = client.app.state.context.document_pool
    monkeypatch.setattr(document_pool, "call", spy := AsyncMock(wraps=document_pool.call))
    with ThreadPoolExecutor(4) as pool:
        [report] = set(pool.map(lambda _: client.get(f"{first}/report").content, range(8)))
    assert spy.call_count == 1
    monkeypatch.setattr(render_cache, "MAX_BYTES", 1.5 * len(report))
    client.get(f"{second}/report")
    assert (client.get(f"{first}/report").content, spy.call_count) == (report, 3)
    client.delete(first)
    problem(client.get(f"{first}/report"), 404)


def test_pages_hold_every_plan_once_though_plans_come_and_go(client):
    made = [client.post("/v1/plans", json=QUICK).json()["id"] for _ in range(5)]
    everything = [item["id"] for item in client.get("/v1/plans?limit=1000").json()["items"]]
    assert everything[:5] == made[::-1]
    seen, cursor = [], ""
    while cursor is not None:
        page = client.get("/v1/plans", params={"limit": 2, "cursor": cursor}).json()
        seen, cursor = seen + [item["id"] for item in page["items"]], page["next_cursor"]
        assert client.delete(f"/v1/plans/{seen[-1]}").status_code == 204
        client.post("/v1/plans", json=QUICK)
    assert seen == everything
    problem(client.get(f"/v1/plans/{seen[-1]}"), 404)
    problem(client.delete(f"/v1/plans/{seen[-1]}"), 404)


@pytest.mark.parametrize("query", ["limit=0", "limit=1001", "limit=x", "cursor=1 OR 1", f"cursor={10**19}"])
def test_a_bad_query_names_its_parameter(client, query):
    assert problem(client.get(f"/v1/plans?{query}"), 422)["field"] == query.partition("=")[0]


@pytest.mark.parametrize("headers", [{}, ASYNC], ids=["waiting", "async"])
@pytest.mark.parametrize(
    ("change", "field", "words"),
    [
        ({"time_limit": 5}, "time_limit", "'time_limit_seconds'"),
        ({"time_limit_seconds": SEARCH_SECONDS + 1}, "time_limit_seconds", f"at most {SEARCH_SECONDS}"),
        ({"solver": "best"}, "solver", "hybrid"),
        ({"seed": [1]}, "seed", "expected a number"),
        ({"objective": "cost"}, "cluster.nodes[0].price_per_hour", "missing"),
        ({"workload": None}, "workload", "missing"),
        ({"cluster": {"nodes": [{"name": "a", "gpu": "L4", "gpus": -1}]}}, "cluster.nodes[0].gpus", "-1"),
        ({"cluster": {"nodes": [{"name": "a", "gpu": "T4", "gpus": 1}]}}, "workload.precision", "bf16"),
    ],
)
def test_a_mistake_names_its_field_at_once(client, headers, change, field, words):
    document = problem(client.post("/v1/plans", json=REQUEST | change, headers=headers), 422)
    assert (document["type"], document["field"]) == ("urn:hetrl:bad-input", field)
    assert words in document["detail"]


@pytest.mark.parametrize("route", ["/v1/plans", "/v1/evaluations", "/v1/runs"])
@pytest.mark.parametrize("body", [b"", b'{"cluster": ', b"[1]", b'"plan.json"', b"\xff\x00\x81", b"[" * 4000])
def test_a_malformed_body_is_422(client, route, body):
    assert problem(client.post(route, content=body), 422)["type"] == "urn:hetrl:bad-input"


@pytest.mark.parametrize("media_type", ["application/json", "application/x-www-form-urlencoded", "text/yaml"])
def test_a_body_is_read_whatever_its_media_type(client, media_type):
    def post(route, body):
        return client.post(route, content=body, headers={"content-type": media_type})

    assert post("/v1/plans", json.dumps(QUICK)).status_code == 201
    assert "no plan with the id 'absent'" in problem(post("/v1/runs", "plan_id: absent"), 422)["detail"]


def test_nothing_fitting_is_422(client):
    large = QUICK | {"workload": QUICK["workload"] | {"actor": "Qwen3-32B"}}
    document = problem(client.post("/v1/plans", json=large), 422)
    assert document["type"] == "urn:hetrl:no-fit"
    assert "GiB" in document["detail"]


def test_no_such_route_or_method(client):
    assert "/v1/nothing" in problem(client.get("/v1/nothing"), 404)["detail"]
    reply = client.delete("/v1/plans")
    assert "DELETE" in problem(reply, 405)["detail"]
    assert reply.headers["allow"] == "GET, POST"
