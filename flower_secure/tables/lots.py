"""A number from 0 to 1 for each patient, which no other patient's presence can change."""

import hashlib

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from flower_secure.tables.table import Table


def draw_lots(table: Table, key: str) -> NDArray[np.float64]:
    """Give each row its patient's lot: a keyed hash of the id, or else of the row's values.

    Rows that are alike are numbered first, or they would all draw the same lot. Removing any one
    of them then removes one lot, and leaves the others to rows that are no different.
    """
    if table.schema.patient_column:
        return _uniform(table.patients, key)
    contents = pd.util.hash_pandas_object(table.values(), index=False)
    turns = contents.groupby(contents.to_numpy()).cumcount().to_numpy(np.uint64)
    return _uniform(contents.to_numpy() + turns, key)


def _uniform(names: NDArray[np.uint64], key: str) -> NDArray[np.float64]:
    salt = np.frombuffer(hashlib.sha256(key.encode()).digest(), "<u8")[0]
    mixed: NDArray[np.uint64] = pd.util.hash_array(pd.util.hash_array(names ^ salt) + salt)
    return (mixed >> np.uint64(11)) * 2.0**-53
