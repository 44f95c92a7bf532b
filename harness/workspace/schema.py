"""The workspace's database. Its format version is the number of migrations applied."""

import sqlite3
from pathlib import Path

from harness.errors import InputError

# Append only: a released step is never edited.
MIGRATIONS = (
    """
    CREATE TABLE facts (key TEXT PRIMARY KEY, value TEXT NOT NULL);
    CREATE TABLE nodes (id TEXT PRIMARY KEY, kind TEXT NOT NULL, data TEXT NOT NULL);
    CREATE TABLE edges (
        source TEXT NOT NULL REFERENCES nodes,
        relation TEXT NOT NULL,
        target TEXT NOT NULL REFERENCES nodes,
        data TEXT NOT NULL,
        PRIMARY KEY (source, relation, target)
    );
    CREATE INDEX edges_by_target ON edges (target, relation);
    """,
    """
    CREATE TABLE IF NOT EXISTS tasks (
        project TEXT NOT NULL,
        name TEXT NOT NULL,
        role TEXT NOT NULL,
        parent TEXT,
        after TEXT NOT NULL,
        payload TEXT NOT NULL,
        worker TEXT,
        expires REAL NOT NULL DEFAULT 0,
        claims INTEGER NOT NULL DEFAULT 0,
        seconds REAL NOT NULL DEFAULT 0,
        result TEXT,
        PRIMARY KEY (project, name)
    );
    CREATE INDEX IF NOT EXISTS open_tasks ON tasks (project) WHERE result IS NULL;
    """,
)
_BUSY_SECONDS = 60


def connect(path: Path) -> sqlite3.Connection:
    """Opens the database, creating it or bringing it up to date."""
    database = sqlite3.connect(path, timeout=_BUSY_SECONDS)
    (version,) = database.execute("PRAGMA user_version").fetchone()
    if version > len(MIGRATIONS):
        database.close()
        raise InputError(
            f"The workspace {path.parent} has format version {version}, and this harness reads up to "
            f"{len(MIGRATIONS)}. Upgrade harness, or name another --workspace."
        )
    for number, script in enumerate(MIGRATIONS[version:], version + 1):
        database.executescript(f"BEGIN IMMEDIATE; {script} PRAGMA user_version = {number}; COMMIT;")
    database.execute("PRAGMA foreign_keys = ON")
    return database
