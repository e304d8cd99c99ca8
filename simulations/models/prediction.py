"""Score new rows with a model that was trained on tables, in rounds or by a study."""

import csv
import io
from collections.abc import Callable, Sequence
from pathlib import Path

import numpy as np
from numpy.typing import NDArray
from safetensors import SafetensorError, safe_open
from scipy.special import expit, softmax

from flower_secure.analyses.prediction.model import FORMAT as STUDY_FORMAT
from flower_secure.analyses.prediction.model import RiskModel
from flower_secure.errors import FileError, SettingError
from flower_secure.files import check_format
from flower_secure.simulations.app.settings import MODELS
from flower_secure.simulations.models.problem import (
    MODEL_FORMAT_KEY,
    MODEL_KEY,
    SCHEMA_KEY,
    Weights,
)
from flower_secure.simulations.models.table_models import table_model
from flower_secure.tables.export import as_text
from flower_secure.tables.features import encode_features
from flower_secure.tables.schema import Schema
from flower_secure.tables.schema_file import parse_schema
from flower_secure.tables.sheet import read_sheet
from flower_secure.tables.table import Table, read_table

Logits = Callable[[Table], NDArray[np.floating]]


def load_model(path: Path, factory: str | None = None) -> tuple[Logits, Schema]:
    """Read a saved model. Code is imported only by `factory`, never by a name in the file."""
    try:
        path.open("rb").close()  # safetensors would call every fault a missing file.
    except OSError as error:
        raise FileError(f"{path} cannot be read as a safetensors file: {error.strerror}") from None
    try:
        with safe_open(path, "numpy") as saved:
            metadata, names = saved.metadata() or {}, saved.keys()
            weights = {name: saved.get_tensor(name) for name in names}
    except (OSError, SafetensorError, TypeError):
        raise FileError(f"{path} cannot be read as a safetensors file") from None
    written = metadata.get(MODEL_FORMAT_KEY, "")
    version = int(written) if written.isdecimal() else None
    check_format(path, "model file", version, STUDY_FORMAT)
    if version == STUDY_FORMAT:
        if factory is not None:
            raise SettingError("model", factory, f"left out, since {path} is a study's model")
        risk_model = RiskModel.read(weights, path)
        return lambda table: risk_model.logits(table)[:, None], risk_model.schema
    if not {SCHEMA_KEY, MODEL_KEY} <= metadata.keys():
        raise FileError(f"{path} holds no schema: it was not trained on tables")
    if factory is None and metadata[MODEL_KEY] not in MODELS:
        allowed = f"given, since {path} needs code: it names {metadata[MODEL_KEY]!r}"
        raise SettingError("model", None, allowed)
    schema = parse_schema(metadata[SCHEMA_KEY], path)
    model = table_model(factory or metadata[MODEL_KEY], schema)
    if _shapes(weights) != _shapes(model.initial_weights(0)):
        raise FileError(f"{path} has weights that do not fit the model and the schema")
    return lambda table: model.logits(weights, encode_features(table)), schema


def score_file(
    saved: Path, data: Path, factory: str | None = None, copied: Sequence[str] = ()
) -> tuple[str, Sequence[str]]:
    """Return CSV with a line for each row of `data`, and the notes on reading that file."""
    logits_of, schema = load_model(saved, factory)
    table = read_table(data, schema, labelled=False)
    logits = logits_of(table).astype(np.float64)
    columns = [("row", table.rows.tolist())]
    if copied:
        sheet = read_sheet(data, [column.name for column in schema.columns])
        for name in copied:
            cells = sheet.column(name)
            columns.append((name, cells.texts.map(as_text).to_numpy()[cells.codes].tolist()))
    if logits.shape[1] == 1:
        columns.append(("risk", expit(logits[:, 0]).round(6).tolist()))
    else:
        classes = np.array([as_text(name) for name in schema.classes])
        columns.append(("class", classes[logits.argmax(axis=1)].tolist()))
        for name, chances in zip(schema.classes, softmax(logits, axis=1).T, strict=True):
            columns.append((f"chance of {name}", chances.round(6).tolist()))
    text = io.StringIO()
    writer = csv.writer(text, lineterminator="\n")
    writer.writerow(as_text(name) for name, _ in columns)
    writer.writerows(zip(*(values for _, values in columns), strict=True))
    return text.getvalue(), table.notes


def _shapes(weights: Weights) -> dict[str, tuple[int, ...]]:
    return {name: values.shape for name, values in weights.items()}
