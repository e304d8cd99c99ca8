"""A site's record of all that a data set has spent, across runs, and the cap that it enforces."""

import hashlib
import hmac
import json
import os
import sqlite3
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from operator import itemgetter
from pathlib import Path
from typing import Any

from flower_secure.errors import Refusal, SettingError
from flower_secure.files import require_writable
from flower_secure.privacy import ledger_file
from flower_secure.privacy.account import Account, Allowance, Events
from flower_secure.privacy.accounting import GaussianEvent, shortfall, spent_epsilon
from flower_secure.privacy.ledger_file import among, damaged, folded, now, spellings
from flower_secure.privacy.ledger_statement import ApprovedJob, Statement, read_statements
from flower_secure.privacy.sum_noise import MODES, UNITS
from flower_secure.privacy.witness import CHANGES, Entry, witnessing
from flower_secure.setting_checks import (
    require_choice,
    require_count,
    require_delta,
    require_positive,
)

EXACT_KINDS = (
    "update",
    "answer",
    "evaluation",
    "changed-update",
    "analysis",
    "clear",
    "refusal",
    "lost",
)

_TAG_BYTES = 16
# Under this tag lie the rounds that any patient may have had, though a restore lost their counts.
_EVERYONE = b""
_COUNTLESS = 2**40

ADD_EVENT = "INSERT INTO events VALUES (NULL, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?)"

VIRTUAL_DATASET = "simulation"
"""The data set in the ledgers of virtual sites, which simulations and rehearsals share."""


@dataclass(frozen=True)
class Ledger:
    """One data set's part of a ledger file. The file is made by the first write.

    Attributes
    ----------
    path
        The SQLite file.
    dataset
        The site's name for the data. Spends add up under it, whichever rows it has, and under
        any name that differs from it only in case or in what does not show.
    cap, delta
        The ε that all runs together may reach, and the δ at which it is computed.
    unit
        What the cap protects: a "patient", or the whole "site". Noise for the other is refused.
    witness
        A folder, or a `.witness` file, in which each write is noted. A ledger that is behind those
        notes is refused.
    allowance
        The approval that every charge must also fit.
    job
        What that approval is for. It is recorded with each run that is charged.
    shared_cap
        The ε that all the file's data sets together may reach, if a patient can be in several.
    site
        The data set under which kept values lie, if not this one. A site's data sets share them,
        so that an execution that began on one cannot go on with another.
    """

    path: Path
    dataset: str
    cap: float
    delta: float = 1e-5
    unit: str = "patient"
    witness: Path | None = field(default=None, compare=False)
    allowance: Allowance | None = field(default=None, compare=False)
    shared_cap: float | None = field(default=None, compare=False)
    site: str = field(default="", compare=False)
    job: ApprovedJob | None = field(default=None, compare=False)

    def __post_init__(self) -> None:
        # A relative path would mean a fresh budget in each working folder.
        if not self.path.is_absolute():
            raise SettingError("dp-ledger", str(self.path), "an absolute path")
        if not (isinstance(self.dataset, str) and self.dataset.strip()):
            raise SettingError("dp-dataset", self.dataset, "a name for the site's data set")
        require_positive("dp-epsilon-cap", self.cap)
        require_delta(self.delta, "dp-delta")
        require_choice("dp-unit", self.unit, UNITS)

    def charge(self, run_id: int, events: Events, **terms: Any) -> None:
        """Do as `Account.charge`, in a transaction of its own."""
        with self.transaction() as account:
            account.charge(run_id, events, **terms)

    def note_exact(self, run_id: int, kind: str, names: Sequence[str] = ()) -> None:
        """Put on disk that an exact figure leaves the site. See `LedgerAccount`."""
        with self.transaction() as account:
            account.note_exact(run_id, kind, names)

    def events(self, run_id: int | None = None, purpose: str | None = None) -> list[GaussianEvent]:
        """List what has been charged, oldest first: all of it, or for one run or purpose."""
        if not os.path.lexists(self.path):
            return []
        with ledger_file.reading(self.path) as database:
            return LedgerAccount(self, database).events(run_id, purpose)

    @contextmanager
    def transaction(self, *, create: bool = True) -> Iterator["LedgerAccount"]:
        """Read and write as one step, which other processes wait for. An exception undoes it.

        Parameters
        ----------
        create
            False if the caller knows of earlier spends, so that a missing file is damage.
        """
        if self.witness is None:
            with ledger_file.writing(self.path, create=create) as database:
                yield LedgerAccount(self, database)
            return
        with witnessing(self.witness, self.path) as witness:
            witness.require_file()
            with ledger_file.writing(self.path, create=create) as database:
                witness.begin(database)
                (account := LedgerAccount(self, database)).catch_up_with_repair()
                yield account
                line = witness.line(database, self.dataset, self.allowance)
            witness.note(line)


class LedgerAccount(Account):
    """A data set's entries, while the file is locked."""

    def __init__(self, ledger: Ledger, database: sqlite3.Connection) -> None:
        self._ledger, self._database = ledger, database
        # Format 1 kept a data set's spellings apart. All are read, and the first is written.
        self._names = spellings(database, ledger.dataset)
        self._name, self._among = self._names[0], among(self._names)
        self._keeper = spellings(database, ledger.site)[0] if ledger.site else self._name

    def events(self, run_id: int | None = None, purpose: str | None = None) -> list[GaussianEvent]:
        rows = self._database.execute(
            f"SELECT noise_multiplier, sample_rate, steps FROM events WHERE dataset {self._among} "
            "AND run = coalesce(?, run) AND purpose = coalesce(?, purpose) ORDER BY id",
            (*self._names, None if run_id is None else _run_key(run_id), purpose),
        )
        return [GaussianEvent(*row) for row in rows]

    def all_events(self) -> list[GaussianEvent]:
        """List what has been charged to any of the file's data sets."""
        query = "SELECT noise_multiplier, sample_rate, steps FROM events ORDER BY id"
        return [GaussianEvent(*row) for row in self._database.execute(query)]

    def charge(
        self,
        run_id: int,
        events: Sequence[GaussianEvent],
        *,
        unit: str,
        mode: str,
        purpose: str = "train",
        colluders: int = 0,
        has_ids: bool | None = None,
        reserve: Sequence[GaussianEvent] = (),
    ) -> None:
        require_choice("unit", unit, UNITS)
        require_choice("mode", mode, MODES)
        require_count("colluders", colluders, least=0)
        if not (isinstance(purpose, str) and purpose.strip()):
            raise SettingError("purpose", purpose, "a short name")
        if has_ids not in (True, False, None):
            raise SettingError("has_ids", has_ids, "True, False or None")
        self._require_unit(unit)
        if (allowance := self._ledger.allowance) is not None:
            allowance.spend(self, run_id, events, reserve)
        self._require_room([*events, *reserve])
        self._database.execute("REPLACE INTO datasets VALUES (?, ?, ?, ?)", self._dataset_row())
        if (job := self._ledger.job) is not None:
            self.keep(job.key(_run_key(run_id)), b"")
        origin = (self._name, _run_key(run_id), mode, now())
        scope = (purpose, int(colluders), None if has_ids is None else bool(has_ids))
        self._database.executemany(
            ADD_EVENT,
            [
                (*origin, float(e.noise_multiplier), float(e.sample_rate), int(e.steps), *scope)
                for e in events
            ],
        )

    def open(self) -> None:
        """List the data set with its cap, if it is not listed yet."""
        self._database.execute(
            "INSERT OR IGNORE INTO datasets VALUES (?, ?, ?, ?)", self._dataset_row()
        )

    def note_exact(self, run_id: int, kind: str, names: Sequence[str] = ()) -> None:
        """Record that an exact figure, which ε does not cover, leaves the site.

        Parameters
        ----------
        kind
            One of `EXACT_KINDS`.
        names
            What the figures are called, never their values. A repeat only raises a count.
        """
        require_choice("kind", kind, EXACT_KINDS)
        if isinstance(names, str) or not all(isinstance(name, str) for name in names):
            raise SettingError("names", type(names).__name__, "a sequence of strings")
        self.open()
        time = now()
        self._database.execute(
            "INSERT INTO exact VALUES (NULL, ?, ?, ?, ?, 1, ?, ?) "
            "ON CONFLICT (dataset, run, kind, names) "
            "DO UPDATE SET times = times + 1, last_time = excluded.last_time",
            (self._name, _run_key(run_id), kind, json.dumps(sorted(set(names))), time, time),
        )

    def assume_whole_cap(self) -> None:
        """Charge what the cap has left, since the record of this data set may have been lost."""
        lacking = shortfall(self.events(), self._ledger.cap, self._ledger.delta)
        assume(self._database, (self._name, "0", "distributed"), (None, None), lacking)
        self.note_exact(0, "lost")
        self.assume_rounds(_COUNTLESS)

    def assume_rounds(self, rounds: int) -> None:
        """Count these rounds against every patient's limit."""
        self._database.execute(
            "INSERT INTO patients VALUES (?, ?, ?) "
            "ON CONFLICT (dataset, tag) DO UPDATE SET rounds = rounds + excluded.rounds",
            (self._name, _EVERYONE, rounds),
        )

    def catch_up_with_repair(self) -> None:
        """Charge a data set that a repair of the whole cap did not know, and no shared cap holds.

        It may have been added after the backup, and have spent all that it had.
        """
        query = "SELECT dataset FROM exact WHERE kind = 'lost'"
        charged = {name for (name,) in self._database.execute(query)}
        if charged and charged.isdisjoint(self._names) and self._ledger.shared_cap is None:
            self.assume_whole_cap()

    def recall(self, key: str) -> bytes | None:
        row = self._database.execute(
            "SELECT digest, value FROM kept LEFT JOIN kept_values USING (dataset, key) "
            "WHERE dataset = ? AND key = ?",
            (self._keeper, key),
        ).fetchone()
        if row is None:
            return None
        digest, value = row
        if not (isinstance(value, bytes) and hashlib.sha256(value).digest() == digest):
            raise damaged(self._ledger.path, "a kept answer does not match its digest")
        return value

    def keep(self, key: str, value: bytes) -> None:
        # Not by `recall`, since a repair must be able to write over a damaged value.
        query = "SELECT {} FROM kept_values WHERE dataset = ? AND key = ?"
        found = self._database.execute(query.format("value"), (self._keeper, key)).fetchone()
        if found != (value,):
            count = query.format("coalesce(sum(CAST(value AS INTEGER)), 0)")
            (changes,) = self._database.execute(count, (self._keeper, CHANGES)).fetchone()
            self._store(key, value)
            self._store(CHANGES, b"%d" % (changes + 1))

    def _store(self, key: str, value: bytes) -> None:
        digest = hashlib.sha256(value).digest()
        self._database.execute("REPLACE INTO kept VALUES (?, ?, ?)", (self._keeper, key, digest))
        self._database.execute(
            "REPLACE INTO kept_values VALUES (?, ?, ?)", (self._keeper, key, value)
        )

    def progress(
        self, run_id: int, combine: Callable[[list[str]], str] = itemgetter(0)
    ) -> str | None:
        rows = self._database.execute(
            f"SELECT progress FROM runs WHERE dataset {self._among} AND run = ? ORDER BY dataset",
            (*self._names, _run_key(run_id)),
        )
        found = [str(progress) for (progress,) in rows]
        return combine(found) if found else None

    def keep_progress(self, run_id: int, progress: str) -> None:
        run = _run_key(run_id)
        self._database.execute(
            f"DELETE FROM runs WHERE dataset {self._among} AND run = ?", (*self._names, run)
        )
        self._database.execute("INSERT INTO runs VALUES (?, ?, ?)", (self._name, run, progress))

    def admit(self, patients: Sequence[str], limit: int) -> list[int]:
        """Count a round for each patient who has had fewer than `limit`, and give their indices."""
        require_count("max_rounds_per_patient", limit)
        return _count_round(self._database, self._names, patients, limit)

    def _dataset_row(self) -> tuple[str, str, float, float]:
        return self._name, self._ledger.unit, float(self._ledger.cap), float(self._ledger.delta)

    def _require_unit(self, unit: str) -> None:
        if unit != self._ledger.unit:
            raise Refusal(
                "ledger-unit",
                f"the noise is per {unit}, but the site's dp-unit is {self._ledger.unit!r}",
            )
        kept = self._database.execute(
            f"SELECT unit, name FROM datasets WHERE name {self._among} AND unit != ? "
            "AND name IN (SELECT dataset FROM events)",
            (*self._names, unit),
        ).fetchone()
        if kept is not None:
            raise Refusal(
                "ledger-unit",
                f"the ledger counts ε per {kept[0]} for {kept[1]!r}, and this run per {unit}: "
                "the two do not add up, so keep to one unit",
            )

    def _require_room(self, wanted: list[GaussianEvent]) -> None:
        _, unit, cap, delta = self._dataset_row()
        past = self.events()
        total = spent_epsilon([*past, *wanted], delta)
        if not total <= cap:
            raise Refusal(
                "budget-spent",
                f"this run would take {self._ledger.dataset!r} from "
                f"ε = {spent_epsilon(past, delta):.4g} to {total:.4g} per {unit} (δ = {delta:g}), "
                f"past its dp-epsilon-cap of {cap:g}",
            )
        shared = self._ledger.shared_cap
        if shared is not None and not spent_epsilon([*self.all_events(), *wanted], delta) <= shared:
            detail = f"this run would take the site's data sets past their shared cap of {shared:g}"
            raise Refusal("budget-spent", detail)


def assume(
    database: sqlite3.Connection, origin: Entry, scope: Entry, events: Sequence[GaussianEvent]
) -> None:
    """Add events past any cap. `origin` is data set, run and mode, `scope` colluders and ids."""
    for event in events:
        release = float(event.noise_multiplier), float(event.sample_rate), int(event.steps)
        database.execute(ADD_EVENT, (*origin, now(), *release, "repair", *scope))


def _run_key(run_id: int) -> str:
    require_count("run_id", run_id, least=0)
    return str(int(run_id))


def _count_round(
    database: sqlite3.Connection, spellings: list[str], patients: Sequence[str], limit: int
) -> list[int]:
    """Count a round for each patient who has had fewer than `limit`, and give their indices.

    A count under another spelling, of the data set or of the id, moves to the first spelling and
    the folded id. A tag cannot be read back, so that happens only when its id is seen again.
    """
    (secret,) = database.execute("SELECT key FROM tag_key").fetchone()
    # A key for each data set, so that the file does not link a patient across them.
    keys = {name: hmac.digest(secret, name.encode(), "sha256") for name in spellings}

    def place(name: str, patient: str) -> tuple[str, bytes]:
        return name, hmac.digest(keys[name], patient.encode(), "sha256")[:_TAG_BYTES]

    rows = database.execute(f"SELECT * FROM patients WHERE dataset {among(spellings)}", spellings)
    before = {(name, tag): rounds for name, tag, rounds in rows}
    limit -= sum(before.get((name, _EVERYONE), 0) for name in spellings)
    if limit <= 0:
        detail = "a restore lost the count of as many rounds as max_rounds_per_patient allows"
        raise Refusal("budget-spent", detail)
    after, own_keys = Counter(before), []
    for patient in patients:
        own = folded(patient)
        places = [place(name, each) for name in spellings for each in dict.fromkeys([own, patient])]
        own_keys.append(places[0])
        for other in places[1:]:
            after[places[0]] += after.pop(other, 0)
    pool = [index for index, key in enumerate(own_keys) if after[key] < limit]
    after.update({own_keys[index] for index in pool})
    database.executemany(
        "DELETE FROM patients WHERE dataset = ? AND tag = ?", before.keys() - after.keys()
    )
    database.executemany(
        "REPLACE INTO patients VALUES (?, ?, ?)",
        sorted((*key, rounds) for key, rounds in after.items() if rounds != before.get(key, 0)),
    )
    return pool


def kept_ledger(folder: Path, site: int, cap: float | None, epsilon: float, delta: float) -> Ledger:
    """Open a virtual site's kept ledger. A new one's cap is `cap`, or else this spend's ε."""
    require_writable(path := virtual_ledger_path(folder.expanduser().resolve(), site))
    if (kept := kept_statement(path)) is None:
        return Ledger(path, VIRTUAL_DATASET, cap or epsilon, delta)
    if cap not in (None, kept.cap):
        raise SettingError("ledger-cap", cap, f"left unset, or the cap of {path}, {kept.cap:g}")
    return Ledger(path, VIRTUAL_DATASET, kept.cap, kept.delta, kept.unit)


def virtual_ledger_path(folder: Path, site: int) -> Path:
    """Name the ledger of a virtual site, counted from 0."""
    return folder / f"site-{site}.sqlite"


def kept_statement(path: Path) -> Statement | None:
    """Read a virtual site's ledger, if it has one yet."""
    if not path.exists():
        return None
    return next((each for each in read_statements(path) if each.dataset == VIRTUAL_DATASET), None)
