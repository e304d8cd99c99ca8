"""Numbers as people write them, with a decimal point or a decimal comma."""

from collections.abc import Iterable
from functools import cached_property

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from flower_secure.tables.cells import Cells
from flower_secure.tables.sheet import Sheet

# What a lab writes before a limit that it cannot measure beyond.
CENSORED = "[<>≤≥]=? ?"


def parse(cells: Cells, decimal: str) -> NDArray[np.float64]:
    """Read the distinct texts with this decimal mark. What is not a finite number becomes NaN."""
    between = "[ ',]" if decimal == "." else "[ '.]"
    whole = rf"([0-9]+|[1-9][0-9]{{0,2}}({between}[0-9]{{3}})+)"
    fits = cells.matches(
        rf"[-+−]?({whole}([{decimal}][0-9]*)?|[{decimal}][0-9]+)([eE][-+]?[0-9]+)?"
    )
    plain = pc.replace_substring_regex(cells.texts.filter(fits), rf"^\+|{between}", "")
    plain = pc.replace_substring(pc.replace_substring(plain, decimal, "."), "−", "-")
    values = np.full(len(fits), np.nan)
    values[fits] = plain.cast(pa.float64()).to_numpy()
    return np.where(np.isfinite(values), values, np.nan)


def limits_of(cells: Cells) -> Cells:
    """Turn `<5` into `5`."""
    return Cells(
        pc.replace_substring_regex(cells.texts, rf"^{CENSORED}([-\d.,])", r"\1"), cells.codes
    )


class NumberReader:
    """Reads a sheet's numeric columns, and settles what `1,234` and `1.234` mean in them.

    The schema's mark decides, then the column's other cells, then the other numeric columns.
    """

    def __init__(self, sheet: Sheet, names: Iterable[str], decimal: str | None) -> None:
        self._sheet, self._names, self._decimal = sheet, list(names), decimal

    def read(self, name: str, censored: str | None = None) -> NDArray[np.float64]:
        """Return the number, or NaN, for each distinct text of a column.

        `censored` is the schema's rule for the likes of `<5`, which are otherwise NaN.
        """
        cells = self._sheet.column(name)
        if censored is None:
            return self._read(name, cells)
        values = self._read(name, limits_of(cells))
        is_halved = cells.matches("[<≤].*") & (values > 0) & (censored == "half")
        return np.where(is_halved, values / 2, values)

    def _read(self, name: str, cells: Cells) -> NDArray[np.float64]:
        has_points = self._decimal == "." or (not self._decimal and self._sheet.separator == ",")
        if (has_points or self._sheet.separator is None) and cells.plain_numbers is not None:
            return cells.plain_numbers.copy()
        # A workbook's or Parquet file's own numbers come with a point, whatever the schema says.
        is_text = self._sheet.separator is not None
        if is_text and self._decimal:
            return parse(cells, self._decimal)
        point = parse(cells, ".")
        has_comma = cells.matches(".*,.*")
        commas = has_comma.any()
        if not commas and self._sheet.separator in (None, ","):
            return point
        comma = parse(cells, ",")
        if not is_text:
            comma = np.where(has_comma, comma, point)
        marks = {self._decimal} if self._decimal else _proven_marks(point, comma)
        differs = (np.abs(point - comma) > 0)[cells.codes]
        if not marks and differs.any():
            marks = self._marks_of_file
            if not marks and not commas and self._sheet.separator != ";":
                return point
            if len(marks) != 1:
                advice = 'put decimal = "." or decimal = "," in the schema (--decimal)'
                self._sheet.refuse(name, differs, f"the mark may be decimal or thousands: {advice}")
        if len(marks) == 2:
            counts = cells.counts()
            if counts[np.isnan(comma)].sum() < counts[np.isnan(point)].sum():
                marks = {","}
            rarer = np.isnan(comma if marks == {","} else point) & ~np.isnan(np.fmax(point, comma))
            self._sheet.refuse(name, rarer[cells.codes], "decimal points and commas are mixed")
        return comma if marks == {","} else point

    @cached_property
    def _marks_of_file(self) -> set[str]:
        columns = (self._sheet.column(name) for name in self._names)
        return set().union(*(_proven_marks(parse(t, "."), parse(t, ",")) for t in columns))


def _proven_marks(point: NDArray[np.float64], comma: NDArray[np.float64]) -> set[str]:
    """The marks without which some cell is not a number."""
    readings = ((".", point, comma), (",", comma, point))
    return {mark for mark, own, other in readings if (np.isnan(other) & ~np.isnan(own)).any()}
