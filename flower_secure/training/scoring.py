"""`flower-secure score`: new rows or images, with a model from a training or from a study."""

import csv
import io
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Annotated, Any

import numpy as np
from numpy.typing import NDArray
from pydantic import BaseModel, Field, ValidationError
from scipy.special import expit, log_softmax

from flower_secure.analyses.prediction.model import DERIVED, RiskModel
from flower_secure.analyses.prediction.model import FORMAT as STUDY_FORMAT
from flower_secure.errors import FileError, SettingError
from flower_secure.files import check_format, read_tensors
from flower_secure.tables.database import running_queries_once
from flower_secure.tables.draft_layout import guess_decimal
from flower_secure.tables.export import as_text
from flower_secure.tables.features import encode_features
from flower_secure.tables.formats import read_grid
from flower_secure.tables.schema import Schema, parse_schema
from flower_secure.tables.sheet import Sheet, read_sheet
from flower_secure.tables.table import Reading, Table, sheet_for, table_of
from flower_secure.training.choices import MODELS
from flower_secure.training.head import Head
from flower_secure.training.images.backbone import Backbone, BackboneOf01, fetch_backbone
from flower_secure.training.images.reading import read_images
from flower_secure.training.problem import (
    IMAGES_FORMAT,
    IMAGES_KEY,
    MODEL_FORMAT_KEY,
    MODEL_KEY,
    SCHEMA_KEY,
    WITHHELD_KEY,
    WITHHELD_NOTE_KEY,
    Weights,
    require_fit,
)
from flower_secure.training.settings import MOST_IMAGE_SIDE
from flower_secure.training.tables import table_model

Logits = Callable[[Table], NDArray[np.floating]]
Columns = list[tuple[str, list[Any]]]
_BLANK = "no usable feature"


def _open(path: Path) -> tuple[dict[str, str], Weights]:
    return read_tensors(path, "model file", STUDY_FORMAT)


def load_model(path: Path, factory: str | None = None) -> tuple[Logits, Schema]:
    """Read a saved model. Code is imported only by `factory`, never by a name in the file."""
    metadata, weights = _open(path)
    if int(metadata[MODEL_FORMAT_KEY]) == STUDY_FORMAT:
        if factory is not None:
            raise SettingError("model", factory, f"left out, since {path} is a study's model")
        risk_model = RiskModel.read(weights, path)
        return lambda table: risk_model.logits(table)[:, None], risk_model.schema
    if not {SCHEMA_KEY, MODEL_KEY} <= metadata.keys():
        raise FileError(f"{path} holds no schema: it was not trained on tables, or on a backbone")
    if factory is None and metadata[MODEL_KEY] not in MODELS:
        allowed = f"given, since {path} needs code: it names {metadata[MODEL_KEY]!r}"
        raise SettingError("model", None, allowed)
    schema = parse_schema(metadata[SCHEMA_KEY], path)
    model = table_model(factory or metadata[MODEL_KEY], schema)
    require_fit(path, weights, model)
    return lambda table: model.logits(weights, encode_features(table)), schema


@running_queries_once()
def score_file(
    saved: Path,
    data: Path,
    factory: str | None = None,
    copied: Sequence[str] = (),
    backbone: str | None = None,
    show: Callable[[str], object] = print,
    encoding: str | None = None,
    decimal: str | None = None,
) -> tuple[str, Sequence[str]]:
    """Return CSV with a line for each row of `data`, and the notes on reading that file."""
    metadata, weights = _open(saved)
    withheld = metadata[WITHHELD_KEY].split(",") if WITHHELD_KEY in metadata else []
    notes = ["".join(filter(str.isprintable, metadata.get(WITHHELD_NOTE_KEY, "")))] * bool(withheld)
    if IMAGES_KEY in metadata:
        sheet = read_sheet(data, ["file"]) if copied else None
        more = _copy(sheet, copied, sheet.rows) if sheet else []
        captions, logits, classes = _score_images(saved, metadata, weights, data, backbone, show)
        columns: Columns = [("image", list(map(as_text, captions))), *more]
        return _as_csv([*columns, *_scores(saved, logits, classes, withheld)]), notes
    if backbone is not None:
        raise SettingError("backbone", backbone, f"left out, since {saved} was trained on none")
    logits_of, schema = load_model(saved, factory)
    grid = read_grid(data, [column.name for column in schema.columns], encoding or schema.encoding)
    features = [column.name for column in schema.feature_columns]
    sheet = sheet_for(grid, data, schema, features, labelled=False)
    schema = schema.model_copy(update={"decimal": _decimal_mark(sheet, schema, decimal)})
    # The study derived its columns from numbers as they were, and clipped only the results.
    reading = Reading(features) if DERIVED in weights else None
    table = table_of(grid, data, schema, reading, labelled=False)
    columns = [("row", table.rows.tolist()), *_copy(sheet, copied, table.rows)]
    notes += table.notes
    columns += _scores(saved, logits_of(table), schema.classes, withheld)
    if (blank := table.is_blank()).any():
        columns.append(("flag", np.where(blank, _BLANK, "").tolist()))
        place = f"row {table.rows[blank.argmax()]} and {blank.sum() - 1:,} more"
        notes.append(
            f"{data}, {place.removesuffix(' and 0 more')}: {_BLANK}, so the score says nothing"
        )
    return _as_csv(columns), notes


def _decimal_mark(sheet: Sheet, schema: Schema, given: str | None) -> str | None:
    """Give the file's own mark, or the model's if the file leaves it open."""
    if given not in (None, ".", ","):
        raise SettingError("decimal", given, "'.' or ','")
    numbers = [column.name for column in schema.feature_columns if column.type == "number"]
    try:
        return given or guess_decimal([sheet], numbers)
    except FileError:
        if schema.decimal is None:
            raise
        return schema.decimal


def _copy(sheet: Sheet, names: Sequence[str], rows: NDArray[np.intp]) -> Columns:
    places = np.searchsorted(sheet.rows, rows)
    return [(name, [*map(as_text, sheet.column(name).take(places).by_row())]) for name in names]


def _scores(
    saved: Path, logits: NDArray[Any], classes: Sequence[str], withheld: Sequence[str]
) -> Columns:
    """A withheld risk gives way to a score on a scale of logs, which nobody takes for a chance."""
    if not np.isfinite(logits := logits.astype(np.float64)).all():
        raise FileError(f"{saved} gives scores that are not numbers: train it again")
    if logits.shape[1] == 1:
        name, values = ("ranking", logits) if withheld else ("risk", expit(logits))
        return [(name, values[:, 0].round(6).tolist())]
    names = np.array([as_text(name) for name in classes])
    columns: Columns = [("class", names[logits.argmax(axis=1)].tolist())]
    for place, logs in enumerate(log_softmax(logits, axis=1).T):
        name, values = (
            ("ranking for", logs) if str(place) in withheld else ("chance of", np.exp(logs))
        )
        columns.append((f"{name} {classes[place]}", values.round(6).tolist()))
    return columns


def _as_csv(columns: Columns) -> str:
    text = io.StringIO()
    writer = csv.writer(text, lineterminator="\n")
    writer.writerow(as_text(name) for name, _ in columns)
    writer.writerows(zip(*(values for _, values in columns), strict=True))
    return text.getvalue()


class _Described(BaseModel, strict=True):
    format: int = 1
    backbone: str
    side: Annotated[int, Field(ge=1, le=MOST_IMAGE_SIDE)] | None
    classes: Annotated[list[str], Field(min_length=2)]


def _score_images(
    saved: Path,
    metadata: Mapping[str, str],
    weights: Weights,
    data: Path,
    name: str | None,
    show: Callable[[str], object],
) -> tuple[list[str], NDArray[Any], list[str]]:
    """Return each image's caption and logits, and the classes. The file names nothing to fetch."""
    if name is None:
        raise SettingError("backbone", None, f"given: the one that {saved} was trained on")
    try:
        described = _Described.model_validate_json(metadata[IMAGES_KEY])
    except ValidationError:
        raise FileError(f"{saved} is damaged: it does not describe its backbone") from None
    check_format(saved, "model for images", described.format, IMAGES_FORMAT)
    is_of_0_1, classes = described.format == 1, described.classes
    images = read_images(data, labelled=False, as_in_0_1=is_of_0_1)
    backbone = (BackboneOf01 if is_of_0_1 else Backbone)(fetch_backbone(name, show), described.side)
    if backbone.digest != described.backbone:
        raise SettingError("backbone", name, f"the one that {saved} was trained on")
    head = Head.for_classes(backbone.width, len(classes))
    require_fit(saved, weights, head)
    return list(images.captions), head.logits(weights, backbone.features(images)), classes
