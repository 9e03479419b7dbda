"""One test or more for each rule in docs/service.md's section on safety."""

import builtins
import io
import json
import os
import socket
import zipfile
from pathlib import Path

import pytest

from hetrl.api import limits, search_calls, worker_calls
from hetrl.api.app import App
from hetrl.api.runs.submission import package_plan
from hetrl.errors import InputError
from hetrl.spec import model_source
from hetrl.spec.limits import MAX_DEPTH, PLAN_SIZE
from hetrl.spec.load import load_plan
from tests.api.serving import QUICK, TOKEN, TRAINABLE, in_process, problem, served

INLINE = TRAINABLE["workload"]["actor"]


def with_workload(document, **changes):
    return document | {"workload": document["workload"] | changes}


@pytest.fixture(scope="module")
def plan(client):
    return client.post("/v1/plans", json=QUICK).json()


@pytest.fixture(scope="module")
def tiny_plan(client):
    return client.post("/v1/plans", json=TRAINABLE).json()


@pytest.fixture(scope="module")
def guarded(tmp_path_factory):
    with in_process(tmp_path_factory.mktemp("data"), token=TOKEN) as client:
        yield client


@pytest.fixture(scope="module")
def impatient(tmp_path_factory):
    prelude = "from hetrl.api import limits; limits.HEADER_SECONDS = limits.BODY_SECONDS = 0.5"
    with served(tmp_path_factory.mktemp("service"), prelude=prelude) as server:
        yield server


def exchange(server, data):
    """All that the server says to these bytes before it hangs up."""
    with socket.create_connection(("127.0.0.1", server.client.base_url.port), timeout=60) as connection:
        connection.sendall(data)
        with connection.makefile("rb") as answer:
            return answer.read()


def admitted(plan, config):
    package = package_plan(json.dumps(plan).encode(), config).package
    return json.loads(zipfile.ZipFile(io.BytesIO(package)).read("plan.json"))


@pytest.mark.parametrize(
    ("headers", "status"),
    [
        ({"host": "127.0.0.1:9"}, 200),
        ({"host": "[::1]:8000"}, 200),
        ({"origin": "http://localhost:8000"}, 200),
        ({"host": "localhost.site.invalid"}, 403),
        ({"host": "site.invalid", "x-forwarded-host": "localhost"}, 403),
        ({"host": ""}, 403),
        ({"origin": "http://site.invalid"}, 403),
        ({"origin": "http://localhost:9"}, 403),
        ({"origin": "null"}, 403),
    ],
)
def test_without_a_token_only_this_machines_own_requests_are_answered(client, headers, status):
    assert client.get("/v1/plans", headers=headers).status_code == status


def test_with_a_token_every_route_but_health_needs_it(guarded):
    routes = [(method, path) for path, methods in App().openapi()["paths"].items() for method in methods]
    routes += [("get", "/openapi.json"), ("get", "/page/options"), ("get", "/static/..%2Fv1%2Fplans")]
    statuses = {(method, path): guarded.request(method, path).status_code for method, path in routes}
    assert statuses == dict.fromkeys(routes, 401) | {("get", "/healthz"): 200}


@pytest.mark.parametrize(
    "given",
    [TOKEN, f"Basic {TOKEN}", f"Bearer {TOKEN[:-1]}", f"Bearer {TOKEN}0", "Bearer", "Bearer é".encode()],
)
def test_a_wrong_token_is_401(guarded, given):
    reply = guarded.get(f"/v1/plans?access_token={TOKEN}", headers={"authorization": given})
    assert (problem(reply, 401)["title"], reply.headers["www-authenticate"]) == ("Unauthorized", "Bearer")


@pytest.mark.parametrize(
    ("origin", "status"), [("https://planner.invalid", 200), ("https://site.invalid", 403)]
)
def test_with_the_token_any_host_will_do_but_not_another_sites_page(guarded, origin, status):
    headers = {"authorization": f"bearer {TOKEN}", "host": "planner.invalid", "origin": origin}
    assert guarded.get("/v1/plans", headers=headers).status_code == status


def test_tokens_stay_out_of_the_log(tmp_path):
    token = 'a-"token"-with-\\-in-it'
    with served(tmp_path, env=os.environ | {"HETRL_TOKEN": token}) as server:
        assert server.client.get("/v1/plans", headers={"authorization": f"Bearer {token}"}).status_code == 200
        server.client.get(f"/v1/plans?token={TOKEN}", headers={"authorization": f"Bearer {TOKEN}"})
        server.client.get(f"/{'x' * 190}{token}")
        server.process.terminate()
        server.process.wait()
    assert [line["status"] for line in server.log() if "status" in line] == [200, 401, 401]
    assert "token" not in server.log_path.read_text()


@pytest.mark.parametrize("key", ["cluster", "workload"])
def test_a_spec_cannot_be_a_file(client, tmp_path, plan, key):
    (tmp_path / "spec.json").write_text(json.dumps(QUICK[key]))
    change = {key: str(tmp_path / "spec.json")}
    assert "cannot name a file" in problem(client.post("/v1/plans", json=QUICK | change), 422)["detail"]
    assert key in problem(client.post("/v1/evaluations", json=plan | change), 422)["field"]


@pytest.mark.parametrize("key", ["from_plan", "backend", "progress"])
def test_a_request_cannot_reach_the_librarys_other_arguments(client, key):
    assert "unknown key" in problem(client.post("/v1/plans", json=QUICK | {key: "x"}), 422)["detail"]


def test_a_model_is_sought_neither_on_disk_nor_on_the_hub(monkeypatch, plan):
    sought = []
    monkeypatch.setattr(model_source, "find_config", lambda name, _: sought.append(name))
    monkeypatch.setattr(model_source, "download_config", sought.append)
    for read, body in (
        (lambda body: search_calls.validate_search("plan", body), QUICK),
        (worker_calls.evaluate, plan),
    ):
        with pytest.raises(InputError, match="not in the catalog"):
            read(json.dumps(with_workload(body, actor="someone/model")).encode())
    assert sought == []


@pytest.mark.parametrize("engine", ["torch", "verl"])
def test_planning_and_drawing_do_not_look_at_the_paths_in_a_workload(monkeypatch, tmp_path, engine):
    path, touched = str(tmp_path / "canary"), []
    for module, name in ((os, "stat"), (os, "lstat"), (os, "open"), (io, "open"), (builtins, "open")):

        def spy(target, *more, original=getattr(module, name), **options):  # noqa: B008
            touched.append(str(target))
            return original(target, *more, **options)

        monkeypatch.setattr(module, name, spy)
    training = {"data": path, "reward_function": f"{path}.py:reward"}
    request = with_workload(QUICK, actor=INLINE | {"_name_or_path": path}, training=training, engine=engine)
    found = search_calls.search("plan", json.dumps(request).encode(), None, None)
    assert worker_calls.evaluate(found.document)
    assert worker_calls.render_report(found.document)
    for launcher in ("slurm", "kuberay"):
        assert worker_calls.export(found.document, None, launcher).text
    assert not (tmp_path / "seen").exists()
    assert {name for name in touched if name.startswith(str(tmp_path))} == {str(tmp_path / "seen")}


def test_a_plan_that_carries_a_launch_is_not_run(config):
    plan = json.loads((Path(__file__).parents[1] / "fixtures/plan-launch-v1.json").read_text())
    with pytest.raises(InputError, match="launch: could name any file or code"):
        admitted(plan, config)


def test_a_run_gets_what_the_configuration_gives_for_each_name(plan, tiny_plan, config):
    training = {"data": "gsm8k", "reward_function": "exact", "seed": 3}
    ready = admitted(with_workload(plan, training=training), config)
    paths = {"data": "/shared/gsm8k.parquet", "reward_function": "/shared/rewards.py:exact"}
    assert ready["workload"]["training"] == training | paths
    assert ready["workload"]["actor"]["_name_or_path"] == "/shared/qwen"
    assert load_plan(ready).workload.models == load_plan(plan).workload.models
    for actor in (INLINE | {"name": "mine"}, INLINE | {"name": "mine", "_name_or_path": "/elsewhere"}):
        ready = admitted(with_workload(tiny_plan, actor=actor), config)
        assert ready["workload"]["actor"]["_name_or_path"] == "/shared/mine"


@pytest.mark.parametrize(
    ("change", "field"),
    [
        ({"training": {"data": "/shared/gsm8k.parquet"}}, "training.data"),
        ({"training": {" data": "https://site.invalid/rows.jsonl"}}, "training.data"),
        ({"training": {"reward_function": "os:system"}}, "training.reward_function"),
        ({"training": {"overrides": ["x=y"]}}, "training.overrides"),
        ({"actor": INLINE | {"_name_or_path": "/shared/mine"}}, "actor"),
        ({"reference": INLINE | {"_name_or_path": "someone/model"}}, "reference"),
        ({"actor": INLINE | {"name_or_path": "folder"}}, "actor.name_or_path"),
        ({"actor": INLINE | {"attn_implementation": "someone/kernel"}}, "actor.attn_implementation"),
        ({"actor": INLINE | {"auto_map": {"AutoModel": "code.Model"}}}, "actor.auto_map.AutoModel"),
        ({"actor": INLINE | {"_commit_hash": 1}}, "actor._commit_hash"),
        ({"engine": "verl"}, "training.data"),
        ({"engine": "verl", "training": {"data": "gsm8k"}}, "actor"),
    ],
)
def test_a_run_cannot_name_a_file_a_url_or_code(tiny_plan, config, change, field):
    with pytest.raises(InputError) as refused:
        admitted(with_workload(tiny_plan, **change), config)
    assert refused.value.field == f"workload.{field}"


def test_a_run_downloads_no_model_that_is_not_configured(plan, config):
    with pytest.raises(InputError, match="not among the service's models"):
        admitted(with_workload(plan, actor="Qwen/Qwen3-0.6B-Base"), config)


def test_a_body_past_its_limit_is_413(client):
    body = b" " * (limits.REQUEST_SIZE.bytes + 1)
    assert "8 MiB" in problem(client.post("/v1/plans", content=body), 413)["detail"]
    assert "8 MiB" in problem(client.post("/v1/comparisons", content=iter([body])), 413)["detail"]
    assert "4,096 bytes" in problem(client.post("/v1/runs", content=body[:4097]), 413)["detail"]


def test_a_body_is_refused_by_its_length_before_it_is_sent(impatient):
    head = f"POST /v1/evaluations HTTP/1.1\r\nHost: localhost\r\nContent-Length: {PLAN_SIZE.bytes + 1}\r\n"
    assert exchange(impatient, f"{head}Expect: 100-continue\r\n\r\n".encode()).startswith(b"HTTP/1.1 413")


def test_bodies_are_limited_in_sum(client, monkeypatch):
    monkeypatch.setattr(limits, "BUFFERED_BYTES", 100)
    problem(client.post("/v1/plans", content=b" " * 101), 429)
    for _ in range(2):
        problem(client.post("/v1/plans", content=b" " * 100), 422)


@pytest.mark.parametrize("depth", [MAX_DEPTH, 200_000])
@pytest.mark.parametrize("key", ['"a"', "a"], ids=["json", "yaml"])
def test_nesting_is_limited(client, depth, key):
    body = f"{{{key}: " * (depth + 1) + "1" + "}" * (depth + 1)
    assert f"more than {MAX_DEPTH} levels" in problem(client.post("/v1/plans", content=body), 422)["detail"]


def test_a_body_that_stalls_is_408(impatient):
    request = b"POST /v1/plans HTTP/1.1\r\nHost: localhost\r\nContent-Length: 9\r\n\r\n{"
    assert exchange(impatient, request).startswith(b"HTTP/1.1 408")


def test_headers_that_stall_lose_their_connection(impatient):
    request = b"GET /healthz HTTP/1.1\r\nHost: localhost\r\n"
    assert exchange(impatient, request) == b""
    assert exchange(impatient, request + b"\r\n" + request).count(b"HTTP/1.1 200") == 1
