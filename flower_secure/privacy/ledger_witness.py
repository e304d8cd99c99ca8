"""How far a ledger has come, noted outside it, so that a deleted or older file is noticed."""

import hashlib
import json
import os
import sqlite3
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO, NamedTuple

from flower_secure.errors import Refusal
from flower_secure.files import check_format

FORMAT = 1
# Processes may note their positions out of turn, so the furthest of the last lines counts.
_TAIL_BYTES = 4096


class Position(NamedTuple):
    """A ledger's numbers of spends and of exact figures, and a digest of those spends."""

    spends: int
    exact: int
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
        # The key tells apart two files with the same spends.
        (key,) = database.execute("SELECT key FROM tag_key").fetchone()
        return cls(len(rows), exact, hashlib.sha256(ascii([key, rows]).encode()).hexdigest())


class Witness:
    """An open witness file. A position is noted after its commit, so never ahead of the ledger."""

    def __init__(self, ledger: Path, path: Path, file: BinaryIO) -> None:
        self._ledger, self._path, self._file = ledger, path, file
        file.seek(max(0, file.seek(0, os.SEEK_END) - _TAIL_BYTES))
        self._seen = max(self._positions(file.read()), default=None)

    def require_file(self) -> None:
        """Refuse to begin a ledger where there has been one."""
        if self._seen is not None and not os.path.lexists(self._ledger):
            raise self._refusal("it is gone")

    def require_reached(self, database: sqlite3.Connection) -> None:
        """Refuse a ledger that lacks an entry which it once had."""
        if (seen := self._seen) is not None:
            found = Position.of(database, seen.spends)
            if found.digest != seen.digest or found.exact < seen.exact:
                raise self._refusal("it is an older copy, or another ledger")

    def note(self, position: Position) -> None:
        """Add a line, if the ledger has moved."""
        if position != self._seen and (position.spends or position.exact):
            # The break comes first, so that a line that a crash cut short spoils no other.
            line = "\n" + json.dumps({"format": FORMAT, **position._asdict()})
            with _as_refusal(self._path):
                self._file.write(line.encode())
                os.fsync(self._file.fileno())

    def _positions(self, tail: bytes) -> Iterator[Position]:
        for line in tail.splitlines():
            with suppress(ValueError, TypeError, KeyError):
                fields = json.loads(line)
                check_format(self._path, "witness", fields["format"], FORMAT)
                yield Position(int(fields["spends"]), int(fields["exact"]), str(fields["digest"]))

    def _refusal(self, reason: str) -> Refusal:
        return Refusal(
            "ledger-damaged",
            f"the ledger {self._ledger} is behind its witness ({reason}): restore a copy that "
            f"holds every spend, or remove {self._path} to go on without those that are lost",
        )


def witness_file(folder: Path, ledger: Path) -> Path:
    """Name a ledger's witness after its path, so that many ledgers can share the folder."""
    return (
        folder / f"{hashlib.sha256(os.fsencode(os.path.normpath(ledger))).hexdigest()[:16]}.witness"
    )


@contextmanager
def witnessing(folder: Path, ledger: Path) -> Iterator[Witness]:
    """Open the witness before anything is spent, since it may turn out to be unwritable."""
    path = witness_file(folder, ledger)
    with _as_refusal(path):
        folder.mkdir(parents=True, exist_ok=True)
        descriptor = os.open(path, os.O_RDWR | os.O_CREAT | os.O_APPEND, 0o600)
    with open(descriptor, "a+b", buffering=0) as file:
        yield Witness(ledger, path, file)


@contextmanager
def _as_refusal(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        detail = f"the ledger's witness {path} cannot be written: {error.strerror}"
        raise Refusal("ledger-unwritable", detail) from None
