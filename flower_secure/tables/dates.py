"""Dates in their usual spellings, and a column of them as days."""

import re
from datetime import UTC, datetime

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from flower_secure.tables.sheet import Sheet

_ANY_DAY = datetime(2024, 11, 23, tzinfo=UTC)
_TIME = r"(?:[ T:,]+\d\d?[:.]\d\d.*)?"
_YEAR_FIRST = r"\d{4}[-/.]\d\d?[-/.]\d\d?(?:[ T].*)?"
_WITH_OFFSET = r".*[ T].*[-+].*"
_COMPACT = r"(?:19|20)\d\d(?:0[1-9]|1[0-2])(?:0[1-9]|[12]\d|3[01])"
_WORD, _DAY, _GAP = r"[A-Za-zÀ-ž]{3,10}\.?", r"\d\d?(?:st|nd|rd|th|\.)?", "(?:[-/ ,]*| de )"
_MONTHS = "(?i:jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)"
_NAMED = rf"(?:{_DAY}{_GAP}{_MONTHS}[a-zA-Z.]*|{_MONTHS}[a-zA-Z.]*{_GAP}{_DAY}[-/ ,]){_GAP}\d{{4}}"
DATE = "|".join(
    [
        _YEAR_FIRST,
        rf"{_COMPACT}(?:T\d+Z?)?",
        rf"\d\d?[-/.] ?\d\d?[-/.] ?\d{{2,4}}{_TIME}",
        rf"(?:{_WORD},? )?{_DAY}(?:[-/ ]| de ){_WORD}{_GAP}\d{{2,4}}{_TIME}",
        rf"(?:{_WORD},? )?{_MONTHS}[a-zA-Z.]*[-/ ]{_DAY}[-/ ,]+\d{{2,4}}{_TIME}",
        rf"\d\d?{_MONTHS}\d{{2,4}}{_TIME}",
        rf"\d{{4}}[-/ ]{_MONTHS}[a-zA-Z.]*[-/ ]\d\d?{_TIME}",
        r"\d{4} ?[年년] ?\d\d? ?[月월] ?\d\d? ?[日일].*",
    ]
)
"""Whatever names a day, whether or not it can be read for sure."""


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

    Without a `layout` such as "%d/%m/%Y", a date must begin with its year or name its month:
    01/02/2024 could be either of two days.
    """
    cells = sheet.column(name)
    is_missing = cells.among(marks)
    # A mark may look like a date, and pandas takes "today" for one.
    texts = pd.Series(cells.listed, dtype=object).where(~is_missing & cells.matches(r".*\d.*"))
    # A workbook's or Parquet file's own dates come year first, whatever the layout says.
    year_first = texts.where(cells.matches(f"{_YEAR_FIRST}|{_COMPACT}"))
    # Read together, a time without an offset would take that of an earlier cell.
    zoned = cells.matches(_WITH_OFFSET)
    days = _days(year_first.where(~zoned), "ISO8601")
    days[zoned] = _days(year_first[zoned], "ISO8601")
    if (named := cells.matches(_NAMED + _TIME)).any():
        # SAS puts a colon between the year and the hour.
        spaced = texts.where(named).str.replace(r"(?<=\d{4}):", " ", regex=True)
        days = np.where(named, _days(spaced, "mixed"), days)
    if layout is not None:
        laid_out = _days(texts, layout)
        days = np.where(np.isnan(laid_out), days, laid_out)
    advice = (
        'write it as 2024-01-31, or give its layout, as in date_format = "%d/%m/%Y" in the schema '
        "or date-format in the plan"
    )
    unreadable = (np.isnan(days) & ~is_missing)[cells.codes]
    sheet.refuse(name, unreadable, f"not a date that can be read for sure: {advice}")
    return days[cells.codes]


def _days(texts: pd.Series, layout: str) -> NDArray[np.float64]:
    dates = pd.to_datetime(texts, format=layout, errors="coerce", utc=True)
    seconds = dates.dt.tz_localize(None).to_numpy("datetime64[s]")
    return np.asarray((seconds - np.datetime64(0, "s")) / np.timedelta64(1, "D"))
