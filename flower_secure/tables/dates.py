"""Dates in their usual spellings, and a column of them as days.

pandas 2 has no years after 2262, so Python's own types have the last word.
"""

import re
from contextlib import suppress
from datetime import UTC, date, datetime

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from flower_secure.tables.cells import Cells, value_key
from flower_secure.tables.sheet import Sheet

_ANY_DAY = datetime(2024, 11, 23, tzinfo=UTC)
_EPOCH, _EPOCH_IN_UTC = datetime(1970, 1, 1), datetime(1970, 1, 1, tzinfo=UTC)
_MONTH_NAMES = "jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec"
_TIME = r"(?:[ T:,]+\d\d?[:.]\d\d.*)?"
_COMPACT = r"(?:19|20)\d\d(?:0[1-9]|1[0-2])(?:0[1-9]|[12]\d|3[01])"
_WORD, _DAY, _GAP = r"[A-Za-zÀ-ž]{3,10}\.?", r"\d\d?(?:st|nd|rd|th|\.)?", "(?:[-/ ,]*| de )"
_MONTHS = f"(?i:{_MONTH_NAMES})"
DATE = "|".join(
    [
        r"\d{4}[-/.]\d\d?[-/.]\d\d?(?:[ T].*)?",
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

_ISO = re.compile(r"\d{4}-\d\d-\d\d(?:[ T]\d\d:[\d:.]+(?:Z|[-+][\d:]+)?)?")
_Y, _M = r"(?P<year>\d{4})", rf"(?P<month>{_MONTH_NAMES})[a-z]*\.?"
_D = r"(?P<day>\d\d?)(?:st|nd|rd|th|\.)?"
_CLOCK = (
    r"(?:[ T:,]+(?P<hour>\d\d?)(?P<rest>:\d\d(?::\d\d(?:[.,]\d+)?)?|(?:\d\d){0,2})"
    r" ?(?P<half>[ap]m)? ?(?:z|utc|gmt)?(?P<offset>[-+]\d\d(?::?\d\d)?)?)?"
)
_SURE = [
    re.compile(day + _CLOCK, re.IGNORECASE)
    for day in (
        rf"{_Y}[-/.](?P<month>\d\d?)[-/.](?P<day>\d\d?)",
        r"(?P<year>(?:19|20|99)\d\d)(?P<month>\d\d)(?P<day>\d\d)",
        rf"{_D}[-/ ,]*{_M}[-/ ,]*{_Y}",
        rf"{_M}[-/ ,]*{_D}[-/ ,]+{_Y}",
    )
]
# Shifted dates reach from the 1800s to the 3000s. Beyond these, no day is a patient's.
_FIRST, _LAST = date(1700, 1, 1), date(3999, 12, 31)
# What systems write for "none" or "not yet": the ends of their calendars, and round years.
_PLACEHOLDERS = [
    *("0001-01-01", "1582-10-14", "1753-01-01", "1840-12-31", "1899-12-30", "1899-12-31"),
    *("1800-01-01", "1900-01-01", "2079-06-06", "2262-04-11", "4712-12-31", "9999-09-09"),
    *(f"{year}-{day}" for year in range(2050, 10000, 50) for day in ("01-01", "12-31")),
    *(f"{year}-{day}" for year in range(2049, 10000, 50) for day in ("01-01", "12-31")),
]
_PLACEHOLDER_DAYS = np.array(_PLACEHOLDERS, "datetime64[D]").astype(np.float64)
# What 9999-12-31 and 1900-01-01 become with years of two digits.
_OF_TWO_DIGITS = np.array(["1999-12-31", "2000-01-01"], "datetime64[D]").astype(np.float64)


def check_layout(layout: str) -> str:
    """Raise ValueError unless a layout gives day, month and year. `%M`, the minute, is no month."""
    with suppress(ValueError, re.error):
        if datetime.strptime(_ANY_DAY.strftime(layout), layout).date() == _ANY_DAY.date():
            return layout
    raise ValueError('it must give the day, the month and the year, as in "%d/%m/%Y"')


def read_days(sheet: Sheet, name: str, marks: set[str], layout: str | None) -> NDArray[np.float64]:
    """Give each row's days since 1970, with NaN where it is missing.

    Without a `layout` such as "%d/%m/%Y", a date must begin with its year or name its month:
    01/02/2024 could be either of two days. A mark that is a date covers that whole day.
    """
    cells = sheet.column(name)
    days = _all_days(cells, layout)
    unreadable = np.isnan(days)
    unreadable[unreadable] = [
        value_key(text) not in marks for text in cells.texts.filter(unreadable).to_pylist()
    ]
    advice = (
        'write it as 2024-01-31, or give its layout, as in date_format = "%d/%m/%Y" in the schema '
        "or date-format in the plan"
    )
    sheet.refuse(name, unreadable[cells.codes], f"not a date that can be read for sure: {advice}")
    days[np.isin(np.floor(days), np.floor([_days(mark, layout) for mark in marks]))] = np.nan
    is_short = bool(re.search("%[yx]", layout or ""))
    _refuse_placeholders(sheet, name, np.floor(days), is_short)
    if is_short:
        # Python takes 55 for 2055, and a birth in 1955 would give a negative age.
        is_ahead = days > (datetime.now(UTC) - _EPOCH_IN_UTC).days + 2
        texts = cells.texts.filter(is_ahead).to_pylist()
        is_ahead[is_ahead] = [np.isnan(_days(text, None)) for text in texts]
        problem = "its year would be in the future: export the years with four digits"
        sheet.refuse(name, is_ahead[cells.codes], problem)
    return days[cells.codes]


def _refuse_placeholders(
    sheet: Sheet, name: str, days: NDArray[np.float64], is_short: bool
) -> None:
    """Such a day may be real among shifted dates, and then others lie within a year of it."""
    codes = sheet.column(name).codes
    is_listed = np.isin(days, _PLACEHOLDER_DAYS) | (np.isin(days, _OF_TWO_DIGITS) & is_short)
    first, last = ((day - _EPOCH.date()).days for day in (_FIRST, _LAST))
    is_far = (days < first) | (days > last)
    others = days[~is_listed & ~is_far]
    advice = (
        "for a follow-up that has not ended, write the last day on which the patient was followed. "
        "If the day is unknown, list it under the column's missing in the schema"
    )
    for day in np.unique(days[is_listed]):
        if not (np.abs(others - day) <= 366).any():
            problem = f"{np.datetime64(int(day), 'D')} stands for an open end or for no date"
            sheet.refuse(name, (days == day)[codes], f"{problem}: {advice}")
    problem = f"it is before {_FIRST.year} or after {_LAST.year}, so it is no real day"
    sheet.refuse(name, is_far[codes], f"{problem}: {advice}")


def _all_days(cells: Cells, layout: str | None) -> NDArray[np.float64]:
    texts, days = np.array(cells.listed, object), np.full(len(cells.texts), np.nan)
    layouts = np.full(len(texts), None)
    if layout is not None:
        # A file's own dates come year first, whatever the layout says.
        is_iso = cells.matches(r"\d{4}-.*") & (not layout.startswith("%Y"))
        # pandas is the quicker, in the years that it has. It would take "today" for a date.
        laid_out = cells.matches(r".*\d.*") & ~cells.typed & ~is_iso
        # Without its first zero, 01122020 would pass for 11 February.
        laid_out &= ~cells.matches(rf"\d{{1,{len(_ANY_DAY.strftime(layout)) - 1}}}")
        read = pd.to_datetime(texts[laid_out], format=layout, errors="coerce", utc=True)
        seconds = read.tz_localize(None).to_numpy("datetime64[s]") - np.datetime64(0, "s")
        days[laid_out], layouts[laid_out] = seconds / np.timedelta64(1, "D"), layout
    left = np.isnan(days)
    days[left] = list(map(_days, texts[left], layouts[left]))
    return days


def _days(text: str, layout: str | None) -> float:
    moment = None
    if layout is not None:
        with suppress(ValueError):
            moment = datetime.strptime(text, layout)
    try:
        moment = moment or datetime.fromisoformat(text if _ISO.fullmatch(text) else _as_iso(text))
    except ValueError:
        return np.nan
    since = moment - (_EPOCH if moment.tzinfo is None else _EPOCH_IN_UTC)
    return (since.days * 86400 + since.seconds) / 86400


def _as_iso(text: str) -> str:
    """Spell a date that leaves no doubt as ISO 8601 does. Any other text becomes empty."""
    if not (found := next(filter(None, (form.fullmatch(text) for form in _SURE)), None)):
        return ""
    month, hour = found["month"].lower(), int(found["hour"] or 0)
    number = int(month) if month.isdecimal() else _MONTH_NAMES.split("|").index(month) + 1
    if found["half"]:
        hour = hour % 12 + 12 * (found["half"].lower() == "pm")
    time = f"{hour:02}{found['rest'] or ''}{found['offset'] or ''}"
    return f"{found['year']}-{number:02}-{found['day']:0>2}T{time}"
