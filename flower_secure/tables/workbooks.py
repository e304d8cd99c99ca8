"""An xlsx workbook as a grid of text."""

import warnings
import zipfile
from collections import defaultdict
from collections.abc import Collection, Iterator
from contextlib import closing
from itertools import islice
from pathlib import Path
from typing import Any
from xml.etree.ElementTree import iterparse

import numpy as np
import openpyxl
import pyarrow as pa
from openpyxl.utils import range_boundaries
from openpyxl.worksheet._reader import WorkSheetParser

from flower_secure.errors import FileError
from flower_secure.tables import limits
from flower_secure.tables.cells import (
    FORMULA,
    HIDDEN,
    MERGED,
    SPANNED,
    TOP_ROWS,
    Cells,
    Grid,
    find_header,
    tidy,
)

# A spreadsheet keeps 15 digits of a number.
_ROUNDED_FROM = 1e15


def read_workbook(path: Path, names: Collection[str]) -> Grid:
    """Read the visible sheet with the most of these names in a row."""
    with zipfile.ZipFile(path) as archive:
        # zipfile stops at the declared size, so a member cannot unpack to more.
        unpacked = sum(member.file_size for member in archive.infolist())
    limits.check(path, unpacked, limits.WORKBOOK_BYTES, "bytes when unpacked")
    with (
        warnings.catch_warnings(action="ignore"),
        closing(openpyxl.load_workbook(path, read_only=True, data_only=True)) as book,
    ):
        sheets = [_Sheet(path, each) for each in book.worksheets if each.sheet_state == "visible"]
        ranks = [sheet.rank(names) for sheet in sheets] if len(sheets) > 1 else [(0, 0)]
        best = max(ranks)
        if sum(2 * count > max(best[0], 2) for count, _ in ranks) > 1:
            raise FileError(
                f"{path} has the columns in several sheets: join their rows in one, or hide the "
                "other sheets"
            )
        return sheets[ranks.index(best)].grid()


class _Sheet:
    """Uses openpyxl's parser itself: its rows come with every gap filled, and without formulas."""

    def __init__(self, path: Path, sheet: Any) -> None:
        self._path, self._sheet = path, sheet
        self._hidden: list[int] = []
        self._merged: list[str] = []
        self._doubts = defaultdict[tuple[str, int], list[int]](list)

    def rank(self, names: Collection[str]) -> tuple[int, int]:
        """Count the names in its header, and its first rows: a cover has few."""
        top = [list(map(str, row.values())) for _, row in islice(self._rows(), TOP_ROWS)]
        return find_header(top, names)[0], len(top)

    def grid(self) -> Grid:
        """Read the sheet's cells.

        Only cells with a value count for the limits: a coloured one may lie far off.
        """
        rows, height, width = dict[int, dict[int, Any]](), 0, 0
        for at, row in self._rows():
            rows[at], height, width = row, max(height, at + 1), max(width, max(row) + 1)
            limits.check_shape(self._path, height, width, limits.WORKBOOK_CELLS)
        # Each text is held once, however many cells share it.
        texts, codes = [{("", False): 0} for _ in range(width)], np.zeros((width, height), np.int32)
        for at, row in rows.items():
            for column, value in row.items():
                known, text = texts[column], (str(value), not isinstance(value, str))
                codes[column, at] = known.setdefault(text, len(known))
        covered = 0
        for place in self._merged:
            left, top, right, bottom = range_boundaries(place)
            covered += max(codes[left - 1 : right, top - 1 : bottom].size, 1)
            limits.check(self._path, covered, limits.WORKBOOK_CELLS, "merged cells")
            if left <= width and top <= height:
                codes[left - 1, top:bottom] = codes[left - 1, top - 1]
                self._doubts[MERGED, left - 1] += range(top, min(bottom, height))
                for column in range(left, min(right, width)):
                    self._doubts[SPANNED, column] += range(top - 1, min(bottom, height))
        doubts = self._doubts | {(HIDDEN, at): self._hidden for at in range(width) if self._hidden}
        columns = [
            Cells(
                pa.array([tidy(text) for text, _ in known]),
                own,
                np.array([is_typed for _, is_typed in known]),
                _ROUNDED_FROM,
            )
            for known, own in zip(texts, codes, strict=True)
        ]
        return Grid(columns, doubts=doubts)

    def _rows(self) -> Iterator[tuple[int, dict[int, Any]]]:
        """Yield each filled row's place and values, and note what those do not show."""
        book = self._sheet.parent
        formats = book.epoch, book._date_formats, book._timedelta_formats
        parser = WorkSheetParser(None, self._sheet._shared_strings, True, *formats)
        with self._sheet._get_source() as source:
            for _, element in iterparse(source):
                if element.tag.endswith("}mergeCell"):
                    self._merged.append(element.attrib["ref"])
                elif element.tag.endswith("}row"):
                    number, cells = parser.parse_row(element)
                    limits.check(self._path, number, limits.ROWS, "rows")
                    if element.get("hidden") in ("1", "true"):
                        self._hidden.append(number - 1)
                    row = {}
                    for cell, stored in zip(cells, element, strict=True):
                        if cell["value"] is not None:
                            row[cell["column"] - 1] = cell["value"]
                        elif stored.get("t") != "str" and stored.find("{*}f") is not None:
                            row[cell["column"] - 1] = "#N/A"
                            self._doubts[FORMULA, cell["column"] - 1].append(number - 1)
                    element.clear()
                    if row:
                        yield number - 1, row
