"""A schema as TOML, laid out for editing by hand."""

import json
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from flower_secure.errors import FileError
from flower_secure.files import check_format
from flower_secure.files.parsing import parse, read_toml
from flower_secure.tables.schema import Schema

FORMAT = 1
MOST_BYTES = 2**23

_DRAFT_COMMENT = """\
# Drafted from patients' rows, a step that no ε covers. Review each column. Set drafted = false
# once every range, centre, spread, share and category comes from public knowledge."""


def load_schema(path: Path) -> Schema:
    return parse_schema(None, path)


def parse_schema(text: str | None, source: Path = Path("schema")) -> Schema:
    """Read what `schema_text` writes, or with no text the file `source`. Errors name `source`."""
    fields = read_toml(source, MOST_BYTES, text)
    check_format(source, "schema", fields.pop("format", None), FORMAT)
    return build_schema(fields, source)


def build_schema(fields: Mapping[str, Any], source: Path) -> Schema:
    """Check a schema's keys, and put the first fault into one line."""
    return parse(Schema, fields, source)


def require_reviewed(schema: Schema, source: Path | None) -> None:
    """Refuse a draft where real sites are promised an ε, which its figures would void."""
    if schema.drafted:
        raise FileError(
            f"{source or 'the schema'} was drafted from patients' rows, which no ε covers: take "
            "its ranges, centres, spreads, shares and categories from public knowledge, and then "
            "set drafted = false"
        )


def schema_text(schema: Schema) -> str:
    lines = [_DRAFT_COMMENT] * schema.drafted + [f"format = {FORMAT}"]
    lines += _assignments(schema, always=("drafted", "missing"))
    for column in schema.columns:
        lines += ["", "[[columns]]", *_assignments(column, always=("tier",))]
    return "\n".join(lines) + "\n"


def _assignments(part: Any, always: tuple[str, ...]) -> Iterator[str]:
    for key, value in part:
        if key != "columns" and (key in always or value != type(part).model_fields[key].default):
            yield assignment(key, value)


def assignment(key: str, value: object) -> str:
    """Write one line of a schema."""
    return f"{key} = {_toml(value)}"


def _toml(value: object) -> str:
    """tomli-w would give each item of a list a line of its own."""
    if isinstance(value, tuple):
        return f"[{', '.join(map(_toml, value))}]"
    if isinstance(value, float):
        return repr(value).removesuffix(".0")
    text = json.dumps(value, ensure_ascii=False)
    return "".join(c if c.isprintable() else f"\\U{ord(c):08x}" for c in text)
