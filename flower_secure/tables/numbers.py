"""Numbers as people write them, with a decimal point or a decimal comma."""

from collections.abc import Iterable
from functools import cached_property

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from flower_secure.tables.sheet import Sheet


def parse(texts: pd.Series, decimal: str) -> NDArray[np.float64]:
    """Read texts with this decimal mark. What is not a finite number becomes NaN."""
    between = "[ ',]" if decimal == "." else "[ '.]"
    whole = rf"([0-9]+|[1-9][0-9]{{0,2}}({between}[0-9]{{3}})+)"
    pattern = rf"[-+−]?({whole}([{decimal}][0-9]*)?|[{decimal}][0-9]+)([eE][-+]?[0-9]+)?"
    fits = texts.str.fullmatch(pattern).to_numpy(bool)
    plain = texts[fits].str.replace(between, "", regex=True)
    plain = plain.str.replace(decimal, ".").str.replace("−", "-").str.lstrip("+")
    values = np.full(len(texts), np.nan)
    values[fits] = plain.astype("float64[pyarrow]").to_numpy(np.float64)
    return np.where(np.isfinite(values), values, np.nan)


class NumberReader:
    """Reads a sheet's numeric columns, and settles what `1,234` and `1.234` mean in them.

    The schema's mark decides, then the column's other cells, then the other numeric columns.
    """

    def __init__(self, sheet: Sheet, names: Iterable[str], decimal: str | None) -> None:
        self._sheet, self._names, self._decimal = sheet, list(names), decimal

    def read(self, name: str) -> NDArray[np.float64]:
        """Return the number, or NaN, for each distinct text of a column."""
        cells = self._sheet.column(name)
        # A workbook's or Parquet file's own numbers come with a point, whatever the schema says.
        is_text = self._sheet.separator is not None
        if is_text and self._decimal:
            return parse(cells.texts, self._decimal)
        point = parse(cells.texts, ".")
        has_comma = cells.texts.str.contains(",", regex=False).to_numpy(bool)
        commas = has_comma.any()
        if not commas and self._sheet.separator in (None, ","):
            return point
        comma = parse(cells.texts, ",")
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
        columns = (self._sheet.column(name).texts for name in self._names)
        return set().union(*(_proven_marks(parse(t, "."), parse(t, ",")) for t in columns))


def _proven_marks(point: NDArray[np.float64], comma: NDArray[np.float64]) -> set[str]:
    """The marks without which some cell is not a number."""
    readings = ((".", point, comma), (",", comma, point))
    return {mark for mark, own, other in readings if (np.isnan(other) & ~np.isnan(own)).any()}
