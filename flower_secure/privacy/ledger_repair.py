"""Brings a ledger that was restored, damaged or lost up to all that its data may have spent."""

import os
import sqlite3
from collections import Counter, defaultdict
from collections.abc import Sequence

from flower_secure.errors import Refusal
from flower_secure.files import set_aside, write_atomically
from flower_secure.privacy import ledger_file
from flower_secure.privacy.account import TRAIN
from flower_secure.privacy.accounting import GaussianEvent, shortfall
from flower_secure.privacy.ledger import ADD_EVENT, Ledger, LedgerAccount, assume
from flower_secure.privacy.witness import (
    Entry,
    Position,
    entries_of,
    read_lines,
    witness_file,
    write_line,
)

_ADD_EXACT = (
    "INSERT INTO exact VALUES (NULL, ?, ?, ?, ?, ?, ?, ?) ON CONFLICT (dataset, run, kind, names) "
    "DO UPDATE SET times = excluded.times, last_time = excluded.last_time "
    "WHERE excluded.times > times"
)


class LedgerRepair:
    """What a witness knows of one file's data sets."""

    def __init__(self, ledgers: Sequence[Ledger]) -> None:
        assert ledgers[0].witness is not None
        self._ledgers, self._path = ledgers, ledgers[0].path
        self._witness = path = witness_file(ledgers[0].witness, self._path)
        lines = list(read_lines(path, path.read_bytes())) if path.exists() else []
        self._entries: dict[str, set[Entry]] = defaultdict(set)
        self._paid: dict[Entry, set[int]] = defaultdict(set)
        for _, line in lines:
            for kind, *row in line.get("entries", ()):
                self._entries[kind].add(tuple(row))
            if "approval" in line:
                self._paid[tuple(line["approval"])].update(line["paid"])
        spends = max((position.spends for position, _ in lines), default=0)
        has_entries = "entries" in lines[-1][1] if lines else path.exists()
        self.is_complete = has_entries and len(self._entries["events"]) == spends
        """Whether the witness holds every spend that it has counted."""

    def carry_out(self, *, whole_cap: bool) -> None:
        """Put back what was lost, charge its approvals in full, and close every earlier run."""
        self._set_aside_if_damaged()
        with ledger_file.writing(self._path, create=True) as database:
            self._put_back(database)
            for ledger in self._ledgers:
                (account := LedgerAccount(ledger, database)).open()
                if whole_cap:
                    account.assume_whole_cap()
            own = {entry[1:] for entry in entries_of(database) if entry[0] == "claims"}
            # Its noised answers may be lost, and fresh ones would average the noise away.
            for dataset, key in own | self._entries["claims"]:
                self._account(database, dataset).keep(key, b"closed")
            line = write_line(Position.of(database), {"entries": entries_of(database)})
        write_atomically(self._witness, line, 0o600)

    def _put_back(self, database: sqlite3.Connection) -> None:
        known = self._entries
        lost = sorted(known["events"] - {*database.execute("SELECT * FROM events")}, key=_id)
        database.executemany("INSERT OR IGNORE INTO datasets VALUES (?,?,?,?)", known["datasets"])
        database.executemany(ADD_EVENT, [row[1:] for row in lost])
        database.executemany(_ADD_EXACT, [row[1:] for row in sorted(known["exact"])])
        for dataset, key in known["jobs"]:
            self._account(database, dataset).keep(key, b"")
        # The witness holds nothing of a patient, so anyone may have been in each lost round.
        trained = (row[1] for row in lost if row[8] == TRAIN and row[10] != 0)
        for dataset, rounds in Counter(trained).items():
            self._account(database, dataset).assume_rounds(rounds)
        for (_, _, epsilon, delta), paid in self._paid.items():
            if last := next((row for row in reversed(lost) if _id(row) in paid), None):
                spent = [GaussianEvent(*row[5:8]) for row in known["events"] if _id(row) in paid]
                assume(database, last[1:4], last[9:], shortfall(spent, epsilon, delta))

    def _account(self, database: sqlite3.Connection, dataset: str) -> LedgerAccount:
        return LedgerAccount(Ledger(self._path, dataset, 1), database)

    def _set_aside_if_damaged(self) -> None:
        try:
            if os.path.lexists(self._path):
                self._ledgers[0].events()
        except Refusal as refusal:
            if refusal.code != "ledger-damaged":
                raise
            set_aside(self._path)
        if not os.path.lexists(self._path):
            set_aside(self._path.with_name(f"{self._path.name}-journal"))


def _id(event: Entry) -> int:
    return int(event[0])
