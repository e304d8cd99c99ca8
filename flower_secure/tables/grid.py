"""Every cell of a file as text. No cell is interpreted here."""

from collections.abc import Mapping
from dataclasses import dataclass, field

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from flower_secure.tables.cells import Cells

# The header is looked for among so many rows.
TOP_ROWS = 60


@dataclass(frozen=True, eq=False, repr=False)
class Grid:
    """A file with its titles, header and empty rows.

    `names` is set where the format keeps them apart from the rows. `separator` and `widths`, each
    row's number of fields, are set for a text file. `labels` has, by a column's name, the words
    that a statistical package shows for its codes.

    A database's rows make one as `Grid([typed_cells(column), ...], names)`.
    """

    columns: list[Cells]
    names: list[str] | None = None
    separator: str | None = None
    widths: NDArray[np.int32] | None = None
    notes: tuple[str, ...] = ()
    labels: Mapping[str, Mapping[str, str]] = field(default_factory=dict)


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
    return Cells(distinct.texts, distinct.codes[codes])
