"""The SQL for plans and jobs, and for any listing. Pass a function that writes to `Database.write`."""

import json
from collections.abc import Callable, Iterable
from sqlite3 import Connection
from typing import Literal

from hetrl.api.problems import not_found
from hetrl.api.schemas import Job
from hetrl.api.search_calls import JobResult, ValidatedSearch
from hetrl.api.worker_calls import StoredPlan
from hetrl.errors import InputError

_Listed = Literal["plans", "jobs", "runs"]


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


def list_page(
    database: Connection, table: _Listed, limit: int, cursor: str, fresh: Callable[[str], str] = str
) -> str:
    """Return summaries as JSON, newest first. A cursor is a position, so every page costs the same."""
    source = f"{table} INDEXED BY listed_{table}"
    query = f"SELECT position, summary FROM {source} WHERE position < ? ORDER BY position DESC LIMIT ?"
    rows = database.execute(query, [int(cursor or 2**63 - 1), limit + 1]).fetchall()
    items = ",".join(fresh(summary) for _, summary in rows[:limit])
    next_cursor = str(rows[limit - 1][0]) if len(rows) > limit else None
    return f'{{"items":[{items}],"next_cursor":{json.dumps(next_cursor)}}}'


# A plan is stored as the bytes that its client was sent.


def add_plans(database: Connection, plans: Iterable[StoredPlan]) -> None:
    rows = ([summary.id, summary.model_dump_json(), document] for summary, document in plans)
    database.executemany("INSERT INTO plans (id, summary, document) VALUES (?, ?, ?)", rows)


def find_plan(database: Connection, plan_id: str) -> bytes | None:
    row = database.execute("SELECT document FROM plans WHERE id = ?", [plan_id]).fetchone()
    return bytes(row[0]) if row else None


def plan_name(database: Connection, plan_id: str) -> str | None:
    row = database.execute(
        "SELECT json_extract(summary, '$.name') FROM plans WHERE id = ?", [plan_id]
    ).fetchone()
    return str(row[0]) if row else None


def get_plan(database: Connection, plan_id: str) -> bytes:
    if (document := find_plan(database, plan_id)) is None:
        raise not_found("plan", plan_id)
    return document


def delete_plan(database: Connection, plan_id: str) -> None:
    if not database.execute("DELETE FROM plans WHERE id = ?", [plan_id]).rowcount:
        raise not_found("plan", plan_id)


# Only durable jobs are stored. One is stored as queued until it has finished.


def add_job(database: Connection, job: Job, key: str | None, search: ValidatedSearch, request: bytes) -> None:
    summary = job.model_dump_json(exclude_none=True)
    database.execute(
        "INSERT INTO jobs (id, idempotency_key, fingerprint, seconds, summary, request, about_plan_id)"
        " VALUES (?, ?, ?, ?, ?, ?, ?)",
        [job.id, key, search.fingerprint, search.seconds, summary, request, job.about_plan_id],
    )


def finish_job(database: Connection, job: Job, result: JobResult | None) -> None:
    """A finished job stays as it is. A 5xx frees the job's key, so that a retry runs afresh."""
    frees_key = bool(job.problem and job.problem.status >= 500)
    document = result.document if result and not job.plan_id else None
    changed = database.execute(
        "UPDATE jobs SET finished = 1, summary = ?, result = ?, request = NULL,"
        " idempotency_key = CASE WHEN ? THEN NULL ELSE idempotency_key END WHERE id = ? AND NOT finished",
        [job.model_dump_json(exclude_none=True), document, frees_key, job.id],
    ).rowcount
    if changed and result:
        add_plans(database, result.plans)


def get_job(database: Connection, job_id: str) -> tuple[Job, bytes | None]:
    """Return a job and its result."""
    if not (row := database.execute("SELECT summary, result FROM jobs WHERE id = ?", [job_id]).fetchone()):
        raise not_found("job", job_id)
    job = Job.model_validate_json(row[0])
    return job, find_plan(database, job.plan_id) if job.plan_id else row[1]


def latest_jobs_about(database: Connection, plan_id: str) -> dict[str, str]:
    """The id of the last of each kind that has succeeded, or still may."""
    rows = database.execute("SELECT summary FROM jobs WHERE about_plan_id = ? ORDER BY position", [plan_id])
    jobs = (Job.model_validate_json(summary) for (summary,) in rows)
    return {job.kind: job.id for job in jobs if job.state not in ("failed", "cancelled")}


def unfinished_jobs(database: Connection) -> list[tuple[Job, float, bytes]]:
    """Return each with its time limit and its request, oldest first."""
    rows = database.execute("SELECT summary, seconds, request FROM jobs WHERE NOT finished ORDER BY position")
    return [(Job.model_validate_json(summary), seconds, request) for summary, seconds, request in rows]
