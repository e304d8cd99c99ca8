"""What all sites agree on about their tables, and its TOML file, laid out for editing by hand.

Everything in a schema is public.
"""

import hashlib
import json
from collections.abc import Iterable, Iterator, Mapping
from functools import cached_property
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, BaseModel, ConfigDict, Field, model_validator

from flower_secure.errors import FileError, SettingError
from flower_secure.files import check_format
from flower_secure.files.parsing import parse, read_toml
from flower_secure.tables.cells import MISSING_MARKS, name_key, value_key, written_key
from flower_secure.tables.dates import check_layout
from flower_secure.tables.formats import check_encoding
from flower_secure.tables.limits import COLUMNS

OTHER = "(other)"
MOST_LEVELS, MOST_LABEL = 100_000, 300

Share = Annotated[float, Field(ge=0, le=1)]
Label = Annotated[str, Field(max_length=MOST_LABEL)]
Tier = Literal["identifier", "sensitive", "public"]
# A key that came after the first release enters a digest only if it is set.
_LATER = Field(exclude_if=lambda value: not value)

_KEYS_OF_TYPE = {
    "number": ("range", "centre", "spread", "missing_share", "censored", "cap"),
    "category": ("categories", "other", "shares"),
}

FORMAT = 1
MOST_BYTES = 2**23

_DRAFT_COMMENT = """\
# Drafted from patients' rows, a step that no ε covers. Review each column. Set drafted = false
# once every range, centre, spread, share and category comes from public knowledge."""


def _known_encoding(name: str) -> str:
    try:
        return check_encoding(name)
    except SettingError as error:
        raise ValueError(f"it must be {error.args[2]}") from None


class _Fields(BaseModel):
    model_config = ConfigDict(
        frozen=True, extra="forbid", allow_inf_nan=False, coerce_numbers_to_str=True
    )


class Column(_Fields):
    """One column. docs/reference/tables.md explains each key."""

    model_config = ConfigDict(title="column")

    name: Annotated[str, Field(min_length=1)]
    type: Literal["number", "category", "text", "unused"]
    tier: Tier = "sensitive"
    range: tuple[float, float] | None = None
    centre: float | None = None
    spread: Annotated[float, Field(gt=0)] | None = None
    missing_share: Share | None = None
    censored: Literal["half", "limit"] | None = None
    categories: Annotated[tuple[str, ...], Field(max_length=MOST_LEVELS)] = ()
    as_text: bool = False
    other: bool = False
    shares: tuple[Share, ...] = ()
    missing: tuple[str, ...] = ()
    similar: Annotated[Literal["same", "different"] | None, _LATER] = None
    merge: Annotated[Literal["first", "last", "min", "max"] | None, _LATER] = None
    valid: Annotated[tuple[str, ...], _LATER] = ()
    cap: Annotated[float | None, Field(gt=0), _LATER] = None
    undecided: Annotated[str, _LATER] = ""
    label: Annotated[Label, _LATER] = ""
    unit: Annotated[Label, _LATER] = ""
    labels: Annotated[Mapping[str, Label], _LATER] = {}
    note: str = ""

    def __hash__(self) -> int:
        return hash(self.name)

    @property
    def is_read(self) -> bool:
        """Whether the values may reach a model or a statistic."""
        return self.tier != "identifier" and self.type in _KEYS_OF_TYPE

    @property
    def levels(self) -> tuple[str, ...]:
        """What a category's codes stand for."""
        return self.categories + (OTHER,) * self.other

    def key(self, text: str) -> str:
        """Give the same text for all spellings of one of its values."""
        is_as_written = self.similar == "different" and self.is_read
        return written_key(text) if is_as_written else value_key(text, self.as_text)

    @property
    def bounds(self) -> tuple[float, float]:
        """The range of a number."""
        if self.range is None:
            raise SettingError("column", self.name, "a number with a range")
        return self.range

    @model_validator(mode="after")
    def _check(self) -> Self:
        if not self.is_read:
            return self
        if self.similar == "different" and self.type == "number":
            raise ValueError('similar = "different" is for ids and categories')
        for kind, keys in _KEYS_OF_TYPE.items():
            for key in keys:
                if kind != self.type and getattr(self, key) != Column.model_fields[key].default:
                    raise ValueError(f"{key} is for a {kind}, and this is a {self.type}")
        if self.type == "number":
            if self.range is None or not 1e-100 < self.range[1] - self.range[0] < float("inf"):
                raise ValueError("a number needs range = [lowest, highest]")
            if self.centre is not None and not self.range[0] <= self.centre <= self.range[1]:
                raise ValueError("centre must be within the range")
        elif not self.categories or _has_repeats(map(self.key, self.levels)):
            raise ValueError(
                "categories must be listed, and differ by more than spelling (see the key similar)"
            )
        elif self.shares and len(self.shares) != len(self.levels):
            raise ValueError("shares needs one value for each category, and a last one for other")
        if self.labels.keys() - {*self.levels}:
            raise ValueError("labels may name only its categories, as they are listed")
        return self


class Schema(_Fields):
    """A table's columns and their roles.

    `drafted` says that ranges and categories were taken from the patients' rows, a step that no ε
    covers.
    """

    drafted: bool = False
    label: str | None = None
    positive: tuple[str, ...] = ()
    patient_column: str | None = None
    patient_ids: Literal["shared", "local"] = "shared"
    at_several_sites: Annotated[Literal["first"] | None, _LATER] = None
    one_row_a_patient: bool = False
    site_column: str | None = None
    header: bool = True
    read_hidden_rows: Annotated[bool, _LATER] = False
    fill_merged_cells: Annotated[bool, _LATER] = False
    encoding: Annotated[str, AfterValidator(_known_encoding)] | None = None
    date_format: Annotated[str, AfterValidator(check_layout)] | None = None
    decimal: Literal[".", ","] | None = None
    missing: tuple[str, ...] = MISSING_MARKS
    columns: Annotated[tuple[Column, ...], Field(min_length=1, max_length=COLUMNS)]

    @property
    def digest(self) -> bytes:
        """A hash of all that it says."""
        return hashlib.sha256(self.model_dump_json().encode()).digest()

    def column(self, name: str) -> Column:
        """Find a column by any spelling of its name."""
        if (place := self._places.get(name_key(name))) is None:
            raise SettingError("column", name, "one of the schema's columns")
        return self.columns[place]

    @cached_property
    def _places(self) -> dict[str, int]:
        return {name_key(column.name): place for place, column in enumerate(self.columns)}

    @property
    def label_column(self) -> Column:
        if self.label is None:
            raise SettingError("label", None, "the column to predict")
        return self.column(self.label)

    @property
    def classes(self) -> tuple[str, ...]:
        """The name of each class. Of two, the second is the positive one."""
        categories = self.label_column.categories
        positive = " or ".join(self.positive)
        return (f"not {positive}", positive) if positive else categories

    @property
    def feature_columns(self) -> tuple[Column, ...]:
        """The columns that a model sees."""
        roles = {name_key(name) for name in self._roles().values()}
        return tuple(c for c in self.columns if c.is_read and name_key(c.name) not in roles)

    def _roles(self) -> dict[str, str]:
        keys = ("label", "patient_column", "site_column")
        return {key: getattr(self, key) for key in keys if getattr(self, key) is not None}

    @model_validator(mode="after")
    def _check(self) -> Self:
        names = [name_key(column.name) for column in self.columns]
        if _has_repeats(names):
            raise ValueError("two columns have the same name")
        for role, name in self._roles().items():
            if name_key(name) not in names:
                raise ValueError(f"{role} = {name!r} is not one of the columns")
        if _has_repeats(map(name_key, self._roles().values())):
            raise ValueError("label, patient_column and site_column must differ")
        if self.patient_column and self.column(self.patient_column).tier != "identifier":
            raise ValueError('the patient column must have tier = "identifier"')
        if self.one_row_a_patient and not self.patient_column:
            raise ValueError("one_row_a_patient needs a patient_column")
        if self.label is None:
            if self.positive:
                raise ValueError("positive needs a label")
            return self
        label = self.label_column
        if not label.is_read or label.type != "category" or len(label.levels) < 2:
            raise ValueError("the label must be a category with two values or more, no identifier")
        if label.other and not self.positive:
            raise ValueError("a label with other = true needs positive")
        positive = set(map(label.key, self.positive))
        listed = set(map(label.key, label.categories))
        if not positive <= listed or len(positive) == len(label.levels):
            raise ValueError("positive must hold some of the label's categories, and not all")
        return self


def _has_repeats(keys: Iterable[str]) -> bool:
    listed = list(keys)
    return len(set(listed)) < len(listed)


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
    if isinstance(value, dict):
        return f"{{ {', '.join(assignment(_toml(key), each) for key, each in value.items())} }}"
    if isinstance(value, float):
        return repr(value).removesuffix(".0")
    text = json.dumps(value, ensure_ascii=False)
    return "".join(c if c.isprintable() else f"\\U{ord(c):08x}" for c in text)
