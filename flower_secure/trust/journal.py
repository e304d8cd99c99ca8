"""What a site has already done, on disk, so that a restart does not let it do a thing twice."""

import hashlib
import os
import sqlite3
from collections.abc import Iterator, Mapping
from contextlib import closing, contextmanager
from pathlib import Path

from flower_secure.errors import FileError, Refusal
from flower_secure.files import check_format, write_atomically

FORMAT = 1
_LOCK_WAIT_SECONDS = 60

# Positions are text, because SQLite's integers end at 2^63.
_SCHEMA = f"""
PRAGMA user_version = {FORMAT};
CREATE TABLE positions (name TEXT PRIMARY KEY, position TEXT NOT NULL) WITHOUT ROWID;
CREATE TABLE seal (digest BLOB NOT NULL);
"""


def start_journal(path: Path) -> None:
    """Make an empty journal if there is none. A node never does, so that it notices a loss."""
    if os.path.lexists(path):
        return
    with closing(sqlite3.connect(":memory:", isolation_level=None)) as database:
        database.executescript(_SCHEMA)
        database.execute("INSERT INTO seal VALUES (?)", [_digest({})])
        write_atomically(path, database.serialize(), 0o600)


def advance(path: Path, name: str, position: int) -> bool:
    """Durably record a position under a name, unless one as high is there. Tell whether it did."""
    return raise_to(path, {name: position})


def raise_to(path: Path, marks: Mapping[str, int]) -> bool:
    """Do as `advance` for several names at once, and tell whether any has moved."""
    with _locked(path) as database:
        positions = _verified(path, database)
        moved = {name: str(to) for name, to in marks.items() if int(positions.get(name, -1)) < to}
        if moved:
            database.executemany("REPLACE INTO positions VALUES (?, ?)", moved.items())
            database.execute("UPDATE seal SET digest = ?", [_digest(positions | moved)])
            database.execute("COMMIT")
        return bool(moved)


def read_journal(path: Path) -> dict[str, int]:
    """Give the positions, or refuse a journal that is missing or damaged."""
    with _locked(path) as database:
        return {name: int(position) for name, position in _verified(path, database).items()}


@contextmanager
def _locked(path: Path) -> Iterator[sqlite3.Connection]:
    # mode=rw never creates a file.
    address = f"{path.absolute().as_uri()}?mode=rw"
    try:
        with closing(
            sqlite3.connect(address, uri=True, timeout=_LOCK_WAIT_SECONDS, isolation_level=None)
        ) as database:
            # Removing SQLite's own journal is the commit, and only EXTRA waits for that.
            database.execute("PRAGMA synchronous = EXTRA")
            database.execute("PRAGMA fullfsync = ON")
            database.execute("BEGIN IMMEDIATE")
            yield database
    except (sqlite3.Error, UnicodeDecodeError) as error:
        cause = getattr(error, "sqlite_errorname", "unreadable text")
        raise _unusable(f"{path} is missing, damaged or cannot be written ({cause})") from None


def _verified(path: Path, database: sqlite3.Connection) -> dict[str, str]:
    try:
        check_format(path, "journal", database.execute("PRAGMA user_version").fetchone()[0], FORMAT)
    except FileError as error:
        raise _unusable(str(error)) from None
    positions = dict(database.execute("SELECT name, position FROM positions"))
    # SQLite checks its structure only: it would not notice a flipped bit or a lost row.
    if database.execute("SELECT digest FROM seal").fetchall() != [(_digest(positions),)]:
        raise _unusable(f"{path} is damaged: its content does not match its digest")
    return positions


def _digest(positions: dict[str, str]) -> bytes:
    return hashlib.sha256("".join(sorted(map(ascii, positions.items()))).encode()).digest()


def _unusable(detail: str) -> Refusal:
    return Refusal("journal-unusable", detail)
