"""What a draft guesses about a file from all its rows: separator, header and decimal mark.

Reading against a schema makes none of these guesses. It finds the first two by the schema's names.
"""

from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from itertools import takewhile
from pathlib import Path

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from flower_secure.tables.cells import (
    MISSING_KEYS,
    TOP_ROWS,
    find_header,
    in_doubt,
    is_comment,
    is_number,
    limits_of,
    parse,
)
from flower_secure.tables.formats import read_grid
from flower_secure.tables.sheet import Sheet, cut_sheet

# A few typing mistakes must not decide what many other cells mean.
_LEAST_PROOFS, _MOST_DOUBTS_A_PROOF = 10, 10


def guess_sheet(path: Path, expected: Collection[str], encoding: str | None) -> Sheet:
    """Read a file that may have a header, and there perhaps the expected names."""
    grid = read_grid(path, expected, encoding, _guess_separator)
    filled = grid.filled_rows()
    if grid.names is not None or not len(filled):
        return cut_sheet(grid, path, filled, grid.names)
    top = grid.texts(filled[:TOP_ROWS])
    has_header, start = find_header(top, expected)
    if not has_header:
        comments = min(len(list(takewhile(is_comment, top))), len(top) - 1)
        # The header may be the last of them, as in "# age,sex".
        for skipped in dict.fromkeys([comments, max(comments - 1, 0)]):
            has_header, start = _guess_start(top[skipped:])
            start += skipped
            if has_header:
                break
    return cut_sheet(grid, path, filled[start:], top[start] if has_header else None)


def guess_decimal(sheets: Sequence[Sheet], names: Sequence[str]) -> str | None:
    """Give the mark that most of these columns' cells prove, or None if no cell needs the key."""
    columns = [(sheet, name, sheet.column(name)) for sheet in sheets for name in names]
    if all(s.separator != ";" and cells.plain_numbers is not None for s, _, cells in columns):
        return None
    proofs = Counter[str]()
    for *_, cells in columns:
        point, comma = (np.isfinite(parse(limits_of(cells), mark)) for mark in ".,")
        counts = cells.counts()
        proofs.update({".": counts[point & ~comma].sum(), ",": counts[comma & ~point].sum()})
    mark, doubts = max(".,", key=proofs.__getitem__), []
    for sheet, name, cells in columns:
        marks = ".," if mark == "," or sheet.separator == ";" else ","
        doubts.append((sheet, name, in_doubt(cells, marks)[cells.codes]))
    count = sum(rows.sum() for *_, rows in doubts)
    if proofs[mark] < max(min(count, _LEAST_PROOFS), count / _MOST_DOUBTS_A_PROOF):
        advice = 'give --decimal, or put decimal = "." or decimal = "," in the schema'
        for sheet, name, rows in doubts:
            sheet.refuse(name, rows, f"the mark may be decimal or thousands: {advice}")
    return mark if count or mark == "," else None


def first_values(sheet: Sheet, patients: NDArray[np.uint64], ticks: Collection[str]) -> Sheet:
    """Give a row for each patient to draft from: their first values, but any 1 among `ticks`."""
    owners, columns = pd.factorize(patients)[0], []
    for name, cells in zip(sheet.names, sheet.columns, strict=True):
        ranks = 1 * ~cells.among(MISSING_KEYS) + (cells.among(["1"]) if name in ticks else 0)
        rows = pd.Series(ranks[cells.codes]).groupby(owners).idxmax().to_numpy()
        columns.append(cells.take(rows))
    return replace(sheet, columns=columns, rows=sheet.rows[np.unique(owners, return_index=True)[1]])


def _guess_separator(tops: Mapping[str, list[list[str]]]) -> str:
    """Choose the one that cuts the most rows into the same number of fields."""

    def agreeing_rows(separator: str) -> int:
        widths = (len(row) for row in tops[separator] if len(row) > 1 and not is_comment(row))
        return max(Counter(widths).values(), default=0)

    best = max(tops, key=agreeing_rows)
    return best if agreeing_rows(best) else ","


def _guess_start(top: list[list[str]]) -> tuple[bool, int]:
    """Tell whether the table's first row is a header, and give its place."""
    sizes = [sum(map(bool, row)) for row in top]
    wide = [row for row, size in enumerate(sizes) if 2 * size > max(sizes)]
    if not _looks_like_names(top[wide[0]], top[wide[0] + 1 :]):
        # Sparse first rows are patients too, unless they hold nothing but words.
        sparse = [row for row in range(wide[0]) if sizes[row] > 1 and _numbers(top[row])]
        return False, min([*sparse, wide[0]])
    start = wide[0]
    # Export details and group names have fewer distinct cells than the header below them.
    for row in wide[1:]:
        if _numbers(top[row]) or not _looks_like_names(top[row], top[row + 1 :]):
            break
        if len(set(top[row][1:]) - {""}) > len(set(top[start][1:]) - {""}):
            start = row
    return True, start


def _numbers(row: Sequence[str]) -> int:
    return sum(map(is_number, row))


def _looks_like_names(row: list[str], below: list[list[str]]) -> bool:
    """Names are words, and do not come again in their own column."""
    others = [other for other in below if other != row]
    repeats = any(text and text == other[i] for other in others for i, text in enumerate(row))
    return not repeats and 3 * _numbers(row) < sum(map(bool, row))
