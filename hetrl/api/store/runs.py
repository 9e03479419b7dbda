"""Runs, with their steps and the end of their logs."""

from collections.abc import Sequence
from sqlite3 import Connection
from typing import NamedTuple

from hetrl.api import limits
from hetrl.api.documents import RunStep, RunSummary
from hetrl.api.problems import not_found


class Stored(NamedTuple):
    run: RunSummary
    read_characters: int  # of Ray's log
    logs: str
    entrypoint: str
    package: bytes | None  # until Ray has the job, or never will


def add(
    database: Connection, run: RunSummary, key: str | None, fingerprint: str, entrypoint: str, package: bytes
) -> None:
    database.execute(
        "INSERT INTO runs (id, idempotency_key, fingerprint, summary, entrypoint, package)"
        " VALUES (?, ?, ?, ?, ?, ?)",
        [run.id, key, fingerprint, run.model_dump_json(), entrypoint, package],
    )


def get(database: Connection, run_id: str) -> Stored:
    query = "SELECT summary, read_characters, logs, entrypoint, package FROM runs WHERE id = ?"
    if not (row := database.execute(query, [run_id]).fetchone()):
        raise not_found("run", run_id)
    return Stored(RunSummary.model_validate_json(row[0]), *row[1:])


def steps(database: Connection, run_id: str, after: int) -> list[str]:
    """Each as JSON."""
    query = "SELECT record FROM run_steps WHERE run_id = ? AND step > ? ORDER BY step LIMIT ?"
    return [record for (record,) in database.execute(query, [run_id, after, limits.PAGE_ITEMS])]


def unfinished(database: Connection) -> list[str]:
    return [run_id for (run_id,) in database.execute("SELECT id FROM runs WHERE NOT finished")]


def update(database: Connection, run_id: str, changes: dict[str, object]) -> None:
    """A run that has finished stays as it is, and one that is being cancelled can only finish."""
    run = get(database, run_id).run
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


def extend(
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
        update(database, run_id, {"steps_done": new[-1].step})
