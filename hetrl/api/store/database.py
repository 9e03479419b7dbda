"""The SQLite database: opening it for one service alone, migrating it, and writing to it."""

import asyncio
import fcntl
import logging
import os
import sqlite3
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path
from typing import TypeVar, TypeVarTuple

from hetrl.api.logs import log
from hetrl.api.problems import ApiError
from hetrl.api.store.migrations import APPLICATION_ID, MIGRATIONS
from hetrl.errors import InputError

DATABASE_FILE = "hetrl.db"

_JOURNAL_BYTES = 16 * 2**20  # kept after a large plan has passed through
_Result = TypeVar("_Result")
_Arguments = TypeVarTuple("_Arguments")
_DISK_ERRORS = (sqlite3.SQLITE_FULL, sqlite3.SQLITE_IOERR, sqlite3.SQLITE_CANTOPEN, sqlite3.SQLITE_READONLY)


class DiskFullError(ApiError):
    def __init__(self, cause: sqlite3.Error) -> None:
        detail = (
            f"the service cannot write to its disk ({cause}); free some space there. All that it had is kept"
        )
        super().__init__(507, detail, type="urn:hetrl:disk-full", title="Disk full")


class Database:
    """Reads use an index and run in the event loop. Writes wait for the disk, so one thread does them."""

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
            if error.sqlite_errorcode & 0xFF not in _DISK_ERRORS:
                raise
            log("cannot write to the store", logging.ERROR, reason=str(error))
            raise DiskFullError(error) from None


@contextmanager
def open_database(folder: Path) -> Iterator[Database]:
    """Lock the data folder, and migrate its database to the latest version."""
    path = folder / DATABASE_FILE
    with ExitStack() as stack:
        try:
            _lock(folder, stack)
            version = _version(path)
            writer = stack.enter_context(closing(_connect(path)))
            writer.execute("PRAGMA journal_mode = WAL")
            writer.execute("PRAGMA synchronous = FULL")  # so that an answer outlasts a power cut too
            writer.execute(f"PRAGMA journal_size_limit = {_JOURNAL_BYTES}")
            _migrate(writer, version)
            reader = stack.enter_context(closing(_connect(path)))
            reader.execute("PRAGMA query_only = ON")
        except OSError as error:
            problem = f"cannot hold the service's data ({error.strerror}); name another --data-dir"
            raise InputError(problem, source=str(folder)) from None
        except sqlite3.OperationalError as error:
            problem = f"cannot be opened ({error}); check its permissions, and that its disk has room"
            raise InputError(problem, source=str(path)) from None
        except sqlite3.DatabaseError as error:
            problem = f"cannot be read ({error}); restore it from a copy, or name another --data-dir"
            raise InputError(problem, source=str(path)) from None
        yield Database(reader, writer, stack.enter_context(ThreadPoolExecutor(1, "store")))


def _lock(folder: Path, stack: ExitStack) -> None:
    """Two services would each resume the other's jobs."""
    folder.mkdir(0o700, parents=True, exist_ok=True)
    descriptor = os.open(folder, os.O_RDONLY)
    stack.callback(os.close, descriptor)
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        problem = "is in use by another `hetrl serve`; stop that, or name another --data-dir"
        raise InputError(problem, source=str(folder)) from None


def _version(path: Path) -> int:
    """Read without a write, so that a database that is refused stays as it was."""
    if not path.exists():
        return 0
    has_journal = path.with_name(f"{path.name}-wal").exists()  # which `immutable` would not read
    address = f"{path.absolute().as_uri()}?{'mode=ro' if has_journal else 'immutable=1'}"
    with closing(sqlite3.connect(address, uri=True)) as database:
        queries = ("PRAGMA user_version", "PRAGMA application_id", "SELECT count(*) FROM sqlite_master")
        version, application, tables = (int(database.execute(query).fetchone()[0]) for query in queries)
    if version > len(MIGRATIONS):
        problem = f"version {version} is newer than this HetRL reads ({len(MIGRATIONS)}); upgrade HetRL"
        raise InputError(problem, source=str(path))
    if (tables or version) and (application != APPLICATION_ID or version < 1):
        raise InputError("is not HetRL's database; name another --data-dir", source=str(path))
    return version


def _migrate(writer: sqlite3.Connection, version: int) -> None:
    """In one transaction, so that after a failure the release before still opens it."""
    if scripts := "".join(MIGRATIONS[version:]):
        marks = f"PRAGMA application_id = {APPLICATION_ID}; PRAGMA user_version = {len(MIGRATIONS)};"
        writer.executescript(f"BEGIN IMMEDIATE; {scripts} {marks} COMMIT;")


def _connect(path: Path) -> sqlite3.Connection:
    return sqlite3.connect(path, isolation_level=None, check_same_thread=False)
