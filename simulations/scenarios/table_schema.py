"""The schema of a run: the user's file, or a draft from the data."""

import hashlib
import json
from pathlib import Path

from flower_secure.errors import SettingError
from flower_secure.simulations.app.settings import Settings, split_values
from flower_secure.tables.cells import name_key, value_key
from flower_secure.tables.drafting import draft_schema
from flower_secure.tables.outcomes import default_event
from flower_secure.tables.schema import Schema, build_schema, load_schema

_ENCODING_KEYS = {"type", "range", "centre", "spread", "missing_share", "other", "shares"}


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
    classes = [name_key(schema.label_column.name), *map(value_key, schema.classes)]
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
