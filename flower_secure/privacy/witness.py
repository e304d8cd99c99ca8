"""A ledger's witness: a file elsewhere, with a line for each write, so that a restore is noticed.

A line holds how far the ledger has come, and the entries that it has gained since the line before.
"""

import hashlib
import json
import os
import sqlite3
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

from flower_secure.errors import Refusal
from flower_secure.files import check_format, create_atomically, make_folder, sync_folder
from flower_secure.privacy.account import Allowance

FORMAT = 1
SUFFIX = ".witness"
CHANGES = "changes"
"""The key under which a ledger counts the changes of its kept values."""
# Processes may note their positions out of turn, so the furthest of the last lines counts.
_TAIL_BYTES = 16_384

# Nothing here comes from a patient. A claim binds a run or an execution to its rows.
_ENTRIES = (
    "SELECT 'datasets', * FROM datasets",
    "SELECT 'events', * FROM events",
    "SELECT 'exact', * FROM exact",
    "SELECT 'claims', dataset, key FROM kept "
    "WHERE key GLOB 'run/*/data' OR key GLOB 'execution/*/data'",
    "SELECT 'jobs', dataset, key FROM kept WHERE key GLOB 'job/*'",
)

Entry = tuple[Any, ...]
"""A row of the ledger, after the name of its kind."""
Line = dict[str, Any]


class Position(NamedTuple):
    """A ledger's numbers of spends, exact figures and `CHANGES`, and a digest of those spends.

    An answer or a claim can be kept with no new spend, and must not be forgotten either.
    """

    spends: int
    exact: int
    changes: int
    digest: str

    @classmethod
    def of(cls, database: sqlite3.Connection, spends: int = -1) -> "Position":
        """Read a ledger's position: with all of its spends, or with only the first so many."""
        rows = database.execute(
            "SELECT dataset, run, time, noise_multiplier, sample_rate, steps FROM events "
            "ORDER BY id LIMIT ?",
            [spends],
        ).fetchall()
        (exact,) = database.execute("SELECT coalesce(sum(times), 0) FROM exact").fetchone()
        (changes,) = database.execute(
            "SELECT coalesce(sum(CAST(value AS INTEGER)), 0) FROM kept_values WHERE key = ?",
            [CHANGES],
        ).fetchone()
        # The key tells apart two files with the same spends.
        (key,) = database.execute("SELECT key FROM tag_key").fetchone()
        digest = hashlib.sha256(ascii([key, rows]).encode()).hexdigest()
        return cls(len(rows), exact, changes, digest)


class Witness:
    """An open witness file. A line is noted after its commit, so never ahead of the ledger."""

    def __init__(self, ledger: Path, path: Path, file: BinaryIO) -> None:
        self._ledger, self._path, self._file = ledger, path, file
        file.seek(max(0, file.seek(0, os.SEEK_END) - _TAIL_BYTES))
        if not (last := list(read_lines(path, file.read()))):
            file.seek(0)
            last = list(read_lines(path, file.read()))
        self._seen = max((position for position, _ in last), default=None)
        # Release 0.1.0 noted positions only.
        self._is_complete = bool(last) and "entries" in last[-1][1]
        self._before: list[Entry] = []

    def require_file(self) -> None:
        """Refuse to begin a ledger where there has been one."""
        if self._seen is not None and not os.path.lexists(self._ledger):
            raise self._refusal("it is gone")

    def begin(self, database: sqlite3.Connection) -> None:
        """Refuse a ledger that lacks an entry which it once had."""
        if (seen := self._seen) is not None:
            found = Position.of(database, seen.spends)
            is_behind = found.exact < seen.exact or found.changes < seen.changes
            if is_behind or found.digest != seen.digest:
                raise self._refusal("it is an older copy, or another ledger")
            self._is_complete &= Position.of(database) == seen
        self._before = entries_of(database)

    def line(self, database: sqlite3.Connection, dataset: str, approval: Allowance | None) -> bytes:
        """Write what the ledger has gained. A witness that may lack an entry is given them all."""
        position = Position.of(database)
        if (self._is_complete and position == self._seen) or not any(position[:2]):
            return b""
        entries, before = entries_of(database), set(self._before)
        gained = [entry for entry in entries if entry not in before]
        fields: Line = {"entries": gained if self._is_complete else entries}
        if approval is not None:
            terms = [approval.name, dataset, approval.epsilon, approval.delta]
            fields |= {"approval": terms, "paid": [e[1] for e in gained if e[0] == "events"]}
        return write_line(position, fields)

    def note(self, line: bytes) -> None:
        """Put a line on the disk."""
        if line:
            with _as_refusal(self._path):
                while line:
                    line = line[self._file.write(line) :]
                os.fsync(self._file.fileno())
                if self._seen is None:
                    sync_folder(self._path.parent)

    def _refusal(self, reason: str) -> Refusal:
        return Refusal(
            "ledger-damaged",
            f"the ledger {self._ledger} is behind its witness ({reason}): in a consortium, run "
            "`flower-secure site repair`. Elsewhere restore a copy that holds every spend, or "
            f"remove {self._path} to go on without those that are lost",
        )


def entries_of(database: sqlite3.Connection) -> list[Entry]:
    """List all that a witness keeps of a ledger."""
    return [row for query in _ENTRIES for row in database.execute(query)]


def write_line(position: Position, fields: Line) -> bytes:
    """Write a line. The break comes first, so that one that a crash cut short spoils no other."""
    return b"\n" + json.dumps({"format": FORMAT, **position._asdict(), **fields}).encode()


def read_lines(path: Path, content: bytes) -> Iterator[tuple[Position, Line]]:
    """Read the whole lines in part of a witness."""
    for text in content.splitlines():
        with suppress(ValueError, TypeError, KeyError):
            line = json.loads(text)
            check_format(path, "witness", line["format"], FORMAT)
            counts = int(line["spends"]), int(line["exact"]), int(line.get("changes", 0))
            yield Position(*counts, str(line["digest"])), line


def witness_file(place: Path, ledger: Path) -> Path:
    """Name a ledger's witness. In a folder it is named after the ledger's path."""
    if place.suffix == SUFFIX and not place.is_dir():
        return place
    name = hashlib.sha256(os.fsencode(os.path.normpath(ledger))).hexdigest()[:16]
    return place / f"{name}{SUFFIX}"


@contextmanager
def witnessing(place: Path, ledger: Path) -> Iterator[Witness]:
    """Open the witness before anything is spent, since it may turn out to be unwritable."""
    path = witness_file(place, ledger)
    with _as_refusal(path):
        make_folder(path.parent)
        descriptor = os.open(path, os.O_RDWR | os.O_CREAT | os.O_APPEND, 0o600)
    with open(descriptor, "a+b", buffering=0) as file:
        yield Witness(ledger, path, file)


def carry_over(earlier: Path, place: Path, ledger: Path) -> Path:
    """Move a witness from where release 0.1.0 kept it, if it is there, and return its place."""
    old, new = witness_file(earlier, ledger), witness_file(place, ledger)
    if old != new and old.exists():
        with _as_refusal(new):
            make_folder(new.parent)
            with suppress(FileNotFoundError):  # Another process has moved it.
                create_atomically(new, old.read_bytes(), 0o600)
                old.unlink()
    return place


@contextmanager
def _as_refusal(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        detail = f"the ledger's witness {path} cannot be written: {error.strerror}"
        raise Refusal("ledger-unwritable", detail) from None
