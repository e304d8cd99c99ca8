"""The files of SAS, Stata and SPSS, through pyreadstat. Each kind of missing value is empty."""

from pathlib import Path
from typing import Any

import pyarrow as pa

from flower_secure.errors import FileError
from flower_secure.extras import import_extra
from flower_secure.tables import limits
from flower_secure.tables.cells import tidy, value_key
from flower_secure.tables.grid import Grid, typed_cells

READERS = {
    ".dta": "read_dta",
    ".sav": "read_sav",
    ".zsav": "read_sav",
    ".sas7bdat": "read_sas7bdat",
    ".xpt": "read_xport",
}


def read_package(path: Path, encoding: str | None) -> Grid:
    """SAS keeps its value labels beside the file, in NAME.sas7bcat or formats.sas7bcat."""
    library = import_extra("pyreadstat", "statistical", f"{path} is a statistical package's file")
    read = getattr(library, READERS[path.suffix.lower()])
    try:
        _, layout = read(path, metadataonly=True, encoding=encoding)
        limits.check_shape(path, layout.number_rows or 0, layout.number_columns)
        frame, layout = read(path, encoding=encoding)
        labels = dict(layout.variable_value_labels)
        catalogs = (path.with_suffix(".sas7bcat"), path.with_name("formats.sas7bcat"))
        if path.suffix.lower() == ".sas7bdat" and (found := [*filter(Path.exists, catalogs)]):
            formats = library.read_sas7bcat(found[0], encoding=encoding)[1].value_labels
            labels = {name: formats.get(own, {}) for name, own in layout.variable_to_label.items()}
    # Its messages may quote a cell.
    except (library.ReadstatError, library.PyreadstatError):
        raise FileError(
            f"{path} is damaged, or not what its extension says, or in another encoding than it "
            "states: name that with --encoding, or with the key encoding"
        ) from None
    columns = []
    for name, kind in layout.readstat_variable_types.items():
        # Written out as a double, a float's 0.1 would get digits that nobody entered.
        values = frame[name].astype("float32") if kind == "float" else frame[name]
        columns.append(typed_cells(pa.array(values, from_pandas=True)))
    by_key = {name: _by_key(own) for name, own in labels.items() if own}
    return Grid(columns, names=list(frame), labels=by_key)


def _by_key(labels: dict[Any, str]) -> dict[str, str]:
    return {value_key(str(code)): tidy(label) for code, label in labels.items()}
