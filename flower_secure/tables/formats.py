"""A file of any format as a grid of text."""

import csv
import gzip
import io
import zipfile
import zlib
from collections import Counter
from collections.abc import Collection, Iterable, Iterator
from itertools import islice
from pathlib import Path

import numpy as np
import pyarrow as pa

from flower_secure.errors import FileError, SettingError
from flower_secure.tables import limits, packages
from flower_secure.tables.cells import Cells
from flower_secure.tables.grid import Grid, typed_cells

_SEPARATORS = "\t;,|"
_SAMPLE_LINES, _CELLS_AT_ONCE = 200, 1 << 16
_FORMATS = "CSV, TSV, xlsx, Parquet, or a file of SAS, Stata or SPSS"


def check_encoding(encoding: str) -> str:
    """Raise SettingError unless Python can read text in it."""
    try:
        io.TextIOWrapper(io.BytesIO(), encoding)
    except (LookupError, ValueError):
        raise SettingError("encoding", encoding, "a name such as cp1252, gbk or utf-16") from None
    return encoding


def read_grid(path: Path, wanted: Collection[str], encoding: str | None = None) -> Grid:
    """Read a file in the format that its extension names. Any unknown one is text."""
    suffix = path.suffix.lower()
    check_encoding(encoding or "utf-8")
    try:
        if path.exists() and not path.is_file():
            raise FileError(f"{path} is not a file")
        limits.check(path, path.stat().st_size, limits.BYTES, "bytes")
        if suffix in (".xls", ".xlsb", ".ods", ".zip"):
            raise FileError(f"{path} is not {_FORMATS}: save it as one of these")
        if suffix in (".xlsx", ".xlsm"):
            from flower_secure.tables.workbooks import read_workbook

            return read_workbook(path, wanted)
        if suffix in packages.READERS:
            return packages.read_package(path, encoding)
        return _read_parquet(path) if suffix in (".parquet", ".pq") else _read_text(path, encoding)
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
    except (EOFError, LookupError, SyntaxError, ValueError, zipfile.BadZipFile, zlib.error):
        raise FileError(f"{path} is damaged, or not what its extension says") from None


def _read_text(path: Path, encoding: str | None) -> Grid:
    with gzip.open(path) if path.suffix.lower() == ".gz" else path.open("rb") as file:
        _check_unpacked_size(path, file)
        file.seek(0)
        text = io.TextIOWrapper(file, encoding=encoding or "utf-8-sig")
        separator = _find_separator(list(islice(text, _SAMPLE_LINES)))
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


def _find_separator(lines: list[str]) -> str:
    """Choose the one that cuts the most lines into the same number of fields.

    Commas lose a tie with tabs and semicolons, since they may be decimal marks.
    """

    def agreeing_lines(separator: str) -> int:
        rows = csv.reader(lines, delimiter=separator, skipinitialspace=True)
        try:
            return max(Counter(len(row) for row in rows if len(row) > 1).values(), default=0)
        except csv.Error:
            return 0

    best = max(_SEPARATORS, key=agreeing_lines)
    return best if agreeing_lines(best) else ","


def _read_fields(
    path: Path, lines: Iterable[str], separator: str, widths: list[int]
) -> Iterator[pa.Array]:
    """Yield all fields in a row, and last an empty one. Note each line's number of them.

    pandas pads a short line in silence, which would hide a shifted or cut-off one.
    """
    fields: list[str] = []
    widest = 0
    try:
        for row in csv.reader(lines, delimiter=separator, skipinitialspace=True, strict=True):
            widths.append(len(row))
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


def _read_parquet(path: Path) -> Grid:
    import pyarrow.parquet as pq

    layout = pq.read_metadata(path)
    limits.check_shape(path, layout.num_rows, layout.num_columns)
    unpacked = sum(layout.row_group(i).total_byte_size for i in range(layout.num_row_groups))
    limits.check(path, unpacked, limits.BYTES, "bytes when unpacked")
    fields = [field for field in pq.read_schema(path) if not field.name.startswith("__index_")]
    names = [field.name for field in fields if not pa.types.is_nested(field.type)]
    # As dictionaries, so that one long text in a million rows is held once.
    with pq.ParquetFile(path, read_dictionary=names) as file:
        columns = [typed_cells(file.read([name]).column(0)) for name in names]
    notes = [
        f"{path}, column {field.name!r}: lists and records are not read"
        for field in fields
        if field.name not in names
    ]
    return Grid(columns, names=names, notes=tuple(notes))
