"""From a hospital's own files to arrays. docs/tables.md describes each step.

The names that are not in `__all__` serve the rest of this package, and are private.
"""

from flower_secure.tables.drafting import draft_schema as draft_schema
from flower_secure.tables.features import digest as digest
from flower_secure.tables.features import encode as encode
from flower_secure.tables.features import encode_features, feature_names
from flower_secure.tables.schema import Column as Column
from flower_secure.tables.schema import Schema
from flower_secure.tables.schema_file import load_schema
from flower_secure.tables.schema_file import parse_schema as parse_schema
from flower_secure.tables.schema_file import schema_text as schema_text
from flower_secure.tables.sites import divide, read_sites, split
from flower_secure.tables.sites import require_classes as require_classes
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
