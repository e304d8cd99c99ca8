"""The training pool: the patients who have not yet had their limit of rounds."""

import numpy as np
from numpy.typing import ArrayLike
from torch import Tensor

from flower_secure.clients.dp.reading import number_patients
from flower_secure.clients.dp.rows import Rows
from flower_secure.errors import Refusal, SettingError
from flower_secure.privacy.ledger import Account, Ledger
from flower_secure.setting_checks import require_count


class RoundLimit:
    """A limit on each patient's rounds in the pool, whether sampled or not."""

    def __init__(
        self, limit: int, ledger: Ledger | None, patients: ArrayLike | Tensor | None, rows: int
    ) -> None:
        require_count("max_rounds_per_patient", limit)
        if patients is None:
            raise SettingError("patients", None, "each row's id under max_rounds_per_patient")
        if ledger is None:
            raise SettingError(
                "dp-ledger", None, "in the node config, to keep max_rounds_per_patient's counts"
            )
        self._limit, self._ledger = limit, ledger
        self._patients = [_as_text(patient) for patient in number_patients(patients, rows)[0]]

    def admit(self, account: Account, table: Rows) -> Rows:
        """Count a round as part of a transaction, and give the patients who may take part."""
        return table.select(np.array(account.admit(self._patients, self._limit), np.intp))

    def admit_now(self, table: Rows) -> Rows:
        """Do as `admit` does, in a transaction of its own."""
        with self._ledger.transaction() as account:
            return self.admit(account, table)


def _as_text(patient: object) -> str:
    """Spell 7, 7.0 and "7" alike: a column's type can change when a table gets new rows."""
    if isinstance(patient, bytes):
        return patient.decode(errors="backslashreplace")
    if isinstance(patient, float | np.floating):
        if not float(patient).is_integer():
            raise Refusal("bad-data", "patient ids must be whole numbers or strings")
        return str(int(patient))
    # Any other object might print as its address, and so be a new patient in each process.
    if not isinstance(patient, str | int | np.integer):
        raise Refusal("bad-data", "patient ids must be whole numbers or strings")
    return str(patient)
