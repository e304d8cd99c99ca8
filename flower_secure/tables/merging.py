"""One row for each patient, from an export with a row for each visit or form, as REDCap's."""

from collections.abc import Collection
from dataclasses import replace

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from flower_secure.tables.cells import PACKAGE_MARKS, Cells, name_key, value_key
from flower_secure.tables.sheet import Sheet


def merge_rows(
    sheet: Sheet,
    patients: NDArray[np.uint64],
    names: Collection[str],
    marks: Collection[str],
    label: str | None,
) -> Sheet:
    """Give each named column the patient's first value. A row's number is the patient's first."""
    owners, keys = pd.factorize(patients)[0], {*map(name_key, names)}
    firsts = np.unique(owners, return_index=True)[1]
    missing, columns = {"", *PACKAGE_MARKS, *map(value_key, marks)}, []
    for name, cells in zip(sheet.names, sheet.columns, strict=True):
        rows = firsts
        if name_key(name) in keys:
            rows, differs = _first_filled(cells, owners, firsts, missing)
            if label is not None and name_key(name) == name_key(label):
                sheet.refuse(name, differs, "the patient has another label in an earlier row")
            sheet.note(
                name, differs, "the patient has another value in an earlier row, which is kept"
            )
        columns.append(cells.take(rows))
    return replace(sheet, columns=columns, rows=sheet.rows[firsts])


def _first_filled(
    cells: Cells, owners: NDArray[np.intp], firsts: NDArray[np.intp], missing: set[str]
) -> tuple[NDArray[np.intp], NDArray[np.bool_]]:
    is_filled, rows = ~cells.among(missing)[cells.codes], firsts.copy()
    filled = np.flatnonzero(is_filled)
    having, earliest = np.unique(owners[filled], return_index=True)
    rows[having] = filled[earliest]
    values = pd.factorize(cells.value_keys())[0][cells.codes]
    return rows, is_filled & (values != values[rows][owners])
