import json
import shutil
import sqlite3
from contextlib import closing
from pathlib import Path

import pytest

from hetrl.api.schemas import PlanSummary, RunSummary
from hetrl.api.store import queries
from hetrl.api.store.database import DATABASE_FILE, open_database
from hetrl.api.store.migrations import MIGRATIONS
from hetrl.errors import InputError
from tests.api.serving import ASYNC, in_process, problem, reaching, until

FIXTURES = Path(__file__).parents[1] / "fixtures"
REQUEST = json.loads((FIXTURES / "service-v1-request.json").read_text())  # as its plan was asked for


@pytest.fixture
def path(tmp_path):
    """Of a database of version 1."""
    return Path(shutil.copy(FIXTURES / "service-v1.db", tmp_path / DATABASE_FILE))


def query(path, text):
    with closing(sqlite3.connect(path)) as database:
        return database.execute(text).fetchall()


def refusal(folder):
    """The error, once it is known that no file was changed. SQLite's shared memory holds no data."""
    before = {file: file.read_bytes() for file in folder.iterdir() if not file.name.endswith("-shm")}
    with pytest.raises(InputError) as refused, open_database(folder):
        pass
    assert before == {file: file.read_bytes() for file in folder.iterdir() if not file.name.endswith("-shm")}
    return str(refused.value)


def test_version_1_opens_whole(path, config, mock_ray):
    [(document,)] = query(path, "SELECT document FROM plans")
    with in_process(path.parent, config=config) as client:

        def again(key, route="/v1/plans", headers=(), **change):
            return client.post(
                route, json=REQUEST | change, headers={"Idempotency-Key": key, **dict(headers)}
            )

        assert again("plan").content == document
        assert client.get(f"{again('plan').headers['location']}/report").status_code == 200
        assert again("comparison", "/v1/comparisons", gap=0.99).json()["results"][0]["solver"] == "hybrid"
        assert problem(again("failed", max_step_seconds=1e-6), 422)["type"] == "urn:hetrl:no-fit"
        reaching(client, again("queued", headers=ASYNC, seed=1).headers["location"], "succeeded")
        assert len(client.get("/v1/plans").json()["items"]) == 2

        old, plan = client.get("/v1/plans").json()["items"][-1], json.loads(document)
        assert old.keys() == PlanSummary.model_fields.keys()
        assert (old["gpus_used"], old["objective"]) == (len(plan["estimate"]["peak_memory_gib"]), "time")
        assert [job["kind"] for job in client.get("/v1/jobs").json()["items"]].count("comparison") == 1

        pending, finished = client.get("/v1/runs").json()["items"]
        assert finished.keys() == RunSummary.model_fields.keys()
        assert finished["predicted_step_seconds"] == pytest.approx(plan["estimate"]["step_seconds"])
        run = client.get(f"/v1/runs/{finished['id']}").json()
        assert (run["state"], [step["reward"] for step in run["steps"]]) == ("succeeded", [0.5, 0.75])
        assert "Step 2" in run["logs"]
        until(lambda: pending["ray_job_id"] in mock_ray.jobs)
        assert mock_ray.plan_of(pending["ray_job_id"])["id"] == pending["plan_id"]
        assert client.post(f"/v1/runs/{finished['id']}/resume", json={"steps": 9}).status_code == 202


def test_version_2_opens_whole(tmp_path, config, mock_ray):
    path = Path(shutil.copy(FIXTURES / "service-v2.db", tmp_path / DATABASE_FILE))
    documents = dict(query(path, "SELECT id, document FROM plans"))
    with in_process(tmp_path, config=config) as client:
        assert {key: client.get(f"/v1/plans/{key}").content for key in documents} == documents
        [job] = client.get("/v1/jobs").json()["items"]
        assert client.get(f"/v1/jobs/{job['id']}").json()["result"]["changes"][0]["plan_id"] in documents
        queued, first = client.get("/v1/runs").json()["items"]
        until(lambda: first["ray_job_id"] in mock_ray.jobs)
        assert first["id"] in client.get(f"/v1/runs/{queued['id']}").json()["detail"]


def test_a_migration_runs_once_and_keeps_the_data(path, monkeypatch):
    monkeypatch.setattr(
        "hetrl.api.store.database.MIGRATIONS", [*MIGRATIONS, "ALTER TABLE plans ADD note TEXT DEFAULT 'new';"]
    )
    for _ in range(2):
        with open_database(path.parent):
            pass
    assert query(path, "SELECT note FROM plans") == [("new",)]
    assert query(path, "PRAGMA user_version") == [(len(MIGRATIONS) + 1,)]


def test_a_migration_that_fails_changes_nothing(path, monkeypatch):
    monkeypatch.setattr(
        "hetrl.api.store.database.MIGRATIONS", [*MIGRATIONS, "DROP TABLE plans;", "DROP TABLE absent;"]
    )
    assert "no such table" in refusal(path.parent)


def test_a_newer_version_is_refused_untouched(path):
    query(path, "PRAGMA user_version = 99")
    assert "version 99 is newer" in refusal(path.parent)


def test_so_is_one_whose_service_was_killed(path, tmp_path_factory):
    killed = tmp_path_factory.mktemp("killed")
    with closing(sqlite3.connect(path)) as database:
        database.execute("PRAGMA user_version = 99")  # which is as yet only in the journal
        shutil.copytree(path.parent, killed, dirs_exist_ok=True)
    assert "version 99 is newer" in refusal(killed)


def test_another_programs_file_is_refused_untouched(tmp_path):
    query(tmp_path / DATABASE_FILE, "CREATE TABLE notes (text)")
    assert "not HetRL's database" in refusal(tmp_path)
    (tmp_path / DATABASE_FILE).write_text("some notes " * 100)
    assert "cannot be read" in refusal(tmp_path)


def test_a_folder_is_private_and_has_one_service(tmp_path):
    folder = tmp_path / "new #1?" / "data"
    for _ in range(2):
        with open_database(folder), pytest.raises(InputError, match="in use"), open_database(folder):
            pass
    assert folder.stat().st_mode & 0o077 == 0


@pytest.mark.parametrize("cursor", ["", "5"])
def test_a_page_reads_as_little_of_many_plans_as_of_few(tmp_path, cursor):
    def instructions(count):
        with open_database(tmp_path / str(count)) as database:
            with closing(sqlite3.connect(tmp_path / str(count) / DATABASE_FILE)) as other, other:
                rows = ((str(number), "{}", b"") for number in range(count))
                other.executemany("INSERT INTO plans (id, summary, document) VALUES (?, ?, ?)", rows)
            counted = []
            database.reader.set_progress_handler(lambda: counted.append(1), 1)
            queries.list_page(database.reader, "plans", 3, cursor)
            return len(counted)

    assert instructions(10) == instructions(5000) > 0
