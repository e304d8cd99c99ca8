"""From a hospital's own files to arrays. docs/tables.md describes each step."""

from flower_secure.simulations.tables.drafting import draft_schema
from flower_secure.simulations.tables.features import digest, encode, encode_features, feature_names
from flower_secure.simulations.tables.schema import Column, Schema
from flower_secure.simulations.tables.schema_file import load_schema, parse_schema, schema_text
from flower_secure.simulations.tables.sites import divide, read_sites, require_classes, split
from flower_secure.simulations.tables.table import Table, read_table

__all__ = [
    "Column",
    "Schema",
    "Table",
    "digest",
    "divide",
    "draft_schema",
    "encode",
    "encode_features",
    "feature_names",
    "load_schema",
    "parse_schema",
    "read_sites",
    "read_table",
    "require_classes",
    "schema_text",
    "split",
]
