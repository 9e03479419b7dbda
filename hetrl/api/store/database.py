"""Reads go by index and are done at once. Writes wait for the disk, so one thread does them in turn."""

import asyncio
import logging
import sqlite3
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path
from typing import Literal, TypeVar, TypeVarTuple

from hetrl.api.logs import log
from hetrl.api.problems import RefusalError
from hetrl.api.store.opening import opened
from hetrl.errors import InputError

_Result = TypeVar("_Result")
_Arguments = TypeVarTuple("_Arguments")
_DISK_FAULTS = (sqlite3.SQLITE_FULL, sqlite3.SQLITE_IOERR, sqlite3.SQLITE_CANTOPEN, sqlite3.SQLITE_READONLY)


class UnwritableError(RefusalError):
    def __init__(self, cause: sqlite3.Error) -> None:
        detail = (
            f"the service cannot write to its disk ({cause}); free some space there. All that it had is kept"
        )
        super().__init__(507, detail, type="urn:hetrl:disk-full", title="Disk full")


class Database:
    def __init__(
        self, reader: sqlite3.Connection, writer: sqlite3.Connection, thread: ThreadPoolExecutor
    ) -> None:
        self.reader, self._writer, self._thread = reader, writer, thread

    async def write(
        self, change: Callable[[sqlite3.Connection, *_Arguments], _Result], *arguments: *_Arguments
    ) -> _Result:
        """All of the change is on disk when this returns, and none of it if this raises."""

        def transact() -> _Result:
            with self._writer:
                self._writer.execute("BEGIN IMMEDIATE")
                return change(self._writer, *arguments)

        try:
            return await asyncio.wrap_future(self._thread.submit(transact))
        except sqlite3.OperationalError as error:
            if error.sqlite_errorcode & 0xFF not in _DISK_FAULTS:
                raise
            log("cannot write to the store", logging.ERROR, reason=str(error))
            raise UnwritableError(error) from None

    def with_key(self, table: Literal["jobs", "runs"], key: str | None, fingerprint: str) -> str | None:
        """The id of what an earlier request with this Idempotency-Key made."""
        query = f"SELECT id, fingerprint FROM {table} WHERE idempotency_key = ?"
        if not (row := self.reader.execute(query, [key]).fetchone()):
            return None
        if row[1] != fingerprint:
            raise InputError(
                "was used for another request; give each new request a new key", "Idempotency-Key"
            )
        return str(row[0])

    def page(self, table: Literal["plans", "runs"], limit: int, cursor: str) -> str:
        """Newest first, as JSON. A cursor is a position, so a page costs the same wherever it is."""
        source = f"{table} INDEXED BY listed_{table}"
        query = f"SELECT position, summary FROM {source} WHERE position < ? ORDER BY position DESC LIMIT ?"
        rows = self.reader.execute(query, [int(cursor or 2**63 - 1), limit + 1]).fetchall()
        following = f'"{rows[limit - 1][0]}"' if len(rows) > limit else "null"
        return f'{{"items":[{",".join(summary for _, summary in rows[:limit])}],"next_cursor":{following}}}'


@contextmanager
def open_database(folder: Path) -> Iterator[Database]:
    with opened(folder) as (reader, writer), ThreadPoolExecutor(1, "store") as thread:
        yield Database(reader, writer, thread)
