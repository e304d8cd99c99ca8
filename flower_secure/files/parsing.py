"""From a file that a person wrote to a checked model, with one line for each way to get it wrong.

No line repeats a value, which could be a passphrase in the wrong place.
"""

import difflib
import io
import re
import tomllib
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, TypeVar, get_args

from pydantic import BaseModel, ValidationError
from pydantic.fields import FieldInfo

from flower_secure.errors import FileError

MOST_BYTES = 2**20
MOST_KEYS, MOST_KEY_PARTS, MOST_DEPTH, MOST_DIGITS = 200_000, 3, 8, 30

# An unclosed text matches too, so that nothing is scanned twice.
_TEXT_OR_COMMENT = re.compile(
    r""""{3}(?:[^"\\]|\\.|"(?!""))*+"{0,5}|"(?:[^"\\\n]|\\.)*+"?"""
    r"""|'{3}(?:[^']|'(?!''))*+'{0,5}|'[^'\n]*+'?|#[^\n]*+""",
    re.DOTALL,
)
_DEEP_KEY = re.compile(rf"(?:\.[ \t]*+[\w-]*+[ \t]*+){{{MOST_KEY_PARTS}}}")
_TOO_DEEP = f"lists or tables more than {MOST_DEPTH} deep"
_TOO_LONG = f"a whole number of more than {MOST_DIGITS} digits"
_TOMLS_WORDS = {
    r"^(Input|String|Tuple|List|Dictionary) should": "it must",
    r"valid (tuple|list)": "list",
    r"valid dictionary.*": "table",
    r"valid string": "text in quotes",
    r"a valid boolean.*": "true or false",
    r"valid integer.*": "whole number",
    r"valid number.*": "number",
    r"^Value error, | after validation": "",
}

Model = TypeVar("Model", bound=BaseModel)


def read_toml(path: Path, most_bytes: int = MOST_BYTES, text: str | None = None) -> dict[str, Any]:
    """Read a TOML file, or a `text` that the file holds. The limits come before the parser."""
    try:
        if text is None:
            with path.open("rb") as file:
                content = file.read(most_bytes + 1)
        else:
            content = text.encode()
        if len(content) > most_bytes:
            raise FileError(f"{path} is over {most_bytes:,} bytes, which is the limit")
        text = io.TextIOWrapper(io.BytesIO(content), "utf-8-sig").read()
    except OSError as error:
        raise FileError(f"{path} cannot be read: {error.strerror}") from None
    except UnicodeError:
        raise FileError(f"{path} is not UTF-8 text: save it as that") from None
    # tomllib takes a kilobyte for each table, and the square of a dotted key's parts.
    bare = _TEXT_OR_COMMENT.sub(lambda found: "\n" * found[0].count("\n"), text)
    if deep := _DEEP_KEY.search(bare):
        line = bare.count("\n", 0, deep.start()) + 1
        raise FileError(f"{path}, line {line}: put a name or a text that has dots in quotes")
    if sum(map(bare.count, "=[")) > MOST_KEYS:
        raise FileError(f"{path} has more than {MOST_KEYS:,} keys and lists, which is the limit")
    try:
        fields = tomllib.loads(text)
        fault = next(_faults(fields), None)
    except tomllib.TOMLDecodeError as error:
        hint = ". A text needs quotes" * str(error).startswith("Invalid value")
        raise FileError(f"{path} is not valid TOML: {error}{hint}") from None
    except RecursionError:
        fault = f"it has {_TOO_DEEP}"
    except ValueError:  # Python's own limit on digits.
        fault = f"it has {_TOO_LONG}"
    if fault is not None:
        raise FileError(f"{path}: {fault}")
    return fields


def parse(model: type[Model], fields: Mapping[str, Any], source: Path | str) -> Model:
    """Check a file's keys, or raise FileError that names `source`."""
    try:
        return model.model_validate(fields)
    except ValidationError as error:
        raise FileError(f"{source}: {explain(error, model, fields)}") from None


def explain(
    error: ValidationError, model: type, fields: Mapping[str, Any], prefix: str = ""
) -> str:
    """Put the first fault into a sentence. A field's `description` says what it must be.

    `prefix` is what each key begins with where it was written, and has lost in `fields`.
    """
    # A mistyped key also leaves a key missing, but it is the cause.
    fault = min(error.errors(include_url=False), key=lambda f: f["type"] != "extra_forbidden")
    place, heading, must, tables = "", "", None, [model]
    names: list[str] = []
    value: Any = fields
    for part in fault["loc"]:
        if isinstance(value, list | tuple) and isinstance(part, int) and part < len(value):
            value = value[part]
            if isinstance(value, Mapping) and (title := _title(tables[-1])):
                name = value.get("name") if isinstance(value.get("name"), str) else None
                place, heading = f"{title} {name or part + 1!r}: ", f"the first [[{names[-1]}]]"
                names = []
        elif isinstance(value, Mapping) and (part in value or fault["type"] == "missing"):
            heading = f"[{names[-1]}]" if names else heading
            names.append(str(part))
            value = value.get(part)
            if field := _keys(tables[-1]).get(str(part)):
                must = _description(field)
                tables += _tables(field)
    key, reason = repr(prefix + ".".join(names)), fault["msg"]
    for pydantics, ours in _TOMLS_WORDS.items():
        reason = re.sub(pydantics, ours, reason)
    if not names:
        return place + reason
    if fault["type"] == "extra_forbidden":
        return f"{place}there is no key {key}{_hint(names[-1], tables, heading)}"
    if fault["type"] == "missing" and isinstance(fault["loc"][-1], str):
        return f"{place}the key {key} is missing" + (f": it must be {must}" if must else "")
    if fault["type"] == "missing":
        reason = "it has too few values"
    elif must and fault["type"] != "value_error":
        reason = f"it must be {must}"
    return f"{place}the key {key} is wrong: {reason}"


def _faults(value: object, key: str = "", depth: int = 0) -> Iterator[str]:
    if depth > MOST_DEPTH:
        yield f"the key {key!r} has {_TOO_DEEP}"
    elif isinstance(value, int) and abs(value) >= 10**MOST_DIGITS:
        yield f"the key {key!r} has {_TOO_LONG}"
    elif isinstance(value, dict):
        for name, each in value.items():
            # No file's name has one. A list's texts may: a category is whatever a cell holds.
            if isinstance(each, str) and "\0" in each:
                yield f"the key {name!r} has a NUL character"
            yield from _faults(each, name, depth + 1)
    elif isinstance(value, list):
        for each in value:
            yield from _faults(each, key, depth + 1)


def _hint(name: str, tables: list[type], heading: str) -> str:
    *outer, keys = map(_keys, tables)
    if outer and name in outer[-1]:
        return f": it belongs above {heading}"
    for key, field in keys.items():
        if any(name in _keys(table) and not _title(table) for table in _tables(field)):
            return f": it belongs under [{key}]"
    close = difflib.get_close_matches(name.lower(), keys, 1)
    return f": did you mean {close[0]!r}?" if close else f": there are {', '.join(keys)}"


def _keys(model: type) -> dict[str, FieldInfo]:
    fields: dict[str, FieldInfo] = getattr(model, "model_fields", {})
    return {field.alias or name: field for name, field in fields.items()}


def _title(model: type) -> str | None:
    """What one of a list of tables is called."""
    return model.model_config.get("title") if issubclass(model, BaseModel) else None


def _tables(field: FieldInfo) -> list[type]:
    return [each for each in _within(field.annotation) if isinstance(each, type(BaseModel))]


def _description(field: FieldInfo) -> str | None:
    parts = [field, *_within(field.annotation)]
    return next((p.description for p in parts if isinstance(p, FieldInfo) and p.description), None)


def _within(annotation: object) -> Iterator[object]:
    yield annotation
    for part in get_args(annotation):
        yield from _within(part)
