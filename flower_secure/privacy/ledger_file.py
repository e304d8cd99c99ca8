"""The ledger's SQLite file: made whole or not at all, and checked on every use."""

import hashlib
import os
import re
import secrets
import sqlite3
import unicodedata
from collections.abc import Iterator
from contextlib import closing, contextmanager
from datetime import UTC, datetime
from pathlib import Path

from flower_secure.errors import FileError, Refusal
from flower_secure.files import check_format, clear_drafts, create_atomically

_LOCK_WAIT_SECONDS = 60
_FAULTS_OF_ACCESS = {
    sqlite3.SQLITE_BUSY,
    sqlite3.SQLITE_CANTOPEN,
    sqlite3.SQLITE_FULL,
    sqlite3.SQLITE_IOERR,
    sqlite3.SQLITE_PERM,
    sqlite3.SQLITE_READONLY,
}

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

# Unicode's default-ignorable characters outside the categories Cc and Cf, and the blank of Braille.
_UNSEEN = re.compile(
    "[\u034f\u115f\u1160\u17b4\u17b5\u180b-\u180f\u2800\u3164\ufe00-\ufe0f\uffa0"
    "\U000e0100-\U000e01ef]"
)


@contextmanager
def writing(path: Path, *, create: bool) -> Iterator[sqlite3.Connection]:
    """Lock out other writers. The block's work is on disk when it ends, or undone if it raises."""
    with _as_refusals(path):
        if not os.path.lexists(path):
            if not create:
                raise damaged(path, "it is gone")
            _create(path)
        clear_drafts(path.parent)
        # The system would let root write in spite of the file's mode.
        if not path.stat().st_mode & 0o222:
            raise _unusable(path, "it is read-only")
        with closing(_connect(path)) as database:
            database.execute("BEGIN IMMEDIATE")
            if _verify(path, database) < FORMAT:
                migrate(database, exact_since=now())
            yield database
            _seal(database)
            database.execute("COMMIT")


@contextmanager
def reading(path: Path) -> Iterator[sqlite3.Connection]:
    """Give one consistent view of a ledger that exists, in the newest format."""
    with _as_refusals(path), closing(_connect(path)) as database:
        database.execute("BEGIN")
        if _verify(path, database) == FORMAT:
            yield database
            return
        # Only a write may change the file, so a reader migrates a copy.
        with closing(sqlite3.connect(":memory:", isolation_level=None)) as copy:
            database.backup(copy)
            migrate(copy, exact_since=None)
            yield copy


def damaged(path: Path, reason: str) -> Refusal:
    """Make the refusal for a ledger that may show less than was spent."""
    return Refusal(
        "ledger-damaged",
        f"the ledger {path} is damaged ({reason}): restore a copy that holds every spend",
    )


def _unusable(path: Path, reason: str) -> Refusal:
    return Refusal(
        "ledger-unwritable",
        f"the ledger {path} cannot be used ({reason}): "
        "the file and its folder must be writable, on a local disk with room",
    )


@contextmanager
def _as_refusals(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise _unusable(path, str(error.strerror)) from None
    except (sqlite3.Error, UnicodeDecodeError) as error:
        if getattr(error, "sqlite_errorcode", 0) & 0xFF in _FAULTS_OF_ACCESS:
            raise _unusable(path, str(error)) from None
        # The error's text may quote the file's content.
        raise damaged(path, "SQLite cannot read it") from None


def _connect(path: Path) -> sqlite3.Connection:
    # mode=rw never creates a file. Even a reader may have to undo a killed writer's half commit.
    database = sqlite3.connect(
        f"{path.absolute().as_uri()}?mode=rw",
        uri=True,
        timeout=_LOCK_WAIT_SECONDS,
        isolation_level=None,
    )
    try:
        # Removing the journal is the commit, and only EXTRA waits for that to reach the disk.
        database.execute("PRAGMA synchronous = EXTRA")
        database.execute("PRAGMA fullfsync = ON")
    except BaseException:
        database.close()
        raise
    return database


def _create(path: Path) -> None:
    """Link a finished file into place, so that an empty or partial one always means damage."""
    # The folder is not made: a volume that failed to mount must not yield a fresh budget.
    with closing(sqlite3.connect(":memory:", isolation_level=None)) as database:
        _create_tables(database)
        _seal(database)
        create_atomically(path, database.serialize(), 0o600)


def _verify(path: Path, database: sqlite3.Connection) -> int:
    """Refuse a file that is not a whole ledger, and give its format."""
    if database.execute("PRAGMA application_id").fetchone() != (APPLICATION_ID,):
        raise damaged(path, "it is empty, or another kind of file")
    (version,) = database.execute("PRAGMA user_version").fetchone()
    try:
        check_format(path, "ledger", version, FORMAT)
    except FileError as error:
        raise Refusal("ledger-format", str(error)) from None
    # Table by table, since a check of the whole file would read every kept value.
    for table in ("sqlite_master", "seal", *SEALED[version]):
        if database.execute(f"PRAGMA quick_check({table})").fetchall() != [("ok",)]:
            raise damaged(path, "its pages are inconsistent")
    # SQLite checks its structure only: it would not notice a flipped bit in a number.
    digest = content_digest(database, version)
    if database.execute("SELECT digest FROM seal").fetchall() != [(digest,)]:
        raise damaged(path, "its content does not match its digest")
    return int(version)


def _seal(database: sqlite3.Connection) -> None:
    digest = content_digest(database, FORMAT)
    database.execute("UPDATE seal SET digest = ?", [digest])


def _create_tables(database: sqlite3.Connection) -> None:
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


def content_digest(database: sqlite3.Connection, version: int) -> bytes:
    """Hash the content of a ledger of the given format."""
    content = hashlib.sha256()
    for table, order in SEALED[version].items():
        rows = database.execute(f"SELECT * FROM {table} ORDER BY {order}").fetchall()
        content.update(ascii(rows).encode())
    return content.digest()


def now() -> str:
    """Give the time as a ledger stores it."""
    return datetime.now(UTC).isoformat(" ", "seconds")


def folded(name: str) -> str:
    """Spell a name without its case, its Unicode form, and whatever in it does not show."""
    if not (name.isascii() and name.isprintable()):
        name = "".join(
            character
            for character in _UNSEEN.sub("", name)
            if character.isspace() or unicodedata.category(character) not in ("Cc", "Cf")
        )
    # Folding the case can undo the form, and the other way round.
    name = unicodedata.normalize("NFKD", unicodedata.normalize("NFKD", name).casefold())
    return " ".join(name.casefold().split())


def spellings(database: sqlite3.Connection, dataset: str) -> list[str]:
    """List the names under which a ledger holds a data set, or else just the one that is given."""
    names = database.execute(
        "SELECT name FROM datasets UNION SELECT dataset FROM runs "
        "UNION SELECT dataset FROM patients UNION SELECT dataset FROM kept ORDER BY 1"
    )
    wanted = folded(dataset)
    return [name for (name,) in names if folded(name) == wanted] or [dataset]


def among(names: list[str]) -> str:
    """Give the SQL that compares a column with these names, which go in as parameters."""
    return f"IN ({', '.join('?' * len(names))})"
