"""From a hospital's own files to arrays. docs/reference/tables.md describes each step."""

from flower_secure.tables.features import encode_features, feature_names
from flower_secure.tables.schema import Schema, load_schema
from flower_secure.tables.sites import divide, read_sites, split
from flower_secure.tables.table import Table, read_table

__all__ = [
    "Schema",
    "Table",
    "divide",
    "encode_features",
    "feature_names",
    "load_schema",
    "read_sites",
    "read_table",
    "split",
]
