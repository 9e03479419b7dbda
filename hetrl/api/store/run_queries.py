"""The SQL for runs. One is stored with its own copy of its plan, its steps and the end of its log."""

import json
from collections.abc import Mapping, Sequence
from sqlite3 import Connection
from typing import NamedTuple

from hetrl.api import limits
from hetrl.api.problems import not_found
from hetrl.api.schemas import Replan, Run, RunStep, RunSummary
from hetrl.api.store.queries import add_plans
from hetrl.api.worker_calls import StoredPlan

RESUMED = "The run was resumed here."  # a line of its log

_KEPT_REPLANS = 20


class Submission(NamedTuple):
    entrypoint: str
    package: bytes  # a zip of the folder that it starts in, or empty
    gpus: Sequence[str] = ()  # that it queues for


class StoredRun(NamedTuple):
    run: RunSummary
    read_characters: int  # of its Ray job's log
    logs: str
    entrypoint: str
    package: bytes | None  # until Ray has the job, or never will


def add_run(
    database: Connection, run: RunSummary, key: str | None, fingerprint: str, plan: bytes, job: Submission
) -> None:
    database.execute(
        "INSERT INTO runs (id, idempotency_key, fingerprint, summary, plan, entrypoint)"
        " VALUES (?, ?, ?, ?, ?, '')",
        [run.id, key, fingerprint, run.model_dump_json(), plan],
    )
    enqueue(database, run, job)


def enqueue(database: Connection, run: RunSummary, job: Submission) -> None:
    """Give the run a new Ray job to submit, at the back of the queue."""
    database.execute(
        "UPDATE runs SET summary = ?, finished = 0, read_characters = 0, entrypoint = ?, package = ?,"
        " gpus = ?, turn = (SELECT coalesce(max(turn), 0) + 1 FROM runs WHERE NOT finished) WHERE id = ?",
        [run.model_dump_json(), job.entrypoint, job.package, json.dumps(job.gpus), run.id],
    )


def requeue(database: Connection, run: RunSummary, job: Submission) -> None:
    database.execute("UPDATE runs SET logs = logs || ? WHERE id = ?", [f"\n{RESUMED}\n", run.id])
    enqueue(database, run, job)


def replace_job(database: Connection, run_id: str, job: Submission, changes: Mapping[str, object]) -> None:
    """Unless the run was cancelled meanwhile."""
    if (run := get_run(database, run_id).run).state in ("pending", "running"):
        enqueue(database, run.model_copy(update=changes), job)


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


def plan_of(database: Connection, run_id: str) -> bytes | None:
    """None if it was deleted before the store was at version 2."""
    plan: bytes | None = database.execute("SELECT plan FROM runs WHERE id = ?", [run_id]).fetchone()[0]
    return plan


def unfinished_runs(database: Connection) -> list[tuple[RunSummary, list[str]]]:
    """Each with its GPUs, in the order of the queue."""
    rows = database.execute("SELECT turn, position, summary, gpus FROM runs WHERE NOT finished")
    return [(RunSummary.model_validate_json(run), json.loads(gpus)) for _, _, run, gpus in sorted(rows)]


def update_run(database: Connection, run_id: str, changes: Mapping[str, object]) -> None:
    """A run that has finished stays as it is, and one that is being cancelled can only finish."""
    run = get_run(database, run_id).run
    if run.state == "cancelling" and "finished_at" not in changes:
        changes = {**changes, "state": run.state}
    run = run.model_copy(update=changes)
    database.execute(
        "UPDATE runs SET summary = ?, finished = ? WHERE id = ? AND NOT finished",
        [run.model_dump_json(), bool(run.finished_at), run_id],
    )
    if run.finished_at:
        drop_package(database, run_id)


def drop_package(database: Connection, run_id: str) -> None:
    database.execute("UPDATE runs SET package = NULL WHERE id = ?", [run_id])


class RunOutput(NamedTuple):
    """What a run has printed since it was last read."""

    logs: str  # with what came before
    read_characters: int
    steps: Sequence[RunStep]
    replans: Sequence[tuple[Replan, StoredPlan | None]]
    changes: Mapping[str, object]


def append_output(database: Connection, run_id: str, output: RunOutput) -> None:
    for step in output.steps:
        database.execute("DELETE FROM run_steps WHERE run_id = ? AND step >= ?", [run_id, step.step])
        database.execute(
            "INSERT INTO run_steps VALUES (?, ?, ?)", [run_id, step.step, step.model_dump_json()]
        )
    query = "UPDATE runs SET logs = ?, read_characters = ? WHERE id = ?"
    database.execute(query, [output.logs[-limits.LOG_CHARACTERS :], output.read_characters, run_id])
    changes = {**output.changes, **({"steps_done": output.steps[-1].step} if output.steps else {})}
    if output.replans:
        add_plans(database, (plan for _, plan in output.replans if plan))
        replans, last = get_run(database, run_id).run.replans, output.replans[-1][1]
        changes["replans"] = [*replans, *(replan for replan, _ in output.replans)][-_KEPT_REPLANS:]
        changes["predicted_step_seconds"] = last and last.summary.step_seconds
    if changes:
        update_run(database, run_id, changes)
