"""The schema of a rehearsal whose plan names none. Its results must name no rare value."""

from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from flower_secure.analyses.derive import lineage
from flower_secure.analyses.study.plan import StudyPlan
from flower_secure.analyses.study.study import Study, column_roles
from flower_secure.analyses.validation import ValidationOptions
from flower_secure.errors import SettingError
from flower_secure.tables.cells import is_number, name_key, value_key
from flower_secure.tables.drafting import draft_schema
from flower_secure.tables.outcomes import YES_NO, answers_of
from flower_secure.tables.schema import OTHER, Column, Schema
from flower_secure.tables.table import Table

# In deviations of a count that has the whole budget.
_SEEN = 4
_MOST_GRADES, _HIGHEST_GRADE = 5, 10


def draft_for(plan: StudyPlan, files: Sequence[Path]) -> Schema:
    """Draft a schema in which each column that the plan names has the type that it needs."""
    roles = column_roles(plan)
    return draft_schema(
        files,
        patient_column=plan.patient_column,
        site_column=plan.site_column,
        encoding=plan.encoding,
        drop=[name for name, role in roles.items() if role == "date"],
        wanted={name: role for name, role in roles.items() if role != "date"},
        public=_public_values(plan),
        outcomes=_outcomes(plan),
    )


def without_rare_levels(study: Study, tables: Sequence[Table]) -> Study:
    """Pool a draft's levels that few patients have, since their names alone give those away.

    A column whose levels no analysis prints stays as it is, and so do the estimates that use it.
    """
    plan, schema = study.plan, study.given_schema
    noise = 0 if study.protection.epsilon is None else study.protection.multiplier
    least, public = max(plan.min_cell, _SEEN * noise), _public_values(plan)
    printed = lineage(column for each in study.analyses.values() for column in each.printed)
    names, scales = {column.name for column in printed}, _outcomes(plan, only_numeric=True)
    words: list[Column] = []
    numbers: list[Column] = []
    for column in (c for c in schema.columns if c.levels and c.name in names):
        are_numbers = all(map(is_number, column.categories))
        if are_numbers and (name_key(column.name) in scales or _are_grades(column)):
            continue
        if (pooled := _pooled(column, _patients(column, tables) >= least, public)) is not column:
            (numbers if are_numbers else words).append(pooled)
    try:
        study = _with_columns(study, words) if words else study
    except SettingError as error:
        allowed = f"a file, since a draft names no value that few patients have, and then {error}"
        raise SettingError("schema", None, allowed) from None
    for column in numbers:
        # If the plan compares or orders them, they are a scale and name nothing.
        with suppress(SettingError):
            study = _with_columns(study, [column])
    return study


def _pooled(column: Column, is_common: NDArray[np.bool_], public: Sequence[str]) -> Column:
    """Keep also what names nothing new: the plan's values, yes, no, and words for missing."""
    keys, answers = set(map(column.key, public)).union(*YES_NO[1:]), set(answers_of(column))
    kept = [
        code
        for code, level in enumerate(column.categories)
        if is_common[code] or column.key(level) in keys or level not in answers
    ]
    if len(kept) == len(column.categories):
        return column
    if not kept:
        return Column(name=column.name, type="unused", note="Too few patients have each value.")
    shares = [column.shares[code] for code in kept if column.shares]
    shares += [max(0.0, round(1 - sum(shares), 2))] * bool(shares)
    change = {"categories": tuple(column.categories[code] for code in kept), "other": True}
    return column.model_copy(
        update=change | {"shares": tuple(shares), "valid": (*column.valid, OTHER)}
    )


def _patients(column: Column, tables: Sequence[Table]) -> NDArray[np.intp]:
    """Count the patients who have each level."""
    pairs = (
        np.unique(np.c_[table.patients.view(np.int64), table.codes(column.name)], axis=0)
        for table in tables
    )
    return np.bincount(np.vstack(list(pairs))[:, 1] + 1, minlength=len(column.levels) + 1)[1:]


def _are_grades(column: Column) -> bool:
    """A few small numbers name nothing."""
    sizes = [abs(float(value_key(level).replace(",", "."))) for level in column.categories]
    return len(column.levels) <= _MOST_GRADES and max(sizes) <= _HIGHEST_GRADE


def _with_columns(study: Study, columns: Sequence[Column]) -> Study:
    schema, changed = study.given_schema, {column.name: column for column in columns}
    fields = schema.model_dump() | {"columns": [changed.get(c.name, c) for c in schema.columns]}
    return Study(study.plan, Schema.model_validate(fields))


def _outcomes(plan: StudyPlan, only_numeric: bool = False) -> set[str]:
    """Name the columns that outcomes are made of, or only those whose numbers may be used."""
    options = [o for o in plan.options().values() if not (only_numeric and vars(o).get("positive"))]
    names = [vars(each).get(key) for each in options for key in ("outcome", "event")]
    found = {name_key(name) for name in names if name}
    for name, rule in reversed(plan.derive.items()):
        if rule.any or name_key(name) in found:
            found |= {*map(name_key, rule.roles())}
    return found


def _public_values(plan: StudyPlan) -> list[str]:
    """List what the plan itself says, which is public already, and the levels of its models."""
    values = _texts(plan.model_dump(mode="json", include={"include", "derive", "analysis"}))
    for each in plan.options().values():
        if isinstance(each, ValidationOptions):
            values += [level for column, _ in each.features() for level in column.categories]
    return values


def _texts(value: object) -> list[str]:
    if isinstance(value, dict | list):
        items = value.values() if isinstance(value, dict) else value
        return [text for item in items for text in _texts(item)]
    return [str(value)]
