"""The ledger's SQLite file: made whole or not at all, checked on every use, never repaired."""

import os
import sqlite3
from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path

from flower_secure.errors import FileError, Refusal
from flower_secure.files import check_format, clear_drafts, create_atomically
from flower_secure.privacy import ledger_schema

_LOCK_WAIT_SECONDS = 60
_FAULTS_OF_ACCESS = {
    sqlite3.SQLITE_BUSY,
    sqlite3.SQLITE_CANTOPEN,
    sqlite3.SQLITE_FULL,
    sqlite3.SQLITE_IOERR,
    sqlite3.SQLITE_PERM,
    sqlite3.SQLITE_READONLY,
}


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
            if _verify(path, database) < ledger_schema.FORMAT:
                ledger_schema.migrate(database, exact_since=ledger_schema.now())
            yield database
            _seal(database)
            database.execute("COMMIT")


@contextmanager
def reading(path: Path) -> Iterator[sqlite3.Connection]:
    """Give one consistent view of a ledger that exists, in the newest format."""
    with _as_refusals(path), closing(_connect(path)) as database:
        database.execute("BEGIN")
        if _verify(path, database) == ledger_schema.FORMAT:
            yield database
            return
        # Only a write may change the file, so a reader migrates a copy.
        with closing(sqlite3.connect(":memory:", isolation_level=None)) as copy:
            database.backup(copy)
            ledger_schema.migrate(copy, exact_since=None)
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
        ledger_schema.create(database)
        _seal(database)
        create_atomically(path, database.serialize(), 0o600)


def _verify(path: Path, database: sqlite3.Connection) -> int:
    """Refuse a file that is not a whole ledger, and give its format."""
    if database.execute("PRAGMA application_id").fetchone() != (ledger_schema.APPLICATION_ID,):
        raise damaged(path, "it is empty, or another kind of file")
    (version,) = database.execute("PRAGMA user_version").fetchone()
    try:
        check_format(path, "ledger", version, ledger_schema.FORMAT)
    except FileError as error:
        raise Refusal("ledger-format", str(error)) from None
    # Table by table, since a check of the whole file would read every kept value.
    for table in ("sqlite_master", "seal", *ledger_schema.SEALED[version]):
        if database.execute(f"PRAGMA quick_check({table})").fetchall() != [("ok",)]:
            raise damaged(path, "its pages are inconsistent")
    # SQLite checks its structure only: it would not notice a flipped bit in a number.
    digest = ledger_schema.digest(database, version)
    if database.execute("SELECT digest FROM seal").fetchall() != [(digest,)]:
        raise damaged(path, "its content does not match its digest")
    return int(version)


def _seal(database: sqlite3.Connection) -> None:
    digest = ledger_schema.digest(database, ledger_schema.FORMAT)
    database.execute("UPDATE seal SET digest = ?", [digest])
