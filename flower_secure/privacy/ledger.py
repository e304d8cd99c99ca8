"""A site's record of all that a data set has spent, across runs, and the cap that it enforces."""

import hmac
import os
import sqlite3
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import UTC, datetime
from pathlib import Path
from typing import cast

from flower_secure.errors import Refusal, SettingError
from flower_secure.privacy import ledger_file
from flower_secure.privacy.accounting import GaussianEvent, spent_epsilon
from flower_secure.privacy.handoff import UNITS
from flower_secure.setting_checks import (
    require_choice,
    require_count,
    require_delta,
    require_positive,
)

MODES = ("local", "distributed", "central")
_TAG_BYTES = 16


@dataclass(frozen=True)
class Ledger:
    """One data set's part of a ledger file. The file is made by the first write.

    Attributes
    ----------
    path
        The SQLite file.
    dataset
        The site's name for the data. Spends add up under it, whichever rows it has.
    cap, delta
        The ε that all runs together may reach, and the δ at which it is computed.
    """

    path: Path
    dataset: str
    cap: float
    delta: float = 1e-5

    def __post_init__(self) -> None:
        # A relative path would mean a fresh budget in each working folder.
        if not self.path.is_absolute():
            raise SettingError("dp-ledger", str(self.path), "an absolute path")
        if not (isinstance(self.dataset, str) and self.dataset.strip()):
            raise SettingError("dp-dataset", self.dataset, "a name for the site's data set")
        require_positive("dp-epsilon-cap", self.cap)
        require_delta(self.delta, "dp-delta")

    @classmethod
    def from_node_config(cls, node_config: Mapping[str, object]) -> "Ledger | None":
        """Read `dp-ledger`, `dp-dataset`, `dp-epsilon-cap` and `dp-delta`. None without them."""
        path = node_config.get("dp-ledger")
        # A cap whose ledger key is misspelt must not pass for no cap.
        if path is None and "dp-epsilon-cap" not in node_config:
            return None
        if not isinstance(path, str):
            raise SettingError("dp-ledger", path, "the absolute path of the site's ledger")
        return cls(
            Path(path),
            cast(str, node_config.get("dp-dataset")),
            cast(float, node_config.get("dp-epsilon-cap")),
            cast(float, node_config.get("dp-delta", cls.delta)),
        )

    def charge(
        self,
        run_id: int,
        events: Sequence[GaussianEvent],
        *,
        unit: str,
        mode: str,
        ahead: Sequence[GaussianEvent] = (),
    ) -> None:
        """Put a spend on disk, or raise `Refusal` and store nothing. See `Account.charge`."""
        with self.transaction() as account:
            account.charge(run_id, events, unit=unit, mode=mode, ahead=ahead)

    def events(self, run_id: int | None = None) -> list[GaussianEvent]:
        """List what one run has been charged, or all runs, oldest first."""
        if not os.path.lexists(self.path):
            return []
        with ledger_file.reading(self.path) as database:
            return Account(self, database).events(run_id)

    @contextmanager
    def transaction(self, *, create: bool = True) -> Iterator["Account"]:
        """Read and write as one step, which other processes wait for. An exception undoes it.

        Parameters
        ----------
        create
            False if the caller knows of earlier spends, so that a missing file is damage.
        """
        with ledger_file.writing(self.path, create=create) as database:
            yield Account(self, database)


class Account:
    """A data set's entries, while the file is locked."""

    def __init__(self, ledger: Ledger, database: sqlite3.Connection) -> None:
        self._ledger, self._name, self._database = ledger, ledger.dataset, database

    def events(self, run_id: int | None = None) -> list[GaussianEvent]:
        """List what one run has been charged, or all runs, oldest first."""
        rows = self._database.execute(
            "SELECT noise_multiplier, sample_rate, steps FROM events "
            "WHERE dataset = ? AND run = coalesce(?, run) ORDER BY id",
            (self._name, None if run_id is None else _run_key(run_id)),
        )
        return [GaussianEvent(*row) for row in rows]

    def charge(
        self,
        run_id: int,
        events: Sequence[GaussianEvent],
        *,
        unit: str,
        mode: str,
        ahead: Sequence[GaussianEvent] = (),
    ) -> None:
        """Add a spend, unless it would pass the cap.

        Parameters
        ----------
        run_id, events
            Who spends, and on which releases.
        unit
            "patient" or "site". A data set keeps the unit of its first spend.
        mode
            Who adds the noise: "local", "distributed" or "central".
        ahead
            The rest of the run's plan. A run's first charge is refused unless this fits too, so
            that no budget goes to a run that cannot finish. It is not stored or reserved.
        """
        require_choice("unit", unit, UNITS)
        require_choice("mode", mode, MODES)
        self._record_terms(unit)
        self._require_room([*events] if self.events(run_id) else [*events, *ahead], unit)
        origin = (self._name, _run_key(run_id), mode, datetime.now(UTC).isoformat(" ", "seconds"))
        self._database.executemany(
            "INSERT INTO events VALUES (NULL, ?, ?, ?, ?, ?, ?, ?)",
            [
                (*origin, float(event.noise_multiplier), float(event.sample_rate), int(event.steps))
                for event in events
            ],
        )

    def progress(self, run_id: int) -> str | None:
        """Give what `keep_progress` last stored for a run."""
        row = self._database.execute(
            "SELECT progress FROM runs WHERE dataset = ? AND run = ?",
            (self._name, _run_key(run_id)),
        ).fetchone()
        return None if row is None else str(row[0])

    def keep_progress(self, run_id: int, progress: str) -> None:
        """Store how far a run has come, so that a restart does not begin its budget again."""
        self._database.execute(
            "REPLACE INTO runs VALUES (?, ?, ?)", (self._name, _run_key(run_id), progress)
        )

    def admit(self, patients: Sequence[str], limit: int) -> list[int]:
        """Count a round for each patient who has had fewer than `limit`, and give their indices."""
        require_count("max_rounds_per_patient", limit)
        (key,) = self._database.execute("SELECT key FROM tag_key").fetchone()
        # A key for each data set, so that the file does not link a patient across them.
        key = hmac.digest(key, self._name.encode(), "sha256")
        tags = [hmac.digest(key, patient.encode(), "sha256")[:_TAG_BYTES] for patient in patients]
        rounds = dict(
            self._database.execute(
                "SELECT tag, rounds FROM patients WHERE dataset = ?", [self._name]
            )
        )
        pool = [index for index, tag in enumerate(tags) if rounds.get(tag, 0) < limit]
        self._database.executemany(
            "REPLACE INTO patients VALUES (?, ?, ?)",
            [(self._name, tag, rounds.get(tag, 0) + 1) for tag in sorted(tags[i] for i in pool)],
        )
        return pool

    def _record_terms(self, unit: str) -> None:
        kept = self._database.execute(
            "SELECT unit FROM datasets WHERE name = ?", [self._name]
        ).fetchone()
        if kept not in (None, (unit,)):
            raise Refusal(
                "ledger-unit",
                f"the ledger counts ε per {kept[0]} for {self._name!r}, and this run per {unit}: "
                "the two do not add up, so keep to one unit",
            )
        self._database.execute(
            "REPLACE INTO datasets VALUES (?, ?, ?, ?)",
            (self._name, unit, float(self._ledger.cap), float(self._ledger.delta)),
        )

    def _require_room(self, wanted: list[GaussianEvent], unit: str) -> None:
        past, cap, delta = self.events(), self._ledger.cap, self._ledger.delta
        total = spent_epsilon([*past, *wanted], delta)
        if not total <= cap:
            raise Refusal(
                "budget-spent",
                f"this run would take {self._name!r} from ε = {spent_epsilon(past, delta):.4g} to "
                f"{total:.4g} per {unit} (δ = {delta:g}), past its dp-epsilon-cap of {cap:g}",
            )


def _run_key(run_id: int) -> str:
    require_count("run_id", run_id, least=0)
    return str(int(run_id))
