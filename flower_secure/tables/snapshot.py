"""A snapshot: a site's rows after they were read and checked, which is all that a run reads.

It is a safetensors file. Its header is one entry of JSON, since safetensors writes several in any
order, and the same rows must give the same bytes.
"""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import safetensors.numpy
from numpy.typing import NDArray

from flower_secure.errors import FileError
from flower_secure.files import check_format
from flower_secure.tables.patients import Patients
from flower_secure.tables.schema import Schema
from flower_secure.tables.table import MISSING, Table

FORMAT = 1
_HEADER, _PATIENTS, _ROWS = "flower-secure-snapshot", "patients", "rows"


def pack_table(
    table: Table, *, with_lots: bool, unread: Mapping[str, NDArray[np.bool_]] | None = None
) -> bytes:
    """Return a table's snapshot.

    Parameters
    ----------
    with_lots
        Keeps the hashes of the patients' ids, from which lots are drawn. Otherwise the patients are
        only numbered, since a hash can confirm a guess.
    unread
        Marks, by column, the cells that the job never reads. They are stored as missing.
    """
    arrays: dict[str, NDArray[Any]] = {
        _PATIENTS: table.patients if with_lots else _numbered(table.patients)
    }
    # A site's own figures name rows by their numbers in the file.
    arrays[_ROWS], values = table.rows.astype(np.int64), table.values()
    for place, (name, column) in enumerate(values.items()):
        cells, blank = column.to_numpy(), np.nan if column.dtype.kind == "f" else MISSING
        arrays[str(place)] = np.where((unread or {}).get(name, False), blank, cells)
    return _pack(arrays, schema=table.schema.digest.hex(), columns=list(values))


def load_table(path: Path, schema: Schema) -> Table:
    """Read what `pack_table` gave for this schema, or raise FileError."""
    header, arrays = _load(path)
    if header.get("schema") != schema.digest.hex():
        raise FileError(f"the snapshot {path} was made with another schema: make it again")
    columns = {name: arrays[str(place)] for place, name in enumerate(header["columns"])}
    return Table(
        schema=schema,
        path=path,
        name=path.stem,
        rows=arrays[_ROWS],
        patients=arrays[_PATIENTS],
        sites=None,
        notes=(),
        _numbers={name: cells for name, cells in columns.items() if cells.dtype.kind == "f"},
        _codes={name: cells for name, cells in columns.items() if cells.dtype.kind != "f"},
    )


def pack_features(rows: Patients, encoding: str) -> bytes:
    """Return the snapshot of images' features. `encoding` is a hash of what computed them."""
    ids = {} if rows.ids is None else {_PATIENTS: _numbered(rows.ids)}
    return _pack({"features": rows.features, "labels": rows.labels, **ids}, encoding=encoding)


def load_features(path: Path) -> tuple[Patients, str]:
    """Read what `pack_features` gave, or raise FileError."""
    header, arrays = _load(path)
    if "encoding" not in header:
        raise FileError(f"the snapshot {path} is of a table, and not of images")
    ids = arrays[_PATIENTS].astype(np.str_) if _PATIENTS in arrays else None
    return Patients(arrays["features"], arrays["labels"], ids), header["encoding"]


def _numbered(ids: NDArray[Any]) -> NDArray[Any]:
    return np.asarray(pd.factorize(ids, sort=True)[0], np.int64)


def _pack(arrays: Mapping[str, NDArray[Any]], **header: object) -> bytes:
    whole = {name: np.ascontiguousarray(array) for name, array in arrays.items()}
    return safetensors.numpy.save(whole, {_HEADER: json.dumps({"format": FORMAT, **header})})


def _load(path: Path) -> tuple[dict[str, Any], dict[str, NDArray[Any]]]:
    try:
        with safetensors.safe_open(path, "numpy") as saved:
            header, names = json.loads(saved.metadata()[_HEADER]), saved.keys()
            check_format(path, "snapshot", header["format"], FORMAT)
            return header, {name: saved.get_tensor(name) for name in names}
    except (OSError, safetensors.SafetensorError, LookupError, TypeError, ValueError):
        raise FileError(
            f"{path} is missing, or is no snapshot: `flower-secure site snapshot` makes one"
        ) from None
