"""The figures that may be printed. The listing and results.json are both made from these alone."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from flower_secure.analyses.describe.quantiles import QUARTILES
from flower_secure.tables.schema import Column


class Estimate(NamedTuple):
    """A figure, or NaN if it is not given. Its noise is within ± `margin` 19 times in 20."""

    value: float = math.nan
    margin: float = 0.0

    @property
    def is_known(self) -> bool:
        return math.isfinite(self.value)


class Count(NamedTuple):
    """Patients, and their share of the group. Where noise swamps them, there is only `at_most`."""

    n: Estimate = Estimate()
    percent: Estimate = Estimate()
    at_most: int | None = None


@dataclass
class Summary:
    """One column in one group. `hidden` counts together the values that are hidden one by one."""

    missing: Count
    levels: Sequence[Count] = ()
    hidden: Count | None = None
    figures: dict[str, Estimate] = field(default_factory=dict)

    def __getitem__(self, name: str) -> Estimate:
        return self.figures.get(name, Estimate())


class Group(NamedTuple):
    """A column of the printed table."""

    label: str
    n: Estimate
    summaries: Sequence[Summary]


@dataclass(frozen=True)
class TableOne:
    """Each group's "smd" figures compare it with the group at `reference`."""

    overall: Group
    groups: Sequence[Group]
    reference: int
    warnings: Sequence[str]

    def as_data(self, columns: Sequence[Column], by: Column | None) -> dict[str, Any]:
        """Return the entry in results.json."""
        groups = {group.label: _group_data(group, columns) for group in self.groups}
        reference = self.groups[self.reference].label if len(self.groups) > 1 else None
        overall = _group_data(self.overall, columns)
        return overall | {"by": by and by.name, "reference": reference, "groups": groups}


def _group_data(group: Group, columns: Sequence[Column]) -> dict[str, Any]:
    pairs = zip(columns, group.summaries, strict=True)
    return _entries(n=group.n) | {"columns": {c.name: _summary_data(c, s) for c, s in pairs}}


def _summary_data(column: Column, summary: Summary) -> dict[str, Any]:
    names = ("mean", "sd", *QUARTILES) if column.type == "number" else ()
    data = _entries(**dict.fromkeys(names, Estimate()) | summary.figures)
    if column.type == "category":
        data["levels"] = dict(zip(column.levels, map(_count_data, summary.levels), strict=True))
    if summary.hidden is not None:
        data["hidden"] = _count_data(summary.hidden)
    return data | {"missing": _count_data(summary.missing)}


def _count_data(count: Count) -> dict[str, Any]:
    limit = {} if count.at_most is None else {"at_most": count.at_most}
    return _entries(n=count.n, percent=count.percent) | limit


def _entries(**figures: Estimate) -> dict[str, Any]:
    entries: dict[str, Any] = {}
    for name, figure in figures.items():
        entries[name] = figure.value if figure.is_known else None
        if figure.is_known and figure.margin:
            entries[f"{name}_margin"] = figure.margin
    return entries
