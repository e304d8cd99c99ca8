"""An xlsx workbook as a grid of text."""

import warnings
import zipfile
from collections.abc import Collection, Iterator
from contextlib import closing
from pathlib import Path
from typing import Any
from xml.etree.ElementTree import iterparse

import openpyxl
from openpyxl.utils import range_boundaries

from flower_secure.tables import limits
from flower_secure.tables.cells import Cells, name_key
from flower_secure.tables.grid import TOP_ROWS, Grid

_UNSEEN = {
    "formula": "a formula has no saved value, so it is missing: open the workbook, and save it",
    "merged": "cells are merged down a column, and each of their rows gets the value",
    "hidden": "a hidden row is read like any other: delete it to leave it out",
}


def read_workbook(path: Path, wanted: Collection[str]) -> Grid:
    """Read the first visible sheet with the most of the wanted column names."""
    with zipfile.ZipFile(path) as archive:
        # zipfile stops at the declared size, so a member cannot unpack to more.
        unpacked = sum(member.file_size for member in archive.infolist())
    limits.check(path, unpacked, limits.WORKBOOK_BYTES, "bytes when unpacked")
    with (
        warnings.catch_warnings(action="ignore"),
        closing(openpyxl.load_workbook(path, read_only=True, data_only=True)) as book,
    ):
        sheets = [sheet for sheet in book.worksheets if sheet.sheet_state == "visible"]
        for sheet in sheets:
            sheet.reset_dimensions()
        chosen = max(sheets, key=lambda sheet: _names_in_a_row(sheet, wanted))
        columns, unseen = _read_columns(path, chosen), dict[str, list[str]]()
        for kind, place in _oddities(chosen):
            unseen.setdefault(kind, []).append(place)
    for place in unseen.get("merged", ()):
        column, top, _, bottom = range_boundaries(place)
        for cells in columns[column - 1 : column]:
            cells[top:bottom] = cells[top - 1 : top] * len(cells[top:bottom])
    notes = [f"{path}: only sheet {sheets.index(chosen) + 1} is read"] * (len(sheets) > 1)
    for kind, (first, *more) in unseen.items():
        notes.append(f"{path}, {first}{f' and {len(more):,} more' * bool(more)}: {_UNSEEN[kind]}")
    return Grid(list(map(Cells.of, columns)), notes=tuple(notes))


def _read_columns(path: Path, sheet: Any) -> list[list[str]]:
    """Only cells with a value count for the limits: one that is just coloured may lie far off."""
    rows: dict[int, list[str]] = {}
    width = 0
    for number, row in enumerate(sheet.iter_rows(values_only=True), 1):
        if filled := len(row) - row.count(None):
            places = (at for at, cell in enumerate(row, 1) if cell is not None)
            end = next(at for seen, at in enumerate(places, 1) if seen == filled)
            limits.check_shape(path, number, width := max(width, end), limits.WORKBOOK_CELLS)
            rows[number] = ["" if cell is None else str(cell) for cell in row[:end]]
    ragged = [rows.get(number, []) for number in range(1, max(rows, default=0) + 1)]
    return [[row[at] if at < len(row) else "" for row in ragged] for at in range(width)]


def _oddities(sheet: Any) -> Iterator[tuple[str, str]]:
    """Find what a spreadsheet shows and a stream of values does not."""
    with sheet._get_source() as source:
        for _, element in iterparse(source):
            tag = element.tag.rpartition("}")[2]
            if tag == "c" and len(element) and element[0].tag.endswith("}f"):
                if element.get("t") != "str" and not element.findtext("{*}v"):
                    yield "formula", f"cell {element.get('r')}"
            elif tag == "mergeCell":
                left, top, right, bottom = range_boundaries(element.attrib["ref"])
                if left == right and top != bottom:
                    yield "merged", element.attrib["ref"]
            elif tag == "row":
                if element.get("hidden") in ("1", "true") and len(element):
                    yield "hidden", f"row {element.get('r')}"
                element.clear()


def _names_in_a_row(sheet: Any, wanted: Collection[str]) -> int:
    top = sheet.iter_rows(max_row=TOP_ROWS, values_only=True)
    names = ({name_key(cell) for cell in row if isinstance(cell, str)} for row in top)
    return max((len(row.intersection(wanted)) for row in names), default=0)
