"""A site's record of all that a data set has spent, across runs, and the cap that it enforces."""

import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, cast

from flower_secure.errors import SettingError
from flower_secure.privacy import ledger_file
from flower_secure.privacy.account import Events
from flower_secure.privacy.accounting import GaussianEvent
from flower_secure.privacy.allowance import Allowance
from flower_secure.privacy.ledger_account import LedgerAccount
from flower_secure.privacy.ledger_witness import Position, witnessing
from flower_secure.privacy.terms import UNITS
from flower_secure.setting_checks import require_choice, require_delta, require_positive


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
        A folder in which each write notes how far the file has come. A file that is behind that
        note is refused.
    allowance
        The approval that every charge must also fit.
    """

    path: Path
    dataset: str
    cap: float
    delta: float = 1e-5
    unit: str = "patient"
    witness: Path | None = field(default=None, compare=False)
    allowance: Allowance | None = field(default=None, compare=False)

    def __post_init__(self) -> None:
        # A relative path would mean a fresh budget in each working folder.
        if not self.path.is_absolute():
            raise SettingError("dp-ledger", str(self.path), "an absolute path")
        if not (isinstance(self.dataset, str) and self.dataset.strip()):
            raise SettingError("dp-dataset", self.dataset, "a name for the site's data set")
        require_positive("dp-epsilon-cap", self.cap)
        require_delta(self.delta, "dp-delta")
        require_choice("dp-unit", self.unit, UNITS)

    @classmethod
    def from_node_config(cls, node_config: Mapping[str, object]) -> "Ledger | None":
        """Read `dp-ledger`, `dp-dataset`, `dp-epsilon-cap`, `dp-delta` and `dp-unit`, if set."""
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
            cast(str, node_config.get("dp-unit", cls.unit)),
        )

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
    def transaction(self, *, create: bool = True) -> Iterator[LedgerAccount]:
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
                witness.require_reached(database)
                yield LedgerAccount(self, database)
                position = Position.of(database)
            witness.note(position)
