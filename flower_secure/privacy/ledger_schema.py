"""The ledger's tables in each format, and the digest that seals them."""

import hashlib
import secrets
import sqlite3
from datetime import UTC, datetime

FORMAT = 2
APPLICATION_ID = int.from_bytes(b"FSlg")

# Run ids are text, because SQLite's integers end at 2^63.
_FORMAT_1 = (
    f"PRAGMA application_id = {APPLICATION_ID}",
    "CREATE TABLE datasets (name TEXT PRIMARY KEY, unit TEXT NOT NULL, cap REAL NOT NULL, "
    "delta REAL NOT NULL) WITHOUT ROWID",
    "CREATE TABLE events (id INTEGER PRIMARY KEY, dataset TEXT NOT NULL, run TEXT NOT NULL, "
    "mode TEXT NOT NULL, time TEXT NOT NULL, noise_multiplier REAL NOT NULL, "
    "sample_rate REAL NOT NULL, steps INTEGER NOT NULL)",
    "CREATE TABLE runs (dataset TEXT, run TEXT, progress TEXT NOT NULL, "
    "PRIMARY KEY (dataset, run)) WITHOUT ROWID",
    "CREATE TABLE patients (dataset TEXT, tag BLOB, rounds INTEGER NOT NULL, "
    "PRIMARY KEY (dataset, tag)) WITHOUT ROWID",
    "CREATE TABLE tag_key (key BLOB NOT NULL)",
    "CREATE TABLE seal (digest BLOB NOT NULL)",
    "INSERT INTO seal VALUES (x'')",
)
# NULL in colluders or has_ids means that it is not known.
_TO_FORMAT_2 = (
    "ALTER TABLE events ADD COLUMN purpose TEXT NOT NULL DEFAULT 'train'",
    "ALTER TABLE events ADD COLUMN colluders INTEGER",
    "ALTER TABLE events ADD COLUMN has_ids INTEGER",
    "CREATE TABLE exact (id INTEGER PRIMARY KEY, dataset TEXT NOT NULL, run TEXT NOT NULL, "
    "kind TEXT NOT NULL, names TEXT NOT NULL, times INTEGER NOT NULL, first_time TEXT NOT NULL, "
    "last_time TEXT NOT NULL, UNIQUE (dataset, run, kind, names))",
    "CREATE TABLE exact_since (time TEXT)",
    "CREATE TABLE kept (dataset TEXT, key TEXT, digest BLOB NOT NULL, "
    "PRIMARY KEY (dataset, key)) WITHOUT ROWID",
    "CREATE TABLE kept_values (dataset TEXT, key TEXT, value BLOB NOT NULL, "
    "PRIMARY KEY (dataset, key))",
    "PRAGMA user_version = 2",
)
# Each sealed table, with the order in which its rows are hashed. kept_values is too large to read
# at every use, so kept holds a digest of each value.
_SEALED_1 = {
    "datasets": "name",
    "events": "id",
    "runs": "dataset, run",
    "patients": "dataset, tag",
    "tag_key": "key",
}
SEALED = {
    1: _SEALED_1,
    2: _SEALED_1 | {"exact": "id", "exact_since": "time", "kept": "dataset, key"},
}


def create(database: sqlite3.Connection) -> None:
    """Make the tables of a new ledger, by the same steps that an old one has been through."""
    for statement in _FORMAT_1:
        database.execute(statement)
    database.execute("INSERT INTO tag_key VALUES (?)", [secrets.token_bytes(32)])
    migrate(database, exact_since=now())


def migrate(database: sqlite3.Connection, *, exact_since: str | None) -> None:
    """Turn format 1 into format 2, within the caller's transaction."""
    # Not executescript, which would commit first.
    for statement in _TO_FORMAT_2:
        database.execute(statement)
    database.execute("INSERT INTO exact_since VALUES (?)", [exact_since])


def digest(database: sqlite3.Connection, version: int) -> bytes:
    """Hash the content of a ledger of the given format."""
    content = hashlib.sha256()
    for table, order in SEALED[version].items():
        rows = database.execute(f"SELECT * FROM {table} ORDER BY {order}").fetchall()
        content.update(ascii(rows).encode())
    return content.digest()


def now() -> str:
    """Give the time as a ledger stores it."""
    return datetime.now(UTC).isoformat(" ", "seconds")
