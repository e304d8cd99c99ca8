"""A fitted risk model, and its file."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray
from safetensors.numpy import save

from flower_secure.errors import FileError, SettingError
from flower_secure.models.design import Design, Floats
from flower_secure.setting_checks import require_within
from flower_secure.tables import limits
from flower_secure.tables.schema import Column, Schema, parse_schema, schema_text
from flower_secure.tables.table import Table

FORMAT = 2
"""Format 1 is a model that was trained in rounds."""
_FORMAT_KEY = "flower-secure-format"
# Its sums are narrower than a regression's, and so have room for more.
MOST_TERMS = 1000


def risk_design(columns: Sequence[Column], curves: bool) -> Design:
    """Give a risk model's terms, or raise SettingError for too many."""
    design = Design.for_prediction(columns, curves).with_intercept()
    remedy = "use fewer covariates, or merge the levels of a category"
    require_within("terms", len(design), MOST_TERMS, remedy)
    return design


@dataclass(frozen=True, eq=False)
class RiskModel:
    """Weights, with the schema that a file needs in order to be scored."""

    schema: Schema
    curves: bool
    weights: Floats

    @classmethod
    def of(
        cls,
        schema: Schema,
        outcome: Column,
        covariates: Sequence[Column],
        curves: bool,
        weights: Floats,
    ) -> Self:
        """Keep only the names of the other columns, which a file without a header needs."""
        label = Column(name=outcome.name, type="category", categories=("no", "yes"))
        kept = {column.name: column for column in (*covariates, label)}
        columns = [kept.get(c.name) or Column(name=c.name, type="unused") for c in schema.columns]
        layout = schema.model_dump(include={"drafted", "header", "decimal", "missing"})
        return cls(Schema(label=label.name, columns=tuple(columns), **layout), curves, weights)

    @classmethod
    def read(cls, tensors: Mapping[str, NDArray[Any]], path: Path) -> Self:
        """Check the tensors of a file that `to_bytes` wrote."""
        damaged = FileError(f"{path} is damaged: it does not hold a study's risk model")
        if tensors.keys() != {"schema", "curves", "weights"}:
            raise damaged
        try:
            schema = parse_schema(tensors["schema"].tobytes().decode(), path)
            model = cls(schema, bool(tensors["curves"].any()), tensors["weights"].astype(float))
            fits = schema.feature_columns and model.weights.shape == (len(model.design),)
        except (UnicodeDecodeError, SettingError):
            raise damaged from None
        if not (fits and np.isfinite(model.weights).all()):
            raise damaged
        return model

    @property
    def design(self) -> Design:
        """The terms that the weights belong to."""
        return risk_design(self.schema.feature_columns, self.curves)

    def to_bytes(self) -> bytes:
        """Write its file. The schema is a tensor, since metadata is written in a random order."""
        tensors = {
            "schema": np.frombuffer(schema_text(self.schema).encode(), np.uint8),
            "curves": np.array([self.curves]),
            "weights": np.ascontiguousarray(self.weights),
        }
        return save(tensors, {_FORMAT_KEY: str(FORMAT)})

    def logits(self, table: Table) -> Floats:
        """Give each row's log odds."""
        values = len(table) * len(self.weights)
        limits.check(table.path, values, limits.FEATURE_VALUES, "encoded values")
        return np.asarray(self.design.matrix(table) @ self.weights)
