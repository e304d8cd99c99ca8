"""Find the table in a grid: its header, and the rows that hold patients."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from flower_secure.errors import FileError
from flower_secure.tables.cells import Cells, is_number, name_key
from flower_secure.tables.formats import read_grid
from flower_secure.tables.grid import TOP_ROWS, Grid

_TOTALS = {"total", "totals", "grand total", "sum", "average", "mean"}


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


def read_sheet(path: Path, expected: Collection[str] = (), encoding: str | None = None) -> Sheet:
    """Read a file whose header, if it has one, may hold the expected names.

    Columns without a name are called `column_1`, `column_2` and so on.
    """
    return sheet_of(read_grid(path, header_keys(expected), encoding), path, expected)


def header_keys(names: Collection[str]) -> set[str]:
    """A name that is a number could match a patient's row, so no header is found by it."""
    return {name_key(name) for name in names if not is_number(name)}


def sheet_of(grid: Grid, path: Path, expected: Collection[str] = ()) -> Sheet:
    """Do as `read_sheet` does, with a grid from anywhere. Errors name `path`."""
    wanted = header_keys(expected)
    filled = _filled_rows(grid)
    if not len(filled):
        raise FileError(f"{path} has no rows")
    notes = list(grid.notes)
    header, body = grid.names, filled
    if header is None:
        top = _texts(grid, filled[:TOP_ROWS])
        start, has_header = _find_start(top, wanted)
        header = top[start] if has_header else None
        body = filled[start + has_header :]
        if start:
            notes.append(f"{path}: what stands above row {filled[start] + 1} is taken for a title")
        _check_widths(path, grid, filled[start:])
    if not len(body):
        raise FileError(f"{path} has no rows below its header")
    names = list(header or [""] * len(grid.columns))
    columns = [column.take(body) for column in grid.columns]
    _refuse_totals(path, columns, body[-1] + 1)
    if header:
        used = [i for i, name in enumerate(names) if name or columns[i].filled().any()]
        names, columns = [names[i] for i in used], [columns[i] for i in used]
    names = [name or f"column_{number}" for number, name in enumerate(names, 1)]
    labels = {name_key(name): words for name, words in grid.labels.items()}
    return Sheet(path, names, columns, body + 1, header is not None, grid.separator, notes, labels)


def _filled_rows(grid: Grid) -> NDArray[np.intp]:
    filled = np.zeros(len(grid.columns[0].codes) if grid.columns else 0, bool)
    for column in grid.columns:
        if (filled := filled | column.filled()).all():
            break
    return np.flatnonzero(filled)


def _texts(grid: Grid, rows: NDArray[np.intp]) -> list[list[str]]:
    columns = [column.texts.take(column.codes[rows]).to_pylist() for column in grid.columns]
    return [list(row) for row in zip(*columns, strict=True)]


def _find_start(top: list[list[str]], wanted: set[str]) -> tuple[int, bool]:
    """Return the table's first row, and whether that is a header."""
    sizes = [sum(map(bool, row)) for row in top]
    words = ((text for text in row if not is_number(text)) for row in top if wanted)
    matches = [len(wanted.intersection(map(name_key, row))) for row in words]
    if any(matches):
        return max(range(len(top)), key=lambda row: (matches[row], sizes[row])), True
    wide = [row for row, size in enumerate(sizes) if 2 * size > max(sizes)]
    if not _looks_like_names(top[wide[0]], top[wide[0] + 1 :]):
        # Sparse first rows are patients too, unless they hold nothing but words.
        sparse = [row for row in range(wide[0]) if sizes[row] > 1 and _numbers(top[row])]
        return min([*sparse, wide[0]]), False
    start = wide[0]
    # Export details and group names have fewer distinct cells than the header below them.
    for row in wide[1:]:
        if _numbers(top[row]) or not _looks_like_names(top[row], top[row + 1 :]):
            break
        if len(set(top[row][1:]) - {""}) > len(set(top[start][1:]) - {""}):
            start = row
    return start, True


def _numbers(row: Sequence[str]) -> int:
    return sum(map(is_number, row))


def _looks_like_names(row: list[str], below: list[list[str]]) -> bool:
    """Names are words, and do not come again in their own column."""
    others = [other for other in below if other != row]
    repeats = any(text and text == other[i] for other in others for i, text in enumerate(row))
    return not repeats and 3 * _numbers(row) < sum(map(bool, row))


def _check_widths(path: Path, grid: Grid, rows: NDArray[np.intp]) -> None:
    if grid.widths is None:
        return
    widths = grid.widths[rows]
    # A separator at the end of every row, or of the header alone, is harmless.
    backwards = reversed(list(enumerate(grid.columns, 1)))
    named = next(number for number, column in backwards if column.filled()[rows[0]])
    usual = np.bincount(widths).argmax()
    wrong = (widths != widths[0]) & ((widths != usual) | (widths < named))
    for column in grid.columns[widths[0] :]:
        wrong |= column.filled()[rows]
    if wrong.any():
        raise FileError(
            f"{path}, row {rows[wrong.argmax()] + 1}: it has {widths[wrong.argmax()]} fields, and "
            f"row {rows[0] + 1} has {widths[0]}: remove the row if it is no patient, and quote any "
            f"cell that holds a {grid.separator!r}"
        )


def _refuse_totals(path: Path, columns: list[Cells], row: int) -> None:
    for column in columns:
        last = column.codes[-1]
        if text := column.texts[last].as_py():
            if text.casefold().rstrip(":") in _TOTALS and column.counts()[last] == 1:
                raise FileError(f"{path}, row {row}: it seems to be a row of totals: remove it")
            return
