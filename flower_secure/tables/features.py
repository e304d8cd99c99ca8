"""Impute, scale and encode a table from its schema alone.

A row's features depend on no other row, so this step spends no privacy.
"""

import hashlib

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from flower_secure.errors import FileError
from flower_secure.models.design import Design
from flower_secure.tables import limits
from flower_secure.tables.patients import Patients
from flower_secure.tables.schema import Schema
from flower_secure.tables.table import Table

# The typical length of a row, so that one clipping norm and learning rate suit any table.
ROW_NORM = 2.5


def feature_names(schema: Schema) -> list[str]:
    """Name each feature. These are the user's texts: escape them wherever they are shown."""
    return Design.for_prediction(schema.feature_columns).names


def encode_features(table: Table) -> NDArray[np.float32]:
    """Return centred features, in which a missing value is 0."""
    columns = table.schema.feature_columns
    if not columns:
        raise FileError(f"{table.path}: the schema leaves no number or category to learn from")
    design = Design.for_prediction(columns)
    limits.check(table.path, len(table) * len(design), limits.FEATURE_VALUES, "values when encoded")
    return design.matrix(table, np.float32, design.scale_for(ROW_NORM))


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
