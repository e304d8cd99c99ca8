"""A file of any format as a grid of text."""

import csv
import gzip
import io
import re
import zipfile
import zlib
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from contextlib import suppress
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from flower_secure.errors import FileError, SettingError
from flower_secure.extras import import_extra
from flower_secure.files import refuse_url
from flower_secure.tables import database, limits
from flower_secure.tables.cells import (
    TOP_ROWS,
    Cells,
    Grid,
    find_header,
    tidy,
    typed_cells,
    value_key,
)

# Commas lose a tie with tabs and semicolons, since they may be decimal marks.
_SEPARATORS = "\t;,|"
_SAMPLE_LINES, _CELLS_AT_ONCE = 5 * TOP_ROWS, 1 << 16
_FORMATS = "CSV, TSV, xlsx, Parquet, or a file of SAS, Stata or SPSS"
_DAMAGED = (
    *(ArithmeticError, EOFError, LookupError, SyntaxError, TypeError, ValueError),
    *(zipfile.BadZipFile, zlib.error),
)

Chooser = Callable[[Mapping[str, list[list[str]]]], str]
"""Chooses a separator, given the first rows as each of them would cut them."""

_PACKAGE_READERS = {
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


def check_encoding(encoding: str) -> str:
    """Raise SettingError unless Python can read text in it."""
    try:
        io.TextIOWrapper(io.BytesIO(), encoding)
    except (LookupError, ValueError):
        raise SettingError("encoding", encoding, "a name such as cp1252, gbk or utf-16") from None
    return encoding


def read_grid(
    path: Path, names: Collection[str], encoding: str | None = None, guess: Chooser | None = None
) -> Grid:
    """Read a file in the format that its extension names. Any unknown one is text.

    The names tell a workbook's sheet and, unless a draft gives its `guess`, a text's separator.
    """
    suffix = path.suffix.lower()
    check_encoding(encoding or "utf-8")
    refuse_url(path)
    try:
        if path.exists() and not path.is_file():
            raise FileError(f"{path} is not a file")
        limits.check(path, path.stat().st_size, limits.BYTES, "bytes")
        if suffix in (".xls", ".xlsb", ".ods", ".zip"):
            raise FileError(f"{path} is not {_FORMATS}: save it as one of these")
        if suffix in (".sqlite", ".sqlite3", ".db", ".duckdb"):
            raise FileError(f"{path} is a database: give a .sql file with a query on it instead")
        if suffix in (".xlsx", ".xlsm"):
            from flower_secure.tables.workbooks import read_workbook

            return read_workbook(path, names)
        if database.is_query(path):
            return database.read_query(path)
        if suffix in _PACKAGE_READERS:
            return _read_package(path, encoding)
        if suffix in (".parquet", ".pq"):
            return _read_parquet(path)
        return _read_text(path, encoding, guess or partial(_find_separator, path, names))
    except MemoryError:
        raise FileError(f"{path} cannot be read: there is not enough memory") from None
    except UnicodeError:
        raise FileError(
            f"{path} is not {encoding or 'UTF-8'} text: save it as 'CSV UTF-8', or name its "
            "encoding, such as cp1252, gbk or utf-16, with --encoding or the key encoding"
        ) from None
    except OSError as error:
        raise FileError(f"{path} cannot be read: {error.strerror or 'it is damaged'}") from None
    # The libraries' own messages may quote a cell.
    except _DAMAGED:
        raise FileError(f"{path} is damaged, or not what its extension says") from None


def _read_text(path: Path, encoding: str | None, choose: Chooser) -> Grid:
    with gzip.open(path) if path.suffix.lower() == ".gz" else path.open("rb") as file:
        _check_unpacked_size(path, file)
        file.seek(0)
        text = io.TextIOWrapper(file, encoding=encoding or "utf-8-sig")
        lines = list(islice(text, _SAMPLE_LINES))
        separator = choose({each: list(_top_rows(lines, each)) for each in _SEPARATORS})
        text.seek(0)
        counted: list[int] = []
        cells = pa.concat_arrays(list(_read_fields(path, text, separator, counted)))
    widths = np.array(counted, np.int32)
    starts, empty = np.cumsum(widths, dtype=np.int64) - widths, len(cells) - 1
    places = (np.where(at < widths, starts + at, empty) for at in range(widths.max(initial=0)))
    return Grid([Cells.of(cells.take(each)) for each in places], None, separator, widths)


def _check_unpacked_size(path: Path, file: io.BufferedIOBase) -> None:
    size = lines = 0
    while block := file.read(limits.LINE_BYTES):
        ends = block.count(b"\n") or block.count(b"\r")
        size, lines = size + len(block), lines + ends
        limits.check(path, 0 if ends else len(block) + 1, limits.LINE_BYTES, "bytes in a line")
        limits.check(path, size, limits.BYTES, "bytes when unpacked")
        limits.check(path, lines, limits.ROWS, "rows")


def _top_rows(lines: list[str], separator: str) -> Iterator[list[str]]:
    rows = csv.reader(lines, delimiter=separator, skipinitialspace=True)
    with suppress(csv.Error):
        yield from islice(filter(any, rows), TOP_ROWS)


def _find_separator(path: Path, names: Collection[str], tops: Mapping[str, list[list[str]]]) -> str:
    """Choose the one in the header. Without a header, two rows must agree, so that none decides."""
    headers = {each: find_header(top, names) for each, top in tops.items()}
    best = max(headers, key=lambda each: (headers[each][0], -headers[each][1]))
    if headers[best][0]:
        return best
    fitting = (
        [each for each, top in tops.items() if top[at:] and len(top[at]) >= max(len(names) - 1, 2)]
        for at in (0, 1)
    )
    first, *others = {own[0] for own in fitting if own} or {best}
    if others:
        raise FileError(f"{path} has no header, and its first two rows have different separators")
    return first


def _read_fields(
    path: Path, lines: Iterable[str], separator: str, widths: list[int]
) -> Iterator[pa.Array]:
    """Yield all fields in a row, and last an empty one. Note each line's number of them.

    pandas pads a short line in silence, which would hide a shifted or cut-off one.
    """
    fields: list[str] = []
    widest = line = 0
    rows = csv.reader(lines, delimiter=separator, skipinitialspace=True, strict=True)
    try:
        for row in rows:
            widths.append(len(row))
            if rows.line_num > line + 1 and _holds_rows(row, separator):
                raise FileError(
                    f"{path}, row {len(widths)}: a quotation mark joins lines that each look like "
                    "a row: remove the mark, or if they are one cell, its line breaks"
                )
            line = rows.line_num
            fields += row
            widest = max(widest, len(row))
            if len(fields) > _CELLS_AT_ONCE:
                limits.check_shape(path, len(widths), widest)
                yield pa.array(fields, pa.string())
                fields = []
    except csv.Error:
        raise FileError(
            f"{path}, row {len(widths) + 1}: a quotation mark is not closed or not followed by a "
            f"separator, or a cell has more than {csv.field_size_limit():,} characters"
        ) from None
    limits.check_shape(path, len(widths), widest)
    yield pa.array([*fields, ""], pa.string())


def _holds_rows(row: list[str], separator: str) -> bool:
    """Where text is written without quoting, two stray marks make one cell of the rows between."""
    widths = [line.count(separator) + 1 for line in separator.join(row).split("\n") if line]
    return len(row) > 1 and len(widths) > 1 and {*widths} == {len(row)}


def _read_parquet(path: Path) -> Grid:
    import pyarrow.parquet as pq

    layout = pq.read_metadata(path)
    limits.check_shape(path, layout.num_rows, layout.num_columns)
    unpacked = sum(layout.row_group(i).total_byte_size for i in range(layout.num_row_groups))
    limits.check(path, unpacked, limits.BYTES, "bytes when unpacked")
    fields = [field for field in pq.read_schema(path) if not field.name.startswith("__index_")]
    names = [field.name for field in fields if not pa.types.is_nested(field.type)]
    # As dictionaries, so that one long text in a million rows is held once.
    # In nanoseconds, the default, a year after 2262 would wrap around.
    with pq.ParquetFile(path, read_dictionary=names, coerce_int96_timestamp_unit="us") as file:
        columns = [typed_cells(file.read([name]).column(0)) for name in names]
    return Grid(columns, names)


def _read_package(path: Path, encoding: str | None) -> Grid:
    """SAS keeps its value labels beside the file, in NAME.sas7bcat or formats.sas7bcat."""
    library = import_extra("pyreadstat", "statistical", f"{path} is a statistical package's file")
    read = getattr(library, _PACKAGE_READERS[path.suffix.lower()])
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
    titles = {name: tidy(title) for name, title in layout.column_names_to_labels.items() if title}
    return Grid(columns, names=list(frame), labels=by_key, titles=titles)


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
    if _PACKAGE_READERS[path.suffix.lower()] == "read_sav":
        # Unlike SAS's, its MONTH shows a number from 1 to 12.
        if shown.startswith("MONTH"):
            return values
        start, unit = np.datetime64("1582-10-14"), 1e6
    else:
        unit = 864e8 if is_day else 1e3 if shown.startswith("%") else 1e6
    moments = start + (counts * unit).round().clip(-1e18, 1e18).astype("m8[us]")
    kind = pa.date32() if is_day else pa.time64("us") if _TIMES.fullmatch(shown) else None
    return pa.array(moments, from_pandas=True).cast(kind or pa.timestamp("us"), safe=False)


def _by_key(labels: dict[Any, str]) -> dict[str, str]:
    return {value_key(str(code)): tidy(label) for code, label in labels.items()}
