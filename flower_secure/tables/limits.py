"""How large a table may be. Each limit is checked before the memory is taken."""

from pathlib import Path

from flower_secure.errors import FileError

ROWS = 20_000_000
COLUMNS = 5_000
CELLS = 200_000_000
BYTES = 2**30
LINE_BYTES = 2**20
# A workbook is parsed in Python, some thirty times more slowly than text.
WORKBOOK_BYTES = 2**27
WORKBOOK_CELLS = 10_000_000
VIRTUAL_SITES = 1_000
FEATURE_VALUES = 500_000_000


def check(path: Path, found: int, limit: int, unit: str) -> None:
    if found > limit:
        raise FileError(
            f"{path} has more than {limit:,} {unit}, which is the limit: "
            "export fewer rows or columns"
        )


def check_shape(path: Path, rows: int, columns: int, cells: int = CELLS) -> None:
    check(path, rows, ROWS, "rows")
    check(path, columns, COLUMNS, "columns")
    check(path, rows * columns, cells, "cells")
