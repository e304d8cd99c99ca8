"""Every cell of a file as text, and the row that names its columns."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from flower_secure.tables.cells import Cells, is_number, name_key

# The header is looked for among so many rows that are not empty.
TOP_ROWS = 100
# What a workbook's values do not show.
FORMULA = "a formula has no saved value: open the workbook in a spreadsheet, and save it"
HIDDEN = "the row is hidden: show it, delete it, or put read_hidden_rows = true in the schema"
MERGED = (
    "the cell is merged with the one above: give each row its own value, or put "
    "fill_merged_cells = true in the schema"
)
SPANNED = "the cell is merged with the one to its left: give each column its own value"


@dataclass(frozen=True, eq=False, repr=False)
class Grid:
    """A file with its titles, header and empty rows.

    A database's rows make one as `Grid([typed_cells(column), ...], names)`.

    Attributes
    ----------
    names
        Set where the format keeps them apart from the rows.
    separator, widths
        Those of a text file. A row's width is its number of fields.
    labels
        By a column's name, the words that a statistical package shows for its codes.
    doubts
        By a problem and a column's place, the rows in which a workbook's value may mislead.
    """

    columns: list[Cells]
    names: list[str] | None = None
    separator: str | None = None
    widths: NDArray[np.int32] | None = None
    labels: Mapping[str, Mapping[str, str]] = field(default_factory=dict)
    doubts: Mapping[tuple[str, int], Sequence[int]] = field(default_factory=dict)

    def filled_rows(self) -> NDArray[np.intp]:
        filled = np.zeros(len(self.columns[0].codes) if self.columns else 0, bool)
        for column in self.columns:
            if (filled := filled | column.filled()).all():
                break
        return np.flatnonzero(filled)

    def texts(self, rows: NDArray[np.intp]) -> list[list[str]]:
        columns = [column.texts.take(column.codes[rows]).to_pylist() for column in self.columns]
        return [list(row) for row in zip(*columns, strict=True)]


def typed_cells(column: pa.Array | pa.ChunkedArray) -> Cells:
    """Write out a column of any type. Bytes that are no text, such as an id's, become hex."""
    if isinstance(column, pa.ChunkedArray):
        column = column.combine_chunks()
    column = getattr(column, "storage", column)
    if pa.types.is_null(column.type):
        column = column.cast(pa.string())
    coded = column.dictionary_encode()
    try:
        texts = coded.dictionary.cast(pa.string())
    except pa.ArrowException:
        values = coded.dictionary.to_pylist()
        texts = pa.array([each.hex() if isinstance(each, bytes) else str(each) for each in values])
    distinct = Cells.of(pa.concat_arrays([texts, pa.array([""])]))
    codes = coded.indices.cast(pa.int32()).fill_null(len(texts)).to_numpy()
    kind = coded.dictionary.type
    is_typed = pa.types.is_primitive(kind) or pa.types.is_decimal(kind)
    return Cells(distinct.texts, distinct.codes[codes], np.array(is_typed))


def is_comment(row: Sequence[str]) -> bool:
    return next(filter(None, row), "").startswith("#")


def find_header(top: Sequence[Sequence[str]], names: Collection[str]) -> tuple[int, int]:
    """Give the number of these names in the first row with the most of them, and that row's place.

    A comment loses a tie. A name that is a number could be a patient's value, and does not count.
    """
    wanted, ranks = {name_key(name) for name in names if not is_number(name)}, [(0, True, 0)]
    for at, row in enumerate(top if wanted else ()):
        ranks.append((len(wanted.intersection(map(name_key, row))), not is_comment(row), -at))
        if ranks[-1][:2] == (len(wanted), True):
            break
    count, _, at = max(ranks)
    return count, -at
