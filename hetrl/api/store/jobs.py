"""Jobs that a client may come back for. One is stored as queued until it has finished."""

from sqlite3 import Connection

from hetrl.api.documents import Job
from hetrl.api.problems import not_found
from hetrl.api.requests import Checked
from hetrl.api.store import plans
from hetrl.api.work import Found


def add(database: Connection, job: Job, key: str | None, checked: Checked, request: bytes) -> None:
    database.execute(
        "INSERT INTO jobs (id, idempotency_key, fingerprint, seconds, summary, request)"
        " VALUES (?, ?, ?, ?, ?, ?)",
        [job.id, key, checked.fingerprint, checked.seconds, _summary(job), request],
    )


def finish(database: Connection, job: Job, found: Found | None) -> None:
    """Unless it has finished already. A fault of ours frees its key, so that a retry runs afresh."""
    frees_key = bool(job.problem and job.problem.status >= 500)
    changed = database.execute(
        "UPDATE jobs SET finished = 1, summary = ?, comparison = ?, request = NULL,"
        " idempotency_key = CASE WHEN ? THEN NULL ELSE idempotency_key END WHERE id = ? AND NOT finished",
        [_summary(job), found.document if found and not found.summary else None, frees_key, job.id],
    ).rowcount
    if changed and found and found.summary:
        plans.add(database, found.summary, found.document)


def get(database: Connection, job_id: str) -> tuple[Job, bytes | None]:
    """With its result."""
    if not (
        row := database.execute("SELECT summary, comparison FROM jobs WHERE id = ?", [job_id]).fetchone()
    ):
        raise not_found("job", job_id)
    job = Job.model_validate_json(row[0])
    return job, plans.find(database, job.plan_id) if job.plan_id else row[1]


def unfinished(database: Connection) -> list[tuple[Job, float, bytes]]:
    """Oldest first, each with its time limit and its request."""
    rows = database.execute("SELECT summary, seconds, request FROM jobs WHERE NOT finished ORDER BY position")
    return [(Job.model_validate_json(summary), seconds, request) for summary, seconds, request in rows]


def _summary(job: Job) -> str:
    return job.model_dump_json(exclude_none=True)
