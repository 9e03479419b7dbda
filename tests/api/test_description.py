import json
import subprocess
import sys
from pathlib import Path

import jsonschema_rs
import pytest

from hetrl.api.app import App
from hetrl.api.examples import EXAMPLES
from hetrl.api.schemas import PlanRequest
from hetrl.backends.verl.text.hints import Hints
from tests.api.serving import ASYNC, QUICK, reaching, served, until

SAVED = json.loads((Path(__file__).parents[2] / "api/openapi.json").read_text())
CHECKS = (
    "not_a_server_error,status_code_conformance,content_type_conformance,"
    "response_headers_conformance,response_schema_conformance"
)
# Schemathesis does not follow `Location`, so without these it would never find a job, nor resume or export.
KNOWN_ID = """
[[operations]]
include-path = "{path}"
parameters.id = "{id}"
"""


def check_valid(document, name):
    jsonschema_rs.validate(
        {"$ref": f"#/components/schemas/{name}", "components": SAVED["components"]}, document
    )


def test_the_saved_description_is_the_services(client):
    assert SAVED == client.get("/openapi.json").json() == App().openapi(), "run `make openapi`"
    assert PlanRequest.model_fields.keys() >= {*Hints._fields, "verl", "engine", "objective"}


@pytest.mark.parametrize("name", EXAMPLES)
def test_each_example_keeps_to_its_schema(name):
    check_valid(EXAMPLES[name], name)


def test_the_example_plan_fits(client):
    assert client.post("/v1/evaluations", json=EXAMPLES["Plan"]).json()["estimate"]["fits"] == "yes"


def test_schemathesis_finds_no_fault(tmp_path, config, mock_ray):
    (tmp_path / "service.json").write_text(config.model_dump_json())
    prelude = "from hetrl.api import limits; limits.SEARCH_SECONDS = 2"  # whatever it makes up is soon solved
    with served(tmp_path, "--config", tmp_path / "service.json", prelude=prelude) as server:
        client = server.client
        job = reaching(
            client, client.post("/v1/plans", json=QUICK, headers=ASYNC).headers["location"], "succeeded"
        )
        run = client.post("/v1/runs", json={"plan_id": job["plan_id"]}).json()
        until(lambda: run["ray_job_id"] in mock_ray.jobs)
        mock_ray.step(run["ray_job_id"], 1)
        check_valid(reaching(client, f"/v1/runs/{run['id']}", "running"), "Run")
        check_valid(job, "Job")

        kept = client.post("/v1/plans", json=QUICK | {"engine": "verl"}).json()["id"]
        assert client.get(f"/v1/plans/{kept}/export").status_code == 200
        known = {"/v1/jobs/{id}": job["id"], "/v1/plans/{id}/export": kept, "/v1/runs/{id}/resume": run["id"]}
        entries = (KNOWN_ID.format(id=own, path=path) for path, own in known.items())
        (tmp_path / "schemathesis.toml").write_text("".join(entries))
        command = [sys.executable, "-m", "schemathesis.cli", "run", f"{server.url}/openapi.json"]
        command += ["--checks", CHECKS, "--max-examples", "5", "--seed", "0", "--generation-database", "none"]
        command += ["--request-timeout", "300"]  # an explanation is a dozen searches
        ended = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
        print(ended.stdout)
        assert ended.returncode == 0, ended.stdout + ended.stderr
        assert "Missing test data" not in ended.stdout
