"""A fitted risk model, and its file."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray
from safetensors.numpy import save

from flower_secure.analyses.prediction.features import Features
from flower_secure.errors import FileError, SettingError
from flower_secure.sums.bounded.rows import Floats
from flower_secure.tables.schema import Column, Schema, parse_schema, schema_text
from flower_secure.tables.table import Table

FORMAT = 2
"""Format 1 is a model that was trained in rounds."""
_FORMAT_KEY = "flower-secure-format"


@dataclass(frozen=True, eq=False)
class RiskModel:
    """Weights, with the schema that a file needs in order to be scored."""

    schema: Schema
    features: Features
    weights: Floats

    @classmethod
    def of(cls, schema: Schema, outcome: Column, features: Features, weights: Floats) -> Self:
        """Keep only the names of the other columns, which a file without a header needs."""
        label = Column(name=outcome.name, type="category", categories=("no", "yes"))
        kept = {column.name: column for column in (*features.columns, label)}
        columns = [kept.get(c.name) or Column(name=c.name, type="unused") for c in schema.columns]
        layout = schema.model_dump(include={"drafted", "header", "decimal", "missing"})
        return cls(Schema(label=label.name, columns=tuple(columns), **layout), features, weights)

    @classmethod
    def read(cls, tensors: Mapping[str, NDArray[Any]], path: Path) -> Self:
        """Check the tensors of a file that `to_bytes` wrote."""
        damaged = FileError(f"{path} is damaged: it does not hold a study's risk model")
        if tensors.keys() != {"schema", "curves", "weights"}:
            raise damaged
        try:
            schema = parse_schema(tensors["schema"].tobytes().decode(), path)
        except UnicodeDecodeError:
            raise damaged from None
        if not schema.feature_columns:
            raise damaged
        try:
            features = Features(schema.feature_columns, bool(tensors["curves"].any()))
        except SettingError:
            raise damaged from None
        weights = tensors["weights"].astype(np.float64)
        if weights.shape != (features.width,) or not np.isfinite(weights).all():
            raise damaged
        return cls(schema, features, weights)

    def to_bytes(self) -> bytes:
        """The schema is a tensor, since several keys of metadata are written in a random order."""
        tensors = {
            "schema": np.frombuffer(schema_text(self.schema).encode(), np.uint8),
            "curves": np.array([self.features.curves]),
            "weights": np.ascontiguousarray(self.weights),
        }
        return save(tensors, {_FORMAT_KEY: str(FORMAT)})

    def logits(self, table: Table) -> Floats:
        """Give each row's log odds."""
        return self.features.encode(table) @ self.weights
