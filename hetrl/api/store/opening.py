"""Opens a data folder: for one service alone, and only if its database is one that this release knows."""

import fcntl
import os
import sqlite3
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path

from hetrl.api.store.migrations import APPLICATION_ID, MIGRATIONS
from hetrl.errors import InputError

DATABASE_FILE = "hetrl.db"
_JOURNAL_BYTES = 16 * 2**20  # kept after a large plan has passed through


@contextmanager
def opened(folder: Path) -> Iterator[tuple[sqlite3.Connection, sqlite3.Connection]]:
    """A connection that reads and one that writes, at the latest version."""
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
        yield reader, writer


def _lock(folder: Path, stack: ExitStack) -> None:
    """Two services would each take up the other's jobs."""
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
