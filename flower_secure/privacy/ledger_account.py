"""What can be read and written for one data set, while its ledger is locked."""

import hashlib
import json
import sqlite3
from collections.abc import Callable, Sequence
from operator import itemgetter
from typing import TYPE_CHECKING

from flower_secure.errors import Refusal, SettingError
from flower_secure.privacy.account import Account
from flower_secure.privacy.accounting import GaussianEvent, spent_epsilon
from flower_secure.privacy.ledger_file import damaged
from flower_secure.privacy.ledger_names import among, spellings
from flower_secure.privacy.ledger_patients import count_round
from flower_secure.privacy.ledger_schema import now
from flower_secure.privacy.terms import MODES, UNITS
from flower_secure.setting_checks import require_choice, require_count

if TYPE_CHECKING:
    from flower_secure.privacy.ledger import Ledger

EXACT_KINDS = ("evaluation", "changed-update", "analysis", "clear", "refusal")


class LedgerAccount(Account):
    """A data set's entries, while the file is locked."""

    def __init__(self, ledger: "Ledger", database: sqlite3.Connection) -> None:
        self._ledger, self._database = ledger, database
        # Format 1 kept a data set's spellings apart. All are read, and the first is written.
        self._names = spellings(database, ledger.dataset)
        self._name, self._among = self._names[0], among(self._names)

    def events(self, run_id: int | None = None, purpose: str | None = None) -> list[GaussianEvent]:
        rows = self._database.execute(
            f"SELECT noise_multiplier, sample_rate, steps FROM events WHERE dataset {self._among} "
            "AND run = coalesce(?, run) AND purpose = coalesce(?, purpose) ORDER BY id",
            (*self._names, None if run_id is None else _run_key(run_id), purpose),
        )
        return [GaussianEvent(*row) for row in rows]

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
        self._database.execute("REPLACE INTO datasets VALUES (?, ?, ?, ?)", self._terms())
        origin = (self._name, _run_key(run_id), mode, now())
        scope = (purpose, int(colluders), None if has_ids is None else bool(has_ids))
        self._database.executemany(
            "INSERT INTO events VALUES (NULL, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?)",
            [
                (*origin, float(e.noise_multiplier), float(e.sample_rate), int(e.steps), *scope)
                for e in events
            ],
        )

    def open(self) -> None:
        """List the data set with its cap, if it is not listed yet."""
        self._database.execute("INSERT OR IGNORE INTO datasets VALUES (?, ?, ?, ?)", self._terms())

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

    def recall(self, key: str) -> bytes | None:
        row = self._database.execute(
            "SELECT digest, value FROM kept LEFT JOIN kept_values USING (dataset, key) "
            "WHERE dataset = ? AND key = ?",
            (self._name, key),
        ).fetchone()
        if row is None:
            return None
        digest, value = row
        if not (isinstance(value, bytes) and hashlib.sha256(value).digest() == digest):
            raise damaged(self._ledger.path, "a kept answer does not match its digest")
        return value

    def keep(self, key: str, value: bytes) -> None:
        digest = hashlib.sha256(value).digest()
        self._database.execute("REPLACE INTO kept VALUES (?, ?, ?)", (self._name, key, digest))
        self._database.execute(
            "REPLACE INTO kept_values VALUES (?, ?, ?)", (self._name, key, value)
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
        return count_round(self._database, self._names, patients, limit)

    def _terms(self) -> tuple[str, str, float, float]:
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
        _, unit, cap, delta = self._terms()
        past = self.events()
        total = spent_epsilon([*past, *wanted], delta)
        if not total <= cap:
            raise Refusal(
                "budget-spent",
                f"this run would take {self._ledger.dataset!r} from "
                f"ε = {spent_epsilon(past, delta):.4g} to {total:.4g} per {unit} (δ = {delta:g}), "
                f"past its dp-epsilon-cap of {cap:g}",
            )


def _run_key(run_id: int) -> str:
    require_count("run_id", run_id, least=0)
    return str(int(run_id))
