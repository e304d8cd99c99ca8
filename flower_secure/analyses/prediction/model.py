"""A fitted risk model, and its file."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, Self

import numpy as np
from numpy.typing import NDArray
from pydantic import BaseModel, Field, ValidationError
from safetensors.numpy import save

from flower_secure.analyses.derive import Derived, Rule, Rules, derive, lineage, with_derived
from flower_secure.errors import FileError, SettingError
from flower_secure.models.design import Design, Floats
from flower_secure.setting_checks import require_within
from flower_secure.tables import limits
from flower_secure.tables.schema import Column, Schema, parse_schema, schema_text
from flower_secure.tables.table import Table

FORMAT = 2
"""Format 1 is a model that was trained in rounds."""
DERIVED = "derived"
"""The tensor that a model has if it derives covariates."""
_FORMAT_KEY = "flower-secure-format"
# Its sums are narrower than a regression's, and so have room for more.
MOST_TERMS = 1000


def risk_design(columns: Sequence[Column], curves: bool) -> Design:
    """Give a risk model's terms, or raise SettingError for too many."""
    design = Design.for_prediction(columns, curves).with_intercept()
    remedy = "use fewer covariates, or merge the levels of a category"
    require_within("terms", len(design), MOST_TERMS, remedy)
    return design


class _Derivation(BaseModel, extra="forbid"):
    """What the file of a model with derived covariates has beside its schema."""

    derive: Rules
    covariates: Annotated[tuple[Column, ...], Field(min_length=1)]


@dataclass(frozen=True, eq=False)
class RiskModel:
    """Weights, with the schema that a file needs in order to be scored.

    The `covariates` are that schema's features, or are made of them by `rules`.
    """

    schema: Schema
    curves: bool
    weights: Floats
    covariates: Sequence[Column]
    rules: Mapping[str, Rule]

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
        kept = {column.name: column for column in (*lineage(covariates), label)}
        read = [c for c in schema.columns if c.name == label.name or not isinstance(c, Derived)]
        columns = [kept.get(c.name) or Column(name=c.name, type="unused") for c in read]
        layout = schema.model_dump(include={"drafted", "header", "decimal", "missing"})
        saved = Schema(label=label.name, columns=tuple(columns), **layout)
        rules = {name: c.rule for name, c in kept.items() if isinstance(c, Derived)}
        return cls(saved, curves, weights, covariates, rules)

    @classmethod
    def read(cls, tensors: Mapping[str, NDArray[Any]], path: Path) -> Self:
        """Check the tensors of a file that `to_bytes` wrote."""
        damaged = FileError(f"{path} is damaged: it does not hold a study's risk model")
        if tensors.keys() - {DERIVED} != {"schema", "curves", "weights"}:
            raise damaged
        try:
            schema = parse_schema(tensors["schema"].tobytes().decode(), path)
            covariates, rules = schema.feature_columns, {}
            if DERIVED in tensors:
                more = _Derivation.model_validate_json(tensors[DERIVED].tobytes())
                covariates, rules = more.covariates, more.derive
            made = {(c.name, c.type, c.levels) for c in with_derived(schema, rules).feature_columns}
            weights = tensors["weights"].astype(float)
            model = cls(schema, bool(tensors["curves"].any()), weights, covariates, rules)
            fits = covariates and all((c.name, c.type, c.levels) in made for c in covariates)
            fits = fits and weights.shape == (len(model.design),)
        except (UnicodeDecodeError, SettingError, ValidationError):
            raise damaged from None
        if not (fits and np.isfinite(weights).all()):
            raise damaged
        return model

    @property
    def design(self) -> Design:
        """The terms that the weights belong to."""
        return risk_design(self.covariates, self.curves)

    def to_bytes(self) -> bytes:
        """Write its file. The schema is a tensor, since metadata is written in a random order."""
        tensors = {
            "schema": np.frombuffer(schema_text(self.schema).encode(), np.uint8),
            "curves": np.array([self.curves]),
            "weights": np.ascontiguousarray(self.weights),
        }
        if self.rules:
            more = _Derivation(derive=dict(self.rules), covariates=tuple(self.covariates))
            text = more.model_dump_json(exclude_defaults=True)
            tensors[DERIVED] = np.frombuffer(text.encode(), np.uint8)
        return save(tensors, {_FORMAT_KEY: str(FORMAT)})

    def matrix(self, table: Table) -> Floats:
        """Give each row's terms. Under `rules`, the table's numbers must not have been clipped."""
        values = len(table) * len(self.weights)
        limits.check(table.path, values, limits.FEATURE_VALUES, "encoded values")
        schema = with_derived(self.schema, self.rules)
        return self.design.matrix(derive(table, schema, schema.feature_columns))

    def logits(self, table: Table) -> Floats:
        """Give each row's log odds."""
        return np.asarray(self.matrix(table) @ self.weights)
