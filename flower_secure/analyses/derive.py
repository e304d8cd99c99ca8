"""A plan's `[derive]`: new columns, each value from one row, which analyses take for any other.

What a schema would say of them follows from the schema alone, so it is public too.
"""

from collections.abc import Callable, Iterable, Mapping, Sequence
from itertools import pairwise, product
from typing import Annotated, Any, Self, cast

import numpy as np
from numpy.typing import NDArray
from pydantic import BaseModel, ConfigDict, Field, ValidationError, model_validator
from scipy.special import betaincinv

from flower_secure.analyses.analysis import Role, find_column
from flower_secure.analyses.conditions import Condition, Values
from flower_secure.errors import SettingError
from flower_secure.models.design import Floats, Marks, number_scale
from flower_secure.tables.cells import name_key
from flower_secure.tables.outcomes import known_levels
from flower_secure.tables.schema import OTHER, Column, Schema
from flower_secure.tables.table import MISSING, Table

_FUNCTIONS: dict[str, Callable[..., Floats]] = {
    "log": np.log,
    "log1p": np.log1p,
    "sqrt": np.sqrt,
    "square": np.square,
    "minus": np.subtract,
    "ratio": np.divide,
}
_OUTSIDE = {"log": "0 or less", "log1p": "-1 or less", "sqrt": "below 0", "ratio": "0"}
# Where a function grows without limit, a range ends this near, in usual sizes of its argument.
_POLES = {"log": (0.0, 0.01), "log1p": (-1.0, 0.01), "ratio": (0.0, 0.1)}
_TYPICAL_ROWS, _MOST_PARTS = 500, 100

_Parts = Annotated[
    dict[str, Annotated[Values, Field(min_length=1)]], Field(min_length=1, max_length=_MOST_PARTS)
]


class Rule(BaseModel):
    """One entry of `[derive]`. docs/reference/studies.md explains each key."""

    model_config = ConfigDict(
        frozen=True, extra="forbid", allow_inf_nan=False, coerce_numbers_to_str=True
    )

    log: str | None = None
    log1p: str | None = None
    sqrt: str | None = None
    square: str | None = None
    minus: tuple[str, str] | None = None
    ratio: tuple[str, str] | None = None
    cut: str | None = None
    merge: str | None = None
    any: _Parts | None = None
    at: Annotated[tuple[float, ...], Field(max_length=_MOST_PARTS)] = ()
    levels: _Parts | tuple[str, ...] = ()

    @property
    def function(self) -> str:
        """The key that says what is done."""
        return self._functions()[0]

    def roles(self) -> dict[str, Role]:
        """Say what each column that it reads must be."""
        roles: dict[str, Role] = {"merge": "category", "any": "any"}
        given = getattr(self, self.function)
        names = [given] if isinstance(given, str) else given
        return dict.fromkeys(names, roles.get(self.function, "number"))

    def _functions(self) -> list[str]:
        return [k for k in (*_FUNCTIONS, "cut", "merge", "any") if getattr(self, k) is not None]

    @model_validator(mode="after")
    def _check(self) -> Self:
        if len(self._functions()) != 1:
            raise ValueError(f"it needs exactly one of {', '.join(_FUNCTIONS)}, cut, merge and any")
        if (pair := self.minus or self.ratio) and name_key(pair[0]) == name_key(pair[1]):
            raise ValueError(f"{self.function} needs two different columns")
        if (self.cut is None) == bool(self.at) or sorted({*self.at}) != list(self.at):
            raise ValueError("cut, and only cut, needs at = [numbers that rise]")
        if (self.merge is None) == isinstance(self.levels, dict):
            raise ValueError('merge, and only merge, needs levels = { new = ["old", "old"] }')
        if self.merge is None and len(self.levels) not in (0, len(self.at) + bool(self.at)):
            raise ValueError("a list of levels names the parts of a cut, one more than at has")
        return self


Rules = Annotated[dict[Annotated[str, Field(min_length=1)], Rule], Field(max_length=_MOST_PARTS)]


class Derived(Column):
    """A column that its `rule` makes of its `sources`, which may be derived too."""

    rule: Rule
    sources: tuple[Column, ...]

    @property
    def definition(self) -> str:
        """Say how it is made, in a sentence."""
        rule, names = self.rule, [source.name for source in self.sources]
        if rule.any:
            how = f"yes if {', or '.join(map(str, _conditions(rule, self.sources)))}"
        elif isinstance(rule.levels, dict):
            parts = (f"{' or '.join(old)} as {new}" for new, old in rule.levels.items())
            how = f"{names[0]} with {', and '.join(parts)}"
        elif rule.at:
            how = f"{names[0]} cut at {', '.join(f'{edge:.15g}' for edge in rule.at)}"
        else:
            how = {"minus": " minus ", "ratio": " divided by "}.get(rule.function, "").join(names)
            how = how if names[1:] else f"{rule.function}({how})"
        return f"{self.name} is {how}."

    @property
    def outside(self) -> str | None:
        """Say where it has no value though its sources have, if that can be."""
        where = _OUTSIDE.get(self.rule.function)
        return where and f"{self.sources[-1].name} is {where}"

    def is_outside(self, table: Table) -> Marks:
        """Mark those rows of a table that has it."""
        is_given = [~np.isnan(table.numbers(source.name)) for source in self.sources]
        return np.asarray(np.isnan(table.numbers(self.name)) & np.all(is_given, axis=0))


def with_derived(schema: Schema, rules: Mapping[str, Rule]) -> Schema:
    """Add a column for each rule, or raise SettingError. A rule may read those before it."""
    for name, rule in rules.items():
        key = f"derive: {name}"
        if name_key(name) in {name_key(column.name) for column in schema.columns}:
            raise SettingError("derive", name, "a name that no other column has")
        sources = tuple(find_column(schema, key, *each) for each in rule.roles().items())
        try:
            column = Derived(name=name, rule=rule, sources=sources, **_keys(rule, sources))
        except SettingError as error:
            raise SettingError(key, *error.args[1:]) from None
        except ValidationError:
            allowed = "one that gives levels with different names, or numbers within a range"
            raise SettingError(key, rule.function, allowed) from None
        fields = {field: getattr(schema, field) for field in Schema.model_fields}
        schema = Schema.model_validate(fields | {"columns": (*schema.columns, column)})
    return schema


def lineage(columns: Iterable[Column]) -> list[Column]:
    """List these columns and all that they are made of, each after its sources."""
    found: dict[str, Column] = {}

    def visit(column: Column) -> None:
        if column.name not in found:
            for source in column.sources if isinstance(column, Derived) else ():
                visit(source)
            found[column.name] = column

    for column in columns:
        visit(column)
    return list(found.values())


def derive(table: Table, schema: Schema, columns: Iterable[Column]) -> Table:
    """Give a table those of these columns that are derived. `schema` has them all."""
    for column in lineage(columns):
        if isinstance(column, Derived):
            table = table.with_values(
                schema, {column.name: _values(column.rule, column.sources, table)}
            )
    return table


def _values(rule: Rule, sources: Sequence[Column], table: Table) -> NDArray[Any]:
    """Give each row's number or code. A result that is not finite is missing."""
    if rule.any:
        holds = np.array([condition.of(table) for condition in _conditions(rule, sources)])
        unless = np.where(np.isnan(holds).any(axis=0), MISSING, 0)
        return np.where((holds == 1).any(axis=0), 1, unless).astype(np.int32)
    if isinstance(rule.levels, dict):
        codes = _merged(sources[0], rule.levels)[1]
        return np.array([*codes, MISSING], np.int32)[table.codes(sources[0].name)]
    numbers = [table.numbers(source.name) for source in sources]
    if rule.at:
        parts = np.searchsorted(rule.at, numbers[0], "right")
        return np.where(np.isnan(numbers[0]), MISSING, parts).astype(np.int32)
    return _applied(rule.function, numbers)


def _applied(function: str, numbers: Iterable[Floats]) -> Floats:
    with np.errstate(all="ignore"):
        values = _FUNCTIONS[function](*numbers)
    return np.where(np.isfinite(values), values, np.nan)


def _conditions(rule: Rule, sources: Sequence[Column]) -> list[Condition]:
    """A level such as "unknown" is no answer, as in any outcome."""
    pairs = zip(sources, (rule.any or {}).values(), strict=True)
    conditions = [Condition("any", source, values) for source, values in pairs]
    for each in conditions:
        each.is_known = known_levels(each.column, each.listed)
    return conditions


def _merged(source: Column, merges: Mapping[str, Sequence[str]]) -> tuple[list[str], list[int]]:
    """Give the new levels, each where its first part stood, and each old level's new code."""
    names, is_taken = list(source.levels), np.zeros(len(source.levels), bool)
    for new, old in merges.items():
        if (is_taken & (is_part := Condition("levels", source, old).of_levels())).any():
            raise SettingError("levels", new, "made of values that no other level has")
        names = [new if part else name for name, part in zip(names, is_part, strict=True)]
        is_taken |= is_part
    levels = sorted(dict.fromkeys(names), key=lambda name: name == OTHER)
    codes = {name: code for code, name in enumerate(levels)}
    return levels, [codes[name] for name in names]


def _keys(rule: Rule, sources: Sequence[Column]) -> dict[str, Any]:
    """Give a derived column's keys. Its usual values are those of rows made up from the schema."""
    values, first = _values(rule, sources, cast(Table, _Typical(sources))), sources[0]
    is_known = all(s.shares or None not in (s.centre, s.spread) for s in sources)
    if rule.function in _FUNCTIONS:
        low, high = _range(rule.function, sources)
        keys: dict[str, Any] = {"type": "number", "range": (low, high)}
        if is_known and len(usual := values[~np.isnan(values)].clip(low, high)):
            keys["centre"] = min(max(float(f"{usual.mean():.4g}"), low), high)
            keys["spread"] = float(f"{usual.std():.2g}") or None
        if lacking := [s.missing_share for s in sources if s.missing_share is not None]:
            keys["missing_share"] = min(1.0, sum(lacking))
        return keys
    levels, keys = ["no", "yes"], {"type": "category"}
    if isinstance(rule.levels, dict):
        levels = _merged(first, rule.levels)[0]
        keys |= first.model_dump(include={"as_text", "similar", "missing", "valid", "label"})
        unmerged = {*levels} - {*rule.levels}
        keys["labels"] = {level: text for level, text in first.labels.items() if level in unmerged}
    elif rule.at:
        edges = [f"{edge:.15g}" for edge in rule.at]
        inner = [f"{low} to under {high}" for low, high in pairwise(edges)]
        levels = list(rule.levels) or [f"under {edges[0]}", *inner, f"{edges[-1]} or more"]
    if is_known:
        counts = np.bincount(values + 1, minlength=len(levels) + 1)[1:]
        keys["shares"] = (counts / _TYPICAL_ROWS).round(2).tolist()
    return keys | {"categories": [n for n in levels if n != OTHER], "other": OTHER in levels}


def _range(function: str, sources: Sequence[Column]) -> tuple[float, float]:
    """Each function is extreme at the ends of its sources' ranges, at 0, or beside its pole."""
    points, (low, high) = [list(source.bounds) for source in sources], sources[-1].bounds
    pole, near = _POLES.get(function, (0.0, 0.0))
    near *= max(map(abs, number_scale(sources[-1]))) if function != "log1p" else 1
    if low <= pole <= high:
        points[-1] += [point for point in (pole - near, pole + near) if low <= point <= high]
    values = _applied(function, np.array(list(product(*points))).T)
    if np.isnan(values).all():
        raise SettingError(function, sources[-1].name, f"a column whose range has a {function}")
    return float(f"{np.nanmin(values):.12g}"), float(f"{np.nanmax(values):.12g}")


class _Typical:
    """Rows with independent columns: a number has the beta distribution that fits its keys."""

    def __init__(self, columns: Sequence[Column]) -> None:
        # This generator's stream is the same in every release of NumPy.
        draw = np.random.RandomState(0).permutation
        self._ranks = {c.name: (c, (draw(_TYPICAL_ROWS) + 0.5) / _TYPICAL_ROWS) for c in columns}

    def numbers(self, name: str) -> Floats:
        column, ranks = self._ranks[name]
        (low, high), (centre, spread) = column.bounds, number_scale(column)
        mean = min(max((centre - low) / (high - low), 1e-6), 1 - 1e-6)
        size = min(max(mean * (1 - mean) / max(spread / (high - low), 1e-6) ** 2 - 1, 0.1), 1e6)
        return np.asarray(low + (high - low) * betaincinv(mean * size, (1 - mean) * size, ranks))

    def codes(self, name: str) -> NDArray[np.intp]:
        column, ranks = self._ranks[name]
        totals = np.cumsum(column.shares or np.ones(len(column.levels)))
        return np.asarray(np.searchsorted(totals, ranks * totals[-1]))
