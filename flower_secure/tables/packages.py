"""The files of SAS, Stata and SPSS, through pyreadstat. Each kind of missing value is empty."""

import re
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from flower_secure.errors import FileError
from flower_secure.extras import import_extra
from flower_secure.tables import limits
from flower_secure.tables.cells import tidy, value_key
from flower_secure.tables.grid import Grid, typed_cells

READERS = {
    ".dta": "read_dta",
    ".sav": "read_sav",
    ".zsav": "read_sav",
    ".sas7bdat": "read_sas7bdat",
    ".xpt": "read_xport",
}
# Only its display format tells a date from a number, and pyreadstat knows few of those.
_DAYS = re.compile(
    r"%-?t?d.*|(DATE|DAY|DOWNAME|H(EB)?DATE|JUL(DAY|IAN)|PDJUL[GI]|MINGUO|NENGO|MON(NAME|TH|YY)|QTRR?"
    r"|(DDMMYY|MMDDYY|YYMMDD|MMYY|YYMM|YYQR?)[BCDNPSZ]?|YYMON|YEAR|(YY)?WEEK[UVW]|WEEKDAY"
    r"|(WEEK|WORD)DAT[EX]|NLDATE[A-Z]*|([BE]|IS|ND)8601DA|[A-Z]{3}DF(DD|DE|DN|DWN|MN|MY|WDX|WKX)"
    r"|[AEJS]DATE|MOYR|QYR|WKYR)[\d.]*"
)
_MOMENTS = re.compile(
    r"%-?t[cC].*|(DATETIME|(DATE|MDY)AMPM|DT(DATE|MONYY|WKDATX|YEAR|YYQC|WEEKV)|NLDATM[A-Z]*"
    r"|([BE]|IS|ND)8601(D[NTXZ]|LX)|[A-Z]{3}DFDT|YMDHMS)[\d.]*"
)
_TIMES = re.compile(r"(D?TIME|TOD|HHMM|TIMEAMPM|([BE]|IS)8601TM)[\d.]*")
# Stata's half-years, quarters, months and weeks, by how many a year has. They count from 1960.
_PERIODS = {"%th": 2, "%tq": 4, "%tm": 12, "%tw": 52}


def read_package(path: Path, encoding: str | None) -> Grid:
    """SAS keeps its value labels beside the file, in NAME.sas7bcat or formats.sas7bcat."""
    library = import_extra("pyreadstat", "statistical", f"{path} is a statistical package's file")
    read = getattr(library, READERS[path.suffix.lower()])
    try:
        _, layout = read(path, metadataonly=True, encoding=encoding)
        limits.check_shape(path, layout.number_rows or 0, layout.number_columns)
        # Some files do not state their rows.
        most = min(limits.ROWS, limits.CELLS // max(layout.number_columns, 1))
        options = {"row_limit": most + 1, "disable_datetime_conversion": True}
        frame, layout = read(path, encoding=encoding, **options)
        limits.check_shape(path, *frame.shape)
        labels = dict(layout.variable_value_labels)
        catalogs = (path.with_suffix(".sas7bcat"), path.with_name("formats.sas7bcat"))
        if path.suffix.lower() == ".sas7bdat" and (found := [*filter(Path.exists, catalogs)]):
            formats = library.read_sas7bcat(found[0], encoding=encoding)[1].value_labels
            labels = {name: formats.get(own, {}) for name, own in layout.variable_to_label.items()}
    # Its messages may quote a cell.
    except (library.ReadstatError, library.PyreadstatError):
        raise FileError(
            f"{path} is damaged, or not what its extension says, or in another encoding than it "
            "states: name that with --encoding, or with the key encoding"
        ) from None
    columns = []
    for name, kind in layout.readstat_variable_types.items():
        # Written out as a double, a float's 0.1 would get digits that nobody entered.
        values = frame[name].astype("float32") if kind == "float" else frame[name]
        if kind != "string":
            values = _as_shown(values, layout.original_variable_types[name] or "", path)
        columns.append(typed_cells(pa.array(values, from_pandas=True)))
    by_key = {name: _by_key(own) for name, own in labels.items() if own}
    return Grid(columns, names=list(frame), labels=by_key)


def _as_shown(values: Any, shown: str, path: Path) -> Any:
    """Turn counts into dates, if their display format says so. A period becomes its first day."""
    periods, is_day = _PERIODS.get(shown.replace("-", "")[:3]), _DAYS.fullmatch(shown)
    if not (periods or is_day or _MOMENTS.fullmatch(shown) or _TIMES.fullmatch(shown)):
        return values
    counts, start = values.to_numpy(float), np.datetime64("1960-01")
    if periods:
        years, rest = np.divmod(np.floor(counts), periods)
        months, days = (0, 7 * rest) if periods == 52 else (rest * 12 / periods, 0 * rest)
        return start + (12 * years + months).astype("m8[M]") + days.astype("m8[D]")
    # SPSS always counts seconds. The others count days, or else SAS seconds and Stata milliseconds.
    if READERS[path.suffix.lower()] == "read_sav":
        start, unit = np.datetime64("1582-10-14"), 1e6
    else:
        unit = 864e8 if is_day else 1e3 if shown.startswith("%") else 1e6
    moments = start + (counts * unit).round().clip(-1e18, 1e18).astype("m8[us]")
    kind = pa.date32() if is_day else pa.time64("us") if _TIMES.fullmatch(shown) else None
    return pa.array(moments, from_pandas=True).cast(kind or pa.timestamp("us"), safe=False)


def _by_key(labels: dict[Any, str]) -> dict[str, str]:
    return {value_key(str(code)): tidy(label) for code, label in labels.items()}
