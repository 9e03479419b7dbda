"""The database's versions. Entry n takes it from version n to n + 1, and is never changed once released."""

APPLICATION_ID = 0x4865524C  # "HeRL", so that another program's database is not taken for ours

# In each table the large columns come last, so that reading the others does not touch their pages.
# They still leave about one row to a page, so listings read the `listed_` indexes instead.
MIGRATIONS = [
    """
    CREATE TABLE plans (
        position INTEGER PRIMARY KEY AUTOINCREMENT,
        id TEXT NOT NULL UNIQUE,
        summary TEXT NOT NULL,
        document BLOB NOT NULL
    );
    CREATE INDEX listed_plans ON plans (position, summary);
    CREATE TABLE jobs (
        position INTEGER PRIMARY KEY,
        id TEXT NOT NULL UNIQUE,
        idempotency_key TEXT UNIQUE,
        fingerprint TEXT NOT NULL,
        finished INTEGER NOT NULL DEFAULT 0,
        seconds REAL NOT NULL,
        summary TEXT NOT NULL,
        comparison BLOB,
        request BLOB
    );
    CREATE INDEX unfinished_jobs ON jobs (position) WHERE NOT finished;
    CREATE TABLE runs (
        position INTEGER PRIMARY KEY AUTOINCREMENT,
        id TEXT NOT NULL UNIQUE,
        idempotency_key TEXT UNIQUE,
        fingerprint TEXT NOT NULL,
        finished INTEGER NOT NULL DEFAULT 0,
        summary TEXT NOT NULL,
        read_characters INTEGER NOT NULL DEFAULT 0,
        logs TEXT NOT NULL DEFAULT '',
        entrypoint TEXT NOT NULL,
        package BLOB
    );
    CREATE INDEX unfinished_runs ON runs (position) WHERE NOT finished;
    CREATE INDEX listed_runs ON runs (position, summary);
    CREATE TABLE run_steps (
        run_id TEXT NOT NULL,
        step INTEGER NOT NULL,
        record TEXT NOT NULL,
        PRIMARY KEY (run_id, step)
    ) WITHOUT ROWID;
    """,
]
