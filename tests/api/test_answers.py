"""Comparisons and explanations of stored plans, launches of verl, exports and imports."""

import json

import pytest

import hetrl
from hetrl.backends.verl.export import export
from hetrl.spec.load import load_plan
from tests.api.serving import ASYNC, PRICED, QUICK, SCRIPT, problem, reaching

LAUNCH = {
    "cluster": PRICED,
    "verl": SCRIPT,
    "model": "Qwen/Qwen3-0.6B",
    "mean_response": 200,
    "evaluations": 5,
}
BRIEF = {"evaluations": 5, "gap": 0.99}


def stored(client, plan_id):
    return client.get(f"/v1/plans/{plan_id}").json()


@pytest.mark.parametrize(
    "asked", [QUICK | {"cluster": PRICED, "objective": "cost"}, LAUNCH], ids=["price", "launch"]
)
def test_a_comparison_is_about_the_stored_plan_and_each_row_opens(client, asked):
    plan = client.post("/v1/plans", json=asked).json()
    comparison = client.post("/v1/comparisons", json={"plan_id": plan["id"], **BRIEF}).json()
    assert comparison["objective"] == asked.get("objective", "time")
    rows = {row["solver"]: row for row in comparison["results"] if row["step_seconds"]}
    assert rows["hybrid"]["plan_id"] == plan["id"]
    assert len({row["plan_id"] for row in rows.values()}) == len(rows) >= 3
    for row in rows.values():
        own = stored(client, row["plan_id"])
        assert (own["estimate"]["step_seconds"], "launch" in own) == (row["step_seconds"], "verl" in asked)


def test_an_explanation_of_a_plan_or_of_its_id_stores_each_changes_plan(client):
    plan = client.post("/v1/plans", json=QUICK | {"name": "mine"}).json()
    reply = client.post("/v1/explanations", json={"plan_id": plan["id"]}, headers=ASYNC)
    job = reaching(client, reply.headers["location"], "succeeded")
    listed = client.get("/v1/jobs?limit=1").json()["items"]
    assert listed == [{key: value for key, value in job.items() if key != "result"}]
    assert (job["kind"], job["name"], job["about_plan_id"]) == ("explanation", "mine", plan["id"])
    expected = [(own.change, own.step_seconds) for own in hetrl.explain(plan).changes]
    for found in (job["result"], client.post("/v1/explanations", json=plan).json()):
        steps = [stored(client, own["plan_id"])["estimate"]["step_seconds"] for own in found["changes"]]
        assert list(zip((own["change"] for own in found["changes"]), steps, strict=True)) == expected


@pytest.mark.parametrize("route", ["comparisons", "explanations"])
def test_a_plan_that_is_not_there_is_named(client, route):
    assert problem(client.post(f"/v1/{route}", json={"plan_id": "gone"}), 422)["field"] == "plan_id"


def test_a_launch_goes_in_and_a_better_one_comes_out(client):
    plan = client.post("/v1/plans", json=LAUNCH).json()
    assert (plan["launch"]["path"], plan["workload"]["response_tokens"]["mean"]) == ("verl", 200)
    assert plan["estimate"]["step_seconds"] < plan["launch"]["step_seconds"]
    assert client.get(f"/v1/plans/{plan['id']}/export?to=verl").json() == export(load_plan(plan)).to_dict()
    assert "#SBATCH" in client.get(f"/v1/plans/{plan['id']}/export?launcher=slurm").json()["script"]
    assert problem(client.get(f"/v1/plans/{plan['id']}/export?to=torch"), 422)["field"] == "to"


def test_a_launch_reads_nothing_of_the_services_machine(client, tmp_path):
    (tmp_path / "config.json").write_text(json.dumps({"model_type": "llama"}))
    (tmp_path / "secret.sh").write_text("BATCH=32")
    for change in (
        {"model": str(tmp_path)},
        {"model": None, "verl": SCRIPT.replace("/ckpt/ours", str(tmp_path))},
    ):
        assert (
            "is not in the catalog" in problem(client.post("/v1/plans", json=LAUNCH | change), 422)["detail"]
        )
    script = SCRIPT.replace("/etc/passwd", f"{tmp_path}/secret.sh").replace(
        "train_batch_size=16", "train_batch_size=${BATCH:-16}"
    )
    assert (
        client.post("/v1/plans", json=LAUNCH | {"verl": script}).json()["workload"]["prompts_per_step"] == 16
    )


@pytest.mark.parametrize(
    ("asked", "field"),
    [
        (LAUNCH | QUICK, "verl"),
        ({"cluster": PRICED}, "workload"),
        (QUICK | {"mean_prompt": 9}, "mean_prompt"),
    ],
)
def test_a_job_is_a_workload_or_a_launch(client, asked, field):
    assert problem(client.post("/v1/plans", json=asked), 422)["field"] == field


def test_a_tools_output_becomes_a_cluster_or_adds_to_one(client):
    text = "GPU 0: NVIDIA L4 (UUID: GPU-1)\nGPU 1: NVIDIA L4 (UUID: GPU-2)\n"
    found = client.post("/v1/imports", json={"text": text, "node": "new", "into": PRICED}).json()
    assert [(node["name"], node["gpus"]) for node in found["cluster"]["nodes"]] == [
        ("a100", 4),
        ("l4", 1),
        ("new", 2),
    ]
    assert "name: new" in found["yaml"]
    problem(client.post("/v1/imports", json={"text": "/etc/passwd"}), 422)
