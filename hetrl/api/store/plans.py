"""Plans, kept as the bytes that their client was sent."""

from sqlite3 import Connection

from hetrl.api.documents import PlanSummary
from hetrl.api.problems import not_found


def add(database: Connection, summary: PlanSummary, document: bytes) -> None:
    query = "INSERT INTO plans (id, summary, document) VALUES (?, ?, ?)"
    database.execute(query, [summary.id, summary.model_dump_json(), document])


def find(database: Connection, plan_id: str) -> bytes | None:
    row = database.execute("SELECT document FROM plans WHERE id = ?", [plan_id]).fetchone()
    return bytes(row[0]) if row else None


def get(database: Connection, plan_id: str) -> bytes:
    if (document := find(database, plan_id)) is None:
        raise not_found("plan", plan_id)
    return document


def delete(database: Connection, plan_id: str) -> None:
    if not database.execute("DELETE FROM plans WHERE id = ?", [plan_id]).rowcount:
        raise not_found("plan", plan_id)
