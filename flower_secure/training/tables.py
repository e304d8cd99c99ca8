"""The problem for a table: its schema, and logistic regression, an MLP or the user's own model."""

import hashlib
import json
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from flower_secure.errors import FileError, SettingError
from flower_secure.models.design import Design
from flower_secure.tables.cells import name_key, value_key
from flower_secure.tables.drafting import GIVES_AWAY, draft_schema
from flower_secure.tables.features import feature_names
from flower_secure.tables.outcomes import default_event
from flower_secure.tables.patients import NOBODY, Patients
from flower_secure.tables.schema import Schema, build_schema, load_schema, schema_text
from flower_secure.training.choices import split_values
from flower_secure.training.problem import (
    ENCODING_KEY,
    MODEL_KEY,
    SCHEMA_KEY,
    Classifier,
    Outputs,
    Problem,
    Recipe,
    Weights,
)
from flower_secure.training.settings import Settings
from flower_secure.training.table_recipe import emphasis_of, table_recipe

if TYPE_CHECKING:
    from torch import nn

# The logit of a class that no training row has.
_NEVER = -30.0

DRAFTED = (
    "The schema was drafted from the patients' rows, and ε does not cover that step: its ranges "
    "and categories are also in the model's file."
)
BY_ROW = "There is no patient column, so each row counts as a patient."
BY_PATIENT = (
    "Under noise a patient's rows count as one in training, and the scores count rows. In setting "
    "the mean risk, a patient counts as several rows only as far as the noise allows."
)

_ENCODING_KEYS = {"type", "range", "centre", "spread", "missing_share", "other", "shares"}

_POOLED_EPOCHS = 10


@dataclass(frozen=True)
class LogisticModel:
    """The `Model` whose weights are those of `torch.nn.Linear(features, outputs)`."""

    features: int
    outputs: int = 1

    def build(self) -> "nn.Module":
        from torch import nn

        return nn.Linear(self.features, self.outputs)

    def initial_weights(self, seed: int) -> Weights:
        weight = np.random.default_rng(seed).normal(scale=0.01, size=(self.outputs, self.features))
        return {"weight": weight.astype(np.float32), "bias": np.zeros(self.outputs, np.float32)}

    def logits(self, weights: Weights, features: NDArray[Any]) -> NDArray[Any]:
        return np.asarray(features @ weights["weight"].T + weights["bias"])

    def pooled_weights(self, patients: Patients, seed: int) -> Weights:
        # Loading it takes a second, which no site and no round should wait for.
        from sklearn.linear_model import LogisticRegression

        fitted = LogisticRegression(max_iter=1000).fit(patients.features, patients.labels)
        if self.outputs == 1:
            return {"weight": fitted.coef_, "bias": fitted.intercept_}
        weight, bias = np.zeros((self.outputs, self.features)), np.full(self.outputs, _NEVER)
        seen = fitted.classes_.astype(int)
        bias[seen] = 0
        # For two classes, scikit-learn fits only the second against the first.
        rows = seen[-len(fitted.coef_) :]
        weight[rows], bias[rows] = fitted.coef_, fitted.intercept_
        return {"weight": weight, "bias": bias}


def table_problem(settings: Settings, schema: Schema) -> Problem:
    """Return all of the problem but its rows, which a deployment's coordinator never has."""
    if not feature_names(schema):
        reasons = "".join(f". {note.rstrip('.')}" for note in draft_notes(schema))
        raise FileError(f"the schema leaves no number or category to learn from{reasons}")
    used = [column.name for column in schema.feature_columns]
    read = {*used, schema.label_column.name}
    model, recipe = table_training(settings, schema)
    return Problem(
        title=f"Predicting {schema.label!r} from your tables",
        generated=False,
        sites=[],
        test=NOBODY,
        model=model,
        recipe=recipe,
        classes=schema.classes,
        columns_used=used,
        columns_left_out=[c.name for c in schema.columns if c.name not in read],
        drafted_schema=schema.drafted,
        unit_name=None if schema.patient_column or settings.is_deployment else "row at one site",
        notes=list(_notes(schema)),
        metadata={
            SCHEMA_KEY: schema_text(schema),
            MODEL_KEY: settings.model,
            ENCODING_KEY: encoding_digest(schema),
        },
    )


def _notes(schema: Schema) -> Iterator[str]:
    if schema.drafted:
        yield DRAFTED
    yield BY_ROW if schema.patient_column is None else BY_PATIENT
    if len(schema.classes) == 2:
        yield f"The risk is that of {schema.label!r} being {schema.classes[1]!r}."


def draft_notes(schema: Schema) -> Iterator[str]:
    """Name the columns that a draft left out, because they give the label away."""
    for column in schema.columns:
        if not column.is_read and column.note.startswith(GIVES_AWAY):
            yield f"{column.name!r}: {column.note}"


def run_schema(settings: Settings) -> Schema:
    """Beside a schema file, the settings may name what the file leaves open, and drop columns."""
    if (path := settings.schema_file) is not None:
        schema = _complete(load_schema(path), settings, path)
    else:
        schema = draft_schema(
            settings.files,
            label=settings.label,
            positive=split_values(settings.positive),
            patient_column=settings.patient_column,
            site_column=settings.site_column,
            drop=split_values(settings.drop),
            encoding=settings.encoding,
        )
    if schema.label is None:
        raise SettingError("label", None, "the column to predict, since the schema names none")
    return schema


def encoding_digest(schema: Schema) -> str:
    """Be equal for schemas with the same features, classes and unit of privacy.

    What only describes a site's file, such as its missing-value marks, may differ.
    """
    columns = [
        [name_key(c.name), [*map(c.key, c.categories)], c.model_dump(include=_ENCODING_KEYS)]
        for c in schema.feature_columns
    ]
    label = schema.label_column
    key = label.key if label.similar == "different" else value_key
    classes = [name_key(label.name), *map(key, schema.classes)]
    text = json.dumps([columns, classes, schema.patient_column is not None], sort_keys=True)
    return hashlib.sha256(text.encode()).hexdigest()


def _complete(schema: Schema, settings: Settings, path: Path) -> Schema:
    fields = schema.model_dump()
    columns = {column["name"]: column for column in fields["columns"]}
    for role in ("label", "patient_column", "site_column"):
        if (given := getattr(settings, role)) is None:
            continue
        if fields[role] is not None and name_key(fields[role]) != name_key(given):
            allowed = f"left unset, or the schema's {fields[role]!r}"
            raise SettingError(role.replace("_", "-"), given, allowed)
        fields[role] = given
    fields["encoding"] = settings.encoding or schema.encoding
    if positive := split_values(settings.positive):
        if schema.positive and {*map(value_key, positive)} != {*map(value_key, schema.positive)}:
            raise SettingError("positive", settings.positive, "left unset: the schema has others")
        fields["positive"] = positive
    elif settings.label and not schema.label:
        # Two classes are taken in the order listed, which nobody chose for this column.
        label = schema.column(settings.label)
        default_event(label.name, [*map(label.key, label.categories)])
    if settings.patient_column is not None:
        columns[schema.column(settings.patient_column).name]["tier"] = "identifier"
    for name in split_values(settings.drop):
        columns[schema.column(name).name]["type"] = "unused"
    return build_schema(fields, path)


def table_model(name: str, schema: Schema) -> Classifier:
    """Any name but "logistic" and "mlp" is imported, so it must come from this machine's user."""
    features, classes = len(feature_names(schema)), len(schema.classes)
    outputs = 1 if classes == 2 else classes
    if name == "logistic":
        return LogisticModel(features, outputs)
    # Loading torch takes seconds, which logistic regression is spared.
    from flower_secure.training.networks import TorchClassifier, build_mlp, import_factory

    factory = build_mlp if name == "mlp" else import_factory(name, features, outputs)
    return TorchClassifier(partial(factory, features, outputs), _POOLED_EPOCHS)


def table_training(settings: Settings, schema: Schema) -> tuple[Classifier, Recipe]:
    """Give the model that the settings name, and its recipe."""
    model = table_model(settings.model, schema)
    design = Design.for_prediction(schema.feature_columns)
    emphasis = emphasis_of(design.variances) if isinstance(model, LogisticModel) else None
    outputs = Outputs(len(schema.classes), _find_intercept(model, len(design)), emphasis)
    return model, table_recipe(settings, outputs=outputs)


def _find_intercept(model: Classifier, features: int) -> str | None:
    """Name the last tensor that moves the log odds of made-up rows by just what is added to it."""
    weights = model.initial_weights(0)
    rows = np.random.default_rng(0).normal(size=(8, features)).astype(np.float32)
    logits = model.logits(weights, rows)
    shift = np.arange(1, logits.shape[1] + 1, dtype=np.float32)
    for name, values in reversed(list(weights.items())):
        if values.shape == shift.shape:
            errors = model.logits({**weights, name: values + shift}, rows) - logits - shift
            # Among several classes, what is added to all logits of a row changes no chance.
            errors -= errors[:, :1] * (len(shift) > 1)
            if np.abs(errors).max() < 1e-3:
                return name
    return None
