"""Find the table in a grid: its header, and the rows that hold patients."""

import re
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import islice
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from flower_secure.errors import FileError
from flower_secure.tables.cells import (
    TOP_ROWS,
    Cells,
    Grid,
    find_header,
    is_comment,
    is_number,
    name_key,
)
from flower_secure.tables.formats import read_grid

_TOTALS = {"total", "totals", "grand total", "sum", "average", "mean"}
# Below a mean may come the likes of a deviation, a median and a range.
_FOOTER_ROWS = 6


@dataclass(frozen=True, eq=False, repr=False)
class Sheet:
    """A file's named columns. `rows` numbers each row as a spreadsheet would show it."""

    path: Path
    names: list[str]
    columns: list[Cells]
    rows: NDArray[np.intp]
    has_header: bool
    separator: str | None
    notes: list[str]
    labels: Mapping[str, Mapping[str, str]] = field(default_factory=dict)
    titles: Mapping[str, str] = field(default_factory=dict)

    @cached_property
    def _places(self) -> dict[str, list[int]]:
        places: dict[str, list[int]] = {}
        for at, name in enumerate(self.names):
            places.setdefault(name_key(name), []).append(at)
        return places

    def count(self, name: str) -> int:
        """Tell how many columns have this name."""
        return len(self._places.get(name_key(name), ()))

    def column(self, name: str) -> Cells:
        found = self._places.get(name_key(name), [])
        if len(found) != 1:
            problem = "more than one column has this name" if found else "there is no such column"
            if not found and not self.has_header:
                problem += f": with no header they are {self.names[0]!r} to {self.names[-1]!r}"
            raise FileError(f"{self.path}, column {name!r}: {problem}")
        return self.columns[found[0]]

    def place(self, name: str, marked: NDArray[np.bool_]) -> str:
        """Say where the marked rows of a column are, and not what they hold."""
        more = int(marked.sum()) - 1
        row = f"row {self.rows[marked.argmax()]}" + f" and {more:,} more" * (more > 0)
        return f"{self.path}, {row}, column {name!r}"

    def refuse(self, name: str, marked: NDArray[np.bool_], problem: str) -> None:
        """Raise FileError if any row is marked."""
        if marked.any():
            raise FileError(f"{self.place(name, marked)}: {problem}")

    def note(self, name: str, marked: NDArray[np.bool_], what: str) -> None:
        """Add a note if any row is marked."""
        if marked.any():
            self.notes.append(f"{self.place(name, marked)}: {what}")


def read_sheet(path: Path, names: Sequence[str], encoding: str | None = None) -> Sheet:
    """Read a file whose header has some of these names."""
    return sheet_of(read_grid(path, names, encoding), path, names, names)


def sheet_of(
    grid: Grid,
    path: Path,
    names: Sequence[str],
    needed: Collection[str],
    *,
    by_position: Collection[Sequence[str]] = (),
    settled: Collection[str] = (),
) -> Sheet:
    """Find the header by its names, so that no patient's row has a say. Errors name `path`.

    `needed` are the columns that will be read, and any of the grid's doubts about them is an error
    unless it is `settled`. A file without a header has one of the lists of names in `by_position`.
    """
    filled, header, start = grid.filled_rows(), grid.names, 0
    if header is None and len(filled):
        top = grid.texts(filled[:TOP_ROWS])
        count, start = find_header(top, names)
        if by_position and (2 * count <= len(names) or not all(map(is_comment, top[:start]))):
            start = 0
        elif count:
            header = top[start]
        else:
            advice = "add one, or put header = false in the schema"
            problem = f"it is not a header with the columns that are expected: {advice}"
            raise FileError(f"{path}, row {filled[0] + 1}: {problem}")
        for at, row in enumerate(top[:start]):
            _check_title(f"{path}, row {filled[at] + 1}", row, top[start], needed)
    sheet = cut_sheet(grid, path, filled[start:], header)
    if header is None:
        sheet = replace(sheet, names=(header := _names_by_position(sheet, by_position)))
    keys = {*map(name_key, needed)}
    for (problem, at), rows in grid.doubts.items():
        if problem not in settled and at < len(header) and name_key(header[at]) in keys:
            sheet.refuse(header[at], np.isin(sheet.rows - 1, rows), problem)
    return sheet


def cut_sheet(grid: Grid, path: Path, rows: NDArray[np.intp], header: list[str] | None) -> Sheet:
    """Take these rows, of which the first is the header unless the grid has its names apart.

    A column without a name is called by its place: `column_1`, `column_2` and so on.
    """
    if not len(rows):
        raise FileError(f"{path} has no rows")
    _check_widths(path, grid, rows, header is not None)
    body = rows[header is not None and grid.names is None :]
    if not len(body):
        raise FileError(f"{path} has no rows below its header")
    columns = [column.take(body) for column in grid.columns]
    for at in range(-1, -1 - min(len(body), _FOOTER_ROWS), -1):
        _refuse_footer(path, columns, at, body[at] + 1)
    given = header or [""] * len(columns)
    used = [at for at, name in enumerate(given) if name or not header or columns[at].filled().any()]
    names, columns = [given[at] or f"column_{at + 1}" for at in used], [columns[at] for at in used]
    labels = {name_key(name): words for name, words in grid.labels.items()}
    layout = (header is not None, grid.separator)
    return Sheet(path, names, columns, body + 1, *layout, [], labels, grid.titles)


def _check_title(place: str, row: list[str], header: list[str], needed: Collection[str]) -> None:
    """What stands above the header is skipped, so it must be neither a patient nor a header."""
    if is_comment(row):
        return
    is_header = find_header([row], needed)[0] >= max(find_header([header], needed)[0], 1)
    is_wide = 2 * sum(map(bool, row)) > max(sum(map(bool, header)), 4)
    if is_header or (is_wide and any(map(is_number, row))):
        raise FileError(
            f"{place}: it looks like a {'header' if is_header else 'patient'}, and stands above "
            "the header: move it, delete it, or begin it with #"
        )


def _names_by_position(sheet: Sheet, choices: Collection[Sequence[str]]) -> list[str]:
    place, width = f"{sheet.path}, row {sheet.rows[0]}", len(sheet.columns)
    filled = [column.filled() for column in sheet.columns]
    if width > 2 and sum(each[0] for each in filled) == 1:
        raise FileError(f"{place}: it seems to be a title, and there is no header: delete it")
    names = next((each for each in choices if len(each) <= width), None)
    if names is None or any(each.any() for each in filled[len(names) :]):
        expected = max(map(len, choices))
        raise FileError(
            f"{place}: it has {width} columns and no header, and the schema has {expected}"
        )
    return list(names)


def _check_widths(path: Path, grid: Grid, rows: NDArray[np.intp], has_header: bool) -> None:
    if grid.widths is None:
        return
    widths = grid.widths[rows]
    # A separator at the end of every row, or of the header alone, is harmless.
    backwards = reversed(list(enumerate(grid.columns, 1)))
    named = next(number for number, column in backwards if column.filled()[rows[0]])
    usual = np.bincount(widths[len(widths) > 2 :]).argmax()
    wrong = widths < named
    for column in grid.columns[widths[0] :]:
        wrong |= column.filled()[rows]
    model = 0
    if not wrong.any():
        # Among the other rows, one that is as wide as the header alone has been shifted too.
        wrong, model = widths != usual, int((widths == usual).argmax())
        wrong[0] &= not has_header
    if wrong.any():
        raise FileError(
            f"{path}, row {rows[wrong.argmax()] + 1}: it has {widths[wrong.argmax()]} fields, and "
            f"row {rows[model] + 1} has {widths[model]}: remove the row if it is no patient, and "
            f"quote any cell that holds a {grid.separator!r}"
        )


def _refuse_footer(path: Path, columns: list[Cells], at: int, row: int) -> None:
    """Totals, or a sentence alone in the last row, could pass for a patient."""
    filled = (cells for cells in columns if cells.texts[cells.codes[at]].as_py())
    first, *others = islice(filled, 2)
    text, is_single = first.texts[first.codes[at]].as_py(), first.counts()[first.codes[at]] == 1
    is_note = (
        at == -1 and len(columns) > 2 and not others and re.search(r"[^\W\d]{3}:? |^#\D", text)
    )
    if is_single and (is_note or text.casefold().rstrip(":") in _TOTALS):
        what = "a footnote" if is_note else "a row of totals"
        raise FileError(f"{path}, row {row}: it seems to be {what}: remove it")
