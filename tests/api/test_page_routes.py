import json
import re

import pytest

from hetrl.api.config import Config
from hetrl.api.page import static_files
from hetrl.api.spec_lines import line_of
from hetrl.arguments import read_job
from hetrl.backends.verl.text.hints import Hints
from hetrl.catalog.example import CLUSTER, EXAMPLES, WORKLOAD
from hetrl.solver.problem import SOLVERS
from hetrl.spec.limits import SPEC_SIZE
from hetrl.spec.load import validated
from tests.api.serving import ASYNC, PRICED, SCRIPT, TOKEN, TRAINABLE, in_process, problem, reaching

CONFIG = {
    "ray_clusters": {"lab": {"address": "http://127.0.0.1:1/hidden", "runs_folder": "/hidden/runs"}},
    "datasets": {"sums": "/hidden/sums.jsonl"},
    "reward_functions": {"exact": "/hidden/reward.py:exact"},
    "models": {"mine": "/hidden/model"},
}
YAML = """\
name: lab
nodes:
  - {name: a, gpu: L4, gpus: 1}
  - name: b
    gpus: 2
gpu_types:
  v1: {tflops: 1}
  v1.5:
    tflops: 2
"""


@pytest.fixture(scope="module")
def client(tmp_path_factory):
    with in_process(tmp_path_factory.mktemp("page"), config=validated(Config, CONFIG), token=TOKEN) as client:
        client.headers["Authorization"] = f"Bearer {TOKEN}"
        yield client


def read(client, kind, text):
    reply = client.post(f"/page/specs/{kind}", content=text)
    assert reply.status_code == 200
    return reply.json()


def test_the_page_and_all_that_it_loads_need_no_token(client):
    page = client.get("/", headers={"Authorization": ""})
    assert page.headers["content-type"] == "text/html; charset=utf-8"
    wanted = set(re.findall(r'"static/([^"]+)"', page.text))
    for file in static_files().values():
        wanted.update(re.findall(r'from "\./([^"]+)"', file.content.decode()))
    assert wanted | {"index.html"} == set(static_files())
    for name in wanted:
        assert client.get(f"/static/{name}", headers={"Authorization": ""}).status_code == 200


@pytest.mark.parametrize(
    "path",
    ["options", "plans/1", "plans/1/jobs", "plans/1/script", "results/1", "checks", "specs/cluster", "lines"],
)
def test_its_routes_need_the_token(client, path):
    problem(client.get(f"/page/{path}", headers={"Authorization": ""}), 401)


@pytest.mark.parametrize("name", ["routes.py", "..%2Froutes.py", "%2e%2e", "main.js%00", "plan.html"])
def test_no_other_file_is_served(client, name):
    problem(client.get(f"/static/{name}"), 404)


def test_its_routes_are_not_in_the_description(client):
    assert not [path for path in client.get("/openapi.json").json()["paths"] if re.match("/(page|$)", path)]


def test_it_offers_every_solver(client):
    assert set(re.findall(r'<option value="(\w+)">\1:', client.get("/").text)) == set(SOLVERS)


def test_options_give_names_and_never_what_they_stand_for(client):
    reply = client.get("/page/options")
    assert {key: reply.json()[key] for key in CONFIG} == {key: list(CONFIG[key]) for key in CONFIG}
    assert "/hidden" not in reply.text


def test_every_example_is_a_job_that_a_request_may_hold(client):
    examples = client.get("/page/options").json()["examples"]
    assert len(examples) == len(EXAMPLES)
    for example in examples:
        read_job(*(json.loads(read(client, kind, example[kind])["spec"]) for kind in ("cluster", "workload")))


def test_a_spec_comes_back_summed_up_and_with_its_numbers_whole(client):
    assert read(client, "cluster", CLUSTER.read_text())["summary"] == "24 GPUs on 4 nodes in 2 regions"
    answer = read(client, "workload", WORKLOAD.read_text() + f"training: {{seed: {2**63 - 1}}}")
    assert answer["summary"] == "GRPO on Qwen/Qwen3-4B, sync, 2,048 sequences a step"
    assert str(2**63 - 1) in answer["spec"]


@pytest.mark.parametrize(
    ("text", "field", "line", "words"),
    [
        ("nodes:\n- name: a\n  gpu: L4\n  gpus: many", "nodes[0].gpus", 4, "many"),
        ('{"nodes": [\n\t{"name": "a",\n\t"gpu": "L4", "gpus": -1}]}', "nodes[0].gpus", 3, "-1"),
        ("name: a\nnodes: [\n", "line 2", 2, "not valid YAML"),
        ("", "", None, "is empty"),
        ("algorithm: grpo", "", None, "this is a workload"),
        (b"\xff\xfe\x00\x00\x01", "", None, "not readable"),
    ],
)
def test_a_mistake_is_a_200_with_its_line(client, text, field, line, words):
    answer = read(client, "cluster", text)
    assert (answer["spec"], answer["problem"]["field"], answer["problem"]["line"]) == (None, field, line)
    assert words in answer["problem"]["detail"]


def test_pasted_text_is_never_a_files_name(client, tmp_path):
    assert "holds only" in read(client, "cluster", str(CLUSTER))["problem"]["detail"]
    (tmp_path / "config.json").write_text(json.dumps(TRAINABLE["workload"]["actor"]))
    workload = TRAINABLE["workload"] | {"actor": str(tmp_path)}
    assert read(client, "workload", json.dumps(workload))["problem"]["field"] == "actor"


def test_what_is_no_spec_at_all_is_refused(client):
    problem(client.post("/page/specs/plan", content="{}"), 422)
    problem(client.post("/page/specs/cluster", content=b" " * (SPEC_SIZE.bytes + 1)), 413)


@pytest.mark.parametrize(
    ("text", "field", "line"),
    [
        (YAML, "nodes[0].gpu", 3),
        (YAML, "nodes[1].gpus", 5),
        (YAML, "nodes[1].gpu", 4),
        (YAML, "gpu_types.v1.5.tflops", 9),
        (YAML, "links[0]", None),
        (YAML, "", None),
        (f"```yaml\n{YAML}```", "nodes[1].gpus", 6),
        (YAML.replace("  ", "\xa0\xa0"), "nodes[1].gpus", 5),
        ("a: " + "[" * 100_000, "a", None),
    ],
    ids=lambda value: str(value)[:24],
)
def test_the_line_of_a_field(text, field, line):
    assert line_of(text.encode(), field) == line


def test_the_line_of_a_later_mistake(client):
    assert client.post("/page/lines?field=nodes[1].price_per_hour", content=YAML).json() == {"line": 4}


def test_a_plans_views_come_with_specs_that_can_be_sent_again(client):
    plan = client.post("/v1/plans", json=TRAINABLE).json()
    drawn = client.get(f"/page/plans/{plan['id']}").json()
    assert drawn["html"].startswith('<div class="report">')
    specs = {
        kind: json.loads(read(client, kind, drawn["draft"][kind])["spec"]) for kind in ("cluster", "workload")
    }
    again = client.post("/v1/plans", json=TRAINABLE | specs).json()
    assert all(again[key] == plan[key] for key in ("cluster", "workload", "tasks"))
    problem(client.get("/page/plans/gone"), 404)


def test_only_a_finished_job_about_a_plan_is_drawn(client):
    def finished(path, request):
        job = client.post(path, json=request | {"time_limit_seconds": 0.1}, headers=ASYNC)
        return reaching(client, job.headers["location"], "succeeded")

    planned = finished("/v1/plans", TRAINABLE)
    compared = finished("/v1/comparisons", {"plan_id": planned["plan_id"]})
    assert "uniform" in client.get(f"/page/results/{compared['id']}").json()["html"]
    problem(client.get(f"/page/results/{planned['id']}"), 404)


def test_a_launch_comes_back_with_just_the_hints_that_it_was_planned_with(client):
    hints = {"model": "Qwen/Qwen3-0.6B", "mean_response": 200, "reward_seconds": 2}
    plan = client.post(
        "/v1/plans", json={"cluster": PRICED, "verl": SCRIPT, "evaluations": 5, **hints}
    ).json()
    draft = client.get(f"/page/plans/{plan['id']}").json()["draft"]
    assert {name: draft[name] for name in Hints._fields if name in draft} == hints
    assert set(re.findall(r'<input name="(\w+)"', client.get("/").text)) > set(Hints._fields)
