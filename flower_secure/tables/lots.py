"""A number from 0 to 1 for each patient, which no other patient's presence can change.

ε bounds what one patient changes, so whatever chooses among patients before the noise must go by
these lots. A shuffle or a quota would let one patient move thousands. Lots are no secret.
"""

import hashlib

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from flower_secure.tables.table import Table


def draw_lots(table: Table, key: str) -> NDArray[np.float64]:
    """Give each row its patient's lot: a keyed hash of the id, or else of the row's values."""
    if table.schema.patient_column:
        return lots_of(table.patients, key)
    return lots_of(name_rows(table.values().reindex(range(len(table)))), key)


def name_rows(values: pd.DataFrame) -> NDArray[np.uint64]:
    """Make up ids for rows of numbers that have none.

    Rows that are alike are numbered, or they would all draw the same lot. Removing any one of
    them then removes one lot, and leaves the others to rows that are no different.
    """
    names = np.zeros(len(values), np.uint64)
    for _, column in values.items():
        # NaN has many spellings in bytes.
        names = _mix(names, _scramble(np.nan_to_num(column.to_numpy(), nan=np.inf)))
    turns = np.zeros(len(values), np.uint64)
    if (shared := pd.Series(names).duplicated(keep=False).to_numpy()).any():
        # The values decide what is alike, because rows can be made to share a hash.
        suspects = values[shared]
        keys = [names[shared], *(column for _, column in suspects.items())]
        turns[shared] = suspects.groupby(keys, dropna=False, sort=False).cumcount()
    return _mix(names, turns)


def lots_of(ids: NDArray[np.uint64], key: str) -> NDArray[np.float64]:
    """Lots under different keys are unrelated."""
    # A snapshot's mere numbering of the patients would let one of them move all the others.
    assert ids.dtype == np.uint64, "an analysis that draws lots must set draws_lots"
    first, second = np.frombuffer(hashlib.sha256(key.encode()).digest(), "<u8")[:2]
    return (_mix(_mix(ids, first), second) >> np.uint64(11)) * 2.0**-53


def _mix(state: NDArray[np.uint64], more: NDArray[np.uint64] | np.uint64) -> NDArray[np.uint64]:
    return _scramble(state + more + np.uint64(1))


def _scramble(numbers: NDArray[np.generic]) -> NDArray[np.uint64]:
    scrambled: NDArray[np.uint64] = pd.util.hash_array(numbers)
    return scrambled
