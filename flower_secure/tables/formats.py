"""CSV, TSV, xlsx and Parquet files as grids of text. No cell is interpreted here."""

import csv
import gzip
import io
import warnings
import zipfile
import zlib
from collections import Counter
from collections.abc import Collection, Iterable
from contextlib import closing
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from flower_secure.errors import FileError
from flower_secure.tables import limits
from flower_secure.tables.cells import Cells, name_key

# The header is looked for among so many rows.
TOP_ROWS = 60

_SEPARATORS = "\t;,|"
_SAMPLE_LINES = 200


@dataclass(frozen=True, eq=False, repr=False)
class RawTable:
    """Every cell of a file, with its titles, header and empty rows.

    `names` is set where the format keeps them apart from the rows. `separator` and `widths`, each
    row's number of fields, are set for a text file.
    """

    columns: list[Cells]
    names: list[str] | None = None
    separator: str | None = None
    widths: NDArray[np.int32] | None = None
    notes: tuple[str, ...] = ()


def read_grid(path: Path, wanted: Collection[str]) -> RawTable:
    """Read a file in the format that its extension names. Any unknown one is text.

    Of a workbook's sheets, that is the first with the most of the wanted column names.
    """
    suffix = path.suffix.lower()
    try:
        if path.exists() and not path.is_file():
            raise FileError(f"{path} is not a file")
        limits.check(path, path.stat().st_size, limits.BYTES, "bytes")
        if suffix in (".xls", ".xlsb", ".ods", ".zip"):
            raise FileError(f"{path} is not CSV, TSV, xlsx or Parquet: save it as one of these")
        if suffix in (".xlsx", ".xlsm"):
            return _read_workbook(path, wanted)
        return _read_parquet(path) if suffix in (".parquet", ".pq") else _read_text(path)
    except MemoryError:
        raise FileError(f"{path} cannot be read: there is not enough memory") from None
    except UnicodeDecodeError:
        raise FileError(f"{path} is not UTF-8 text: save it as 'CSV UTF-8'") from None
    except OSError as error:
        raise FileError(f"{path} cannot be read: {error.strerror or 'it is damaged'}") from None
    # The libraries' own messages may quote a cell.
    except (
        EOFError,
        LookupError,
        SyntaxError,
        ValueError,
        zipfile.BadZipFile,
        zlib.error,
    ) as error:
        if str(error).endswith("C error: out of memory"):  # As pandas says it.
            raise FileError(f"{path} cannot be read: there is not enough memory") from None
        raise FileError(f"{path} is damaged, or not what its extension says") from None


def _read_text(path: Path) -> RawTable:
    with gzip.open(path) if path.suffix.lower() == ".gz" else path.open("rb") as file:
        _check_unpacked_size(path, file)
        file.seek(0)
        text = io.TextIOWrapper(file, encoding="utf-8-sig")
        separator = _find_separator(list(islice(text, _SAMPLE_LINES)))
        text.seek(0)
        widths = _count_fields(path, text, separator)
        if not widths.any():
            return RawTable([])
        limits.check_shape(path, len(widths), int(widths.max()))
        text.seek(0)
        frame = pd.read_csv(
            text,
            sep=separator,
            names=range(widths.max()),
            dtype="string[pyarrow]",
            na_filter=False,
            skip_blank_lines=False,
            skipinitialspace=True,
        )
    columns = [Cells.of(frame.pop(number)) for number in list(frame)]
    return RawTable(columns, separator=separator, widths=widths)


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


def _count_fields(path: Path, lines: Iterable[str], separator: str) -> NDArray[np.int32]:
    """pandas pads a short row in silence, which would hide a shifted or cut-off one."""
    widths: list[int] = []
    try:
        for row in csv.reader(lines, delimiter=separator, skipinitialspace=True, strict=True):
            widths.append(len(row))
    except csv.Error:
        raise FileError(
            f"{path}, row {len(widths) + 1}: a quotation mark is not closed or not followed by a "
            f"separator, or a cell has more than {csv.field_size_limit():,} characters"
        ) from None
    return np.array(widths, dtype=np.int32)


def _read_workbook(path: Path, wanted: Collection[str]) -> RawTable:
    import openpyxl

    with zipfile.ZipFile(path) as archive:
        # zipfile stops at the declared size, so a member cannot unpack to more.
        unpacked = sum(member.file_size for member in archive.infolist())
    limits.check(path, unpacked, limits.WORKBOOK_BYTES, "bytes when unpacked")
    rows: list[list[str]] = []
    width = 0
    # Row by row: pandas.read_excel would fill the whole rectangle up to one far-off cell.
    with (
        warnings.catch_warnings(action="ignore"),
        closing(openpyxl.load_workbook(path, read_only=True, data_only=True)) as book,
    ):
        sheets = [sheet for sheet in book.worksheets if sheet.sheet_state == "visible"]
        for sheet in sheets:
            sheet.reset_dimensions()
        chosen = max(sheets, key=lambda sheet: _names_in_a_row(sheet, wanted))
        for row in chosen.iter_rows(values_only=True):
            width = max(width, len(row))
            limits.check_shape(path, len(rows) + 1, width, limits.WORKBOOK_CELLS)
            rows.append(["" if cell is None else str(cell) for cell in row])
    frame = pd.DataFrame([row + [""] * (width - len(row)) for row in rows], dtype=object)
    notes = [f"{path}: only sheet {sheets.index(chosen) + 1} is read"] * (len(sheets) > 1)
    return RawTable([Cells.of(frame[number]) for number in frame], notes=tuple(notes))


def _names_in_a_row(sheet: Any, wanted: Collection[str]) -> int:
    top = sheet.iter_rows(max_row=TOP_ROWS, values_only=True)
    names = ({name_key(cell) for cell in row if isinstance(cell, str)} for row in top)
    return max((len(row.intersection(wanted)) for row in names), default=0)


def _read_parquet(path: Path) -> RawTable:
    import pyarrow as pa
    import pyarrow.parquet as pq

    layout = pq.read_metadata(path)
    limits.check_shape(path, layout.num_rows, layout.num_columns)
    unpacked = sum(layout.row_group(i).total_byte_size for i in range(layout.num_row_groups))
    limits.check(path, unpacked, limits.BYTES, "bytes when unpacked")
    fields = [field for field in pq.read_schema(path) if not field.name.startswith("__index_")]
    names = [field.name for field in fields if not pa.types.is_nested(field.type)]
    columns = []
    # As dictionaries, so that one long text in a million rows is held once.
    with pq.ParquetFile(path, read_dictionary=names) as file:
        for name in names:
            try:
                coded = file.read([name]).column(0).dictionary_encode().combine_chunks()
                texts = coded.dictionary.cast(pa.large_string()).to_pylist()
                codes = coded.indices.cast(pa.int32()).fill_null(len(texts)).to_numpy()
            except pa.ArrowException:
                raise FileError(f"{path}, column {name!r}: it is not text or numbers") from None
            distinct = Cells.of(pd.Series([*texts, ""], dtype=object))
            columns.append(Cells(distinct.texts, distinct.codes[codes]))
    notes = [
        f"{path}, column {field.name!r}: lists and records are not read"
        for field in fields
        if field.name not in names
    ]
    return RawTable(columns, names=names, notes=tuple(notes))
