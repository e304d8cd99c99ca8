"""A column of dates as days, for durations."""

import re
from datetime import UTC, datetime

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from flower_secure.tables.sheet import Sheet

_ANY_DAY = datetime(2024, 11, 23, tzinfo=UTC)


def check_layout(layout: str) -> str:
    """Raise ValueError unless a layout gives day, month and year. `%M`, the minute, is no month."""
    try:
        read = pd.to_datetime(_ANY_DAY.strftime(layout), format=layout).date()
    except (ValueError, re.error):
        read = None
    if read != _ANY_DAY.date():
        raise ValueError('it must give the day, the month and the year, as in "%d/%m/%Y"')
    return layout


def read_days(sheet: Sheet, name: str, marks: set[str], layout: str | None) -> NDArray[np.float64]:
    """Give each row's days since 1970, with NaN where it is missing.

    Without a `layout` such as "%d/%m/%Y", a date must begin with its year: 01/02/2024 could be
    either of two days.
    """
    cells = sheet.column(name)
    is_missing = cells.value_keys().isin(marks).to_numpy()
    # A mark may look like a date, and pandas takes "today" for one.
    texts = cells.texts.astype(object).where(~is_missing & cells.texts.str.contains(r"\d"))
    # A workbook's or Parquet file's own dates come year first, whatever the layout says.
    has_year_first = cells.texts.str.match(r"\d{4}[-/.]\d\d?[-/.]\d\d?([ T]|$)").to_numpy(bool)
    days = _days(texts.where(has_year_first), "ISO8601")
    if layout is not None:
        laid_out = _days(texts, layout)
        days = np.where(np.isnan(laid_out), days, laid_out)
    advice = 'write it as 2024-01-31, or put its layout in the plan, as in date-format = "%d/%m/%Y"'
    unreadable = (np.isnan(days) & ~is_missing)[cells.codes]
    sheet.refuse(name, unreadable, f"not a date that can be read for sure: {advice}")
    return days[cells.codes]


def _days(texts: pd.Series, layout: str) -> NDArray[np.float64]:
    dates = pd.to_datetime(texts, format=layout, errors="coerce", utc=True)
    seconds = dates.dt.tz_localize(None).to_numpy("datetime64[s]")
    return np.asarray((seconds - np.datetime64(0, "s")) / np.timedelta64(1, "D"))
