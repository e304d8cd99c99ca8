"""A column of dates as days, for durations."""

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from flower_secure.tables.sheet import Sheet


def read_days(sheet: Sheet, name: str, marks: set[str], layout: str | None) -> NDArray[np.float64]:
    """Give each row's days since 1970, with NaN where it is missing.

    Without a `layout` such as "%d/%m/%Y", a date must begin with its year: 01/02/2024 could be
    either of two days.
    """
    cells = sheet.column(name)
    texts = cells.texts.astype(object)
    # A workbook's or Parquet file's own dates come year first, whatever the layout says.
    has_year_first = texts.str.match(r"\d{4}[-/.]\d\d?[-/.]\d\d?([ T]|$)").to_numpy(bool)
    dates = pd.to_datetime(texts.where(has_year_first), format="ISO8601", errors="coerce", utc=True)
    if layout is not None:
        dates = pd.to_datetime(texts, format=layout, errors="coerce", utc=True).fillna(dates)
    days = ((dates - pd.Timestamp(0, tz="UTC")) / pd.Timedelta(days=1)).to_numpy(np.float64)
    unreadable = np.isnan(days) & ~cells.value_keys().isin(marks).to_numpy()
    advice = 'write it as 2024-01-31, or put its layout in the plan, as in date-format = "%d/%m/%Y"'
    sheet.refuse(name, unreadable[cells.codes], f"not a date that can be read for sure: {advice}")
    return np.asarray(days[cells.codes])
