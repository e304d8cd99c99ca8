"""Impute, scale and encode a table from its schema alone.

A row's features depend on no other row, so this step spends no privacy.
"""

import hashlib
import math

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from flower_secure.errors import FileError
from flower_secure.tables import limits
from flower_secure.tables.patients import Patients
from flower_secure.tables.schema import Column, Schema
from flower_secure.tables.table import Table

# The typical length of a row, so that one clipping norm and learning rate suit any table.
ROW_NORM = 2.5
# No number counts for more than so many spreads: an outlier would use up its row's clipping norm.
_MOST_SPREADS = 4


def feature_names(schema: Schema) -> list[str]:
    """Name each feature. These are the user's texts: escape them wherever they are shown."""
    return [name for column in schema.feature_columns for name in _names(column)]


def encode_features(table: Table) -> NDArray[np.float32]:
    """Return centred features, in which a missing value is 0."""
    columns = table.schema.feature_columns
    if not columns:
        raise FileError(f"{table.path}: the schema leaves no number or category to learn from")
    width = len(feature_names(table.schema))
    limits.check(table.path, len(table) * width, limits.FEATURE_VALUES, "values when encoded")
    scale = ROW_NORM / math.sqrt(max(sum(map(_variance, columns)), 1))
    features = np.empty((len(table), width), dtype=np.float32)
    start = 0
    for column in columns:
        block = _number(table, column) if column.type == "number" else _category(table, column)
        np.multiply(block, scale, out=features[:, start : start + block.shape[1]])
        start += block.shape[1]
    return features


def encode(table: Table) -> Patients:
    """Return features and classes, with a hash of each patient's id, which stays at the site."""
    # Numbering the patients would give one patient's removal a hold on all the others' ids.
    ids = table.patients.astype(np.str_) if table.schema.patient_column else None
    return Patients(encode_features(table), table.labels().astype(np.float32), ids)


def digest(table: Table) -> str:
    """A hash of all that training would see. It can confirm a guess, so it stays at the site."""
    parts = [encode_features(table), pd.factorize(table.patients)[0]]
    if table.schema.label:
        parts.append(table.labels())
    hashed = hashlib.sha256()
    for part in parts:
        hashed.update(part.data)
    return hashed.hexdigest()[:16]


def _names(column: Column) -> list[str]:
    if column.type == "category":
        return [f"{column.name}: {level}" for level in column.levels]
    return [column.name] + [f"{column.name}: (missing)"] * (column.missing_share is not None)


def _number(table: Table, column: Column) -> NDArray[np.float32]:
    values = table.numbers(column.name)
    low, high = column.bounds
    centre = (low + high) / 2 if column.centre is None else column.centre
    spreads = (values - centre) / (column.spread or (high - low) / 4)
    # Adding 0 turns -0 into 0, which would otherwise change the digest.
    parts = [np.nan_to_num(spreads.clip(-_MOST_SPREADS, _MOST_SPREADS)) + 0.0]
    if column.missing_share is not None:
        parts.append(np.isnan(values) - column.missing_share)
    return np.stack(parts, axis=1, dtype=np.float32)


def _category(table: Table, column: Column) -> NDArray[np.float32]:
    """One-hot less the shares: a column that nearly always has one value adds almost no length."""
    codes = table.codes(column.name)
    present = np.flatnonzero(codes >= 0)
    block = np.zeros((len(codes), len(column.levels)), dtype=np.float32)
    block[present] = 0 - _shares(column)
    block[present, codes[present]] += 1
    return block


def _shares(column: Column) -> NDArray[np.float64]:
    return np.array(column.shares or [1 / len(column.levels)] * len(column.levels))


def _variance(column: Column) -> float:
    """What a column adds to a row's squared length, on average, if the schema is right."""
    if column.type == "category":
        return max(1 - float(np.square(_shares(column)).sum()), 0)
    absent = column.missing_share or 0
    return (1 - absent) * (1 + absent)
