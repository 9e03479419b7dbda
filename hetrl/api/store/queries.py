"""The SQL for plans, jobs and runs. Pass a function that writes to `Database.write`."""

import json
from collections.abc import Sequence
from sqlite3 import Connection
from typing import Literal, NamedTuple

from hetrl.api import limits
from hetrl.api.problems import not_found
from hetrl.api.schemas import Job, PlanSummary, Run, RunStep, RunSummary
from hetrl.api.worker_calls import JobResult, ValidatedSearch
from hetrl.errors import InputError


def find_by_key(
    database: Connection, table: Literal["jobs", "runs"], key: str | None, fingerprint: str
) -> str | None:
    """Return the id of the job or run that an earlier request with this Idempotency-Key made."""
    query = f"SELECT id, fingerprint FROM {table} WHERE idempotency_key = ?"
    if not (row := database.execute(query, [key]).fetchone()):
        return None
    if row[1] != fingerprint:
        raise InputError("was used for another request; give each new request a new key", "Idempotency-Key")
    return str(row[0])


def list_page(database: Connection, table: Literal["plans", "runs"], limit: int, cursor: str) -> str:
    """Return summaries as JSON, newest first. A cursor is a position, so every page costs the same."""
    source = f"{table} INDEXED BY listed_{table}"
    query = f"SELECT position, summary FROM {source} WHERE position < ? ORDER BY position DESC LIMIT ?"
    rows = database.execute(query, [int(cursor or 2**63 - 1), limit + 1]).fetchall()
    items = ",".join(summary for _, summary in rows[:limit])
    next_cursor = str(rows[limit - 1][0]) if len(rows) > limit else None
    return f'{{"items":[{items}],"next_cursor":{json.dumps(next_cursor)}}}'


# A plan is stored as the bytes that its client was sent.


def add_plan(database: Connection, summary: PlanSummary, document: bytes) -> None:
    query = "INSERT INTO plans (id, summary, document) VALUES (?, ?, ?)"
    database.execute(query, [summary.id, summary.model_dump_json(), document])


def find_plan(database: Connection, plan_id: str) -> bytes | None:
    row = database.execute("SELECT document FROM plans WHERE id = ?", [plan_id]).fetchone()
    return bytes(row[0]) if row else None


def get_plan(database: Connection, plan_id: str) -> bytes:
    if (document := find_plan(database, plan_id)) is None:
        raise not_found("plan", plan_id)
    return document


def delete_plan(database: Connection, plan_id: str) -> None:
    if not database.execute("DELETE FROM plans WHERE id = ?", [plan_id]).rowcount:
        raise not_found("plan", plan_id)


# Only durable jobs are stored. One is stored as queued until it has finished.


def add_job(database: Connection, job: Job, key: str | None, search: ValidatedSearch, request: bytes) -> None:
    database.execute(
        "INSERT INTO jobs (id, idempotency_key, fingerprint, seconds, summary, request)"
        " VALUES (?, ?, ?, ?, ?, ?)",
        [job.id, key, search.fingerprint, search.seconds, job.model_dump_json(exclude_none=True), request],
    )


def finish_job(database: Connection, job: Job, result: JobResult | None) -> None:
    """A finished job stays as it is. A 5xx frees the job's key, so that a retry runs afresh."""
    frees_key = bool(job.problem and job.problem.status >= 500)
    comparison = result.document if result and not result.summary else None
    changed = database.execute(
        "UPDATE jobs SET finished = 1, summary = ?, comparison = ?, request = NULL,"
        " idempotency_key = CASE WHEN ? THEN NULL ELSE idempotency_key END WHERE id = ? AND NOT finished",
        [job.model_dump_json(exclude_none=True), comparison, frees_key, job.id],
    ).rowcount
    if changed and result and result.summary:
        add_plan(database, result.summary, result.document)


def get_job(database: Connection, job_id: str) -> tuple[Job, bytes | None]:
    """Return a job and its result."""
    query = "SELECT summary, comparison FROM jobs WHERE id = ?"
    if not (row := database.execute(query, [job_id]).fetchone()):
        raise not_found("job", job_id)
    job = Job.model_validate_json(row[0])
    return job, find_plan(database, job.plan_id) if job.plan_id else row[1]


def unfinished_jobs(database: Connection) -> list[tuple[Job, float, bytes]]:
    """Return each with its time limit and its request, oldest first."""
    rows = database.execute("SELECT summary, seconds, request FROM jobs WHERE NOT finished ORDER BY position")
    return [(Job.model_validate_json(summary), seconds, request) for summary, seconds, request in rows]


# A run is stored with its steps and the end of its log.


class StoredRun(NamedTuple):
    run: RunSummary
    read_characters: int  # of Ray's log
    logs: str
    entrypoint: str
    package: bytes | None  # until Ray has the job, or never will


def add_run(
    database: Connection, run: RunSummary, key: str | None, fingerprint: str, entrypoint: str, package: bytes
) -> None:
    database.execute(
        "INSERT INTO runs (id, idempotency_key, fingerprint, summary, entrypoint, package)"
        " VALUES (?, ?, ?, ?, ?, ?)",
        [run.id, key, fingerprint, run.model_dump_json(), entrypoint, package],
    )


def get_run(database: Connection, run_id: str) -> StoredRun:
    query = "SELECT summary, read_characters, logs, entrypoint, package FROM runs WHERE id = ?"
    if not (row := database.execute(query, [run_id]).fetchone()):
        raise not_found("run", run_id)
    return StoredRun(RunSummary.model_validate_json(row[0]), *row[1:])


def get_run_with_steps(database: Connection, run_id: str, after_step: int = 0) -> Run:
    stored = get_run(database, run_id)
    query = "SELECT record FROM run_steps WHERE run_id = ? AND step > ? ORDER BY step LIMIT ?"
    rows = database.execute(query, [run_id, after_step, limits.PAGE_ITEMS])
    steps = [RunStep.model_validate_json(record) for (record,) in rows]
    return Run(**dict(stored.run), steps=steps, logs=stored.logs)


def unfinished_runs(database: Connection) -> list[str]:
    return [run_id for (run_id,) in database.execute("SELECT id FROM runs WHERE NOT finished")]


def update_run(database: Connection, run_id: str, changes: dict[str, object]) -> None:
    """A run that has finished stays as it is, and one that is being cancelled can only finish."""
    run = get_run(database, run_id).run
    if run.state == "cancelling" and "finished_at" not in changes:
        changes = changes | {"state": run.state}
    run = run.model_copy(update=changes)
    database.execute(
        "UPDATE runs SET summary = ?, finished = ? WHERE id = ? AND NOT finished",
        [run.model_dump_json(), bool(run.finished_at), run_id],
    )
    if run.finished_at:
        drop_package(database, run_id)


def drop_package(database: Connection, run_id: str) -> None:
    database.execute("UPDATE runs SET package = NULL WHERE id = ?", [run_id])


def append_run_output(
    database: Connection, run_id: str, new: Sequence[RunStep], logs: str, read_characters: int
) -> None:
    for step in new:
        database.execute("DELETE FROM run_steps WHERE run_id = ? AND step >= ?", [run_id, step.step])
        database.execute(
            "INSERT INTO run_steps VALUES (?, ?, ?)", [run_id, step.step, step.model_dump_json()]
        )
    query = "UPDATE runs SET logs = ?, read_characters = ? WHERE id = ?"
    database.execute(query, [logs[-limits.LOG_CHARACTERS :], read_characters, run_id])
    if new:
        update_run(database, run_id, {"steps_done": new[-1].step})
