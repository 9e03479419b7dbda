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
    """
    CREATE TEMPORARY VIEW documents AS SELECT id, CAST(document AS TEXT) AS plan FROM plans;
    UPDATE plans SET summary = (
        SELECT json_set(
            summary,
            '$.name', upper(json_extract(summary, '$.algorithm')) || ' on '
                || json_extract(summary, '$.actor'),
            '$.gpus_used', (SELECT count(*) FROM json_each(plan, '$.estimate.peak_memory_gib')),
            '$.objective', coalesce(json_extract(plan, '$.search.objective'), 'time'),
            '$.price_per_step', json_extract(plan, '$.estimate.price_per_step')
        ) FROM documents WHERE documents.id = plans.id
    );

    ALTER TABLE jobs RENAME comparison TO result;
    ALTER TABLE jobs ADD about_plan_id TEXT;
    CREATE INDEX listed_jobs ON jobs (position, summary);
    CREATE INDEX jobs_about ON jobs (about_plan_id, position) WHERE about_plan_id IS NOT NULL;

    ALTER TABLE runs ADD turn INTEGER NOT NULL DEFAULT 0;
    ALTER TABLE runs ADD gpus TEXT NOT NULL DEFAULT '[]';
    ALTER TABLE runs ADD plan BLOB;
    UPDATE runs SET plan = (SELECT document FROM plans WHERE id = json_extract(runs.summary, '$.plan_id'));
    UPDATE runs SET summary = json_set(
        summary,
        '$.reachable', json('true'),
        '$.predicted_step_seconds', json_extract(CAST(plan AS TEXT), '$.estimate.step_seconds'),
        '$.replans', json('[]'),
        '$.model', CASE json_extract(summary, '$.state')
            WHEN 'succeeded' THEN json_extract(summary, '$.folder') || '/model' END
    );
    UPDATE runs SET gpus = (
        SELECT json_group_array(key) FROM json_each(CAST(plan AS TEXT), '$.estimate.peak_memory_gib')
    ) WHERE package IS NULL;
    DROP VIEW documents;
    """,
]
