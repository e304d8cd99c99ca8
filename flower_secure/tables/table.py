"""A site's rows, checked against a schema."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from flower_secure.errors import FileError, SettingError
from flower_secure.tables.cells import HIDDEN, MERGED, PACKAGE_MARKS, Grid, value_key
from flower_secure.tables.dates import read_days
from flower_secure.tables.formats import read_grid
from flower_secure.tables.identifiers import find_repeated_id, refuse_at_two_sites
from flower_secure.tables.missing_codes import check_column, require_decided
from flower_secure.tables.schema import Column, Schema
from flower_secure.tables.sheet import Sheet, sheet_of
from flower_secure.tables.values import MISSING as MISSING
from flower_secure.tables.values import (
    find_labelled,
    read_codes,
    read_numbers,
    read_patients,
    read_site_names,
    refuse_thousands,
)

# Fewer rows may be alike by chance.
_MANY_ALIKE = 20
_TWO_PEOPLE = (
    'patient_ids = "local" makes those two people, who would count as one. Put the site\'s name '
    "before each id"
)


@dataclass(frozen=True)
class Reading:
    """What a study reads: only these columns, with numbers as they are, not clipped.

    `dates` are those of them that hold dates, laid out as `read_days` says.
    """

    columns: Collection[str]
    dates: Collection[str] = ()
    date_layout: str | None = None


@dataclass(frozen=True, eq=False, repr=False)
class Table:
    """The values that the schema allows. Identifiers and free text are not kept.

    Attributes
    ----------
    name
        The site's name, which is the user's text: escape it wherever it is shown.
    rows
        Each row's number in the file.
    patients
        For each row a number that is the same for all rows of a patient.
    sites
        Each row's value in the site column, if the file has one.
    notes
        What was clipped, pooled or left out, one line each. Like errors, they stay at the site.
    repeated_id
        Without a patient column: one that looks like a patient's id, and whose values repeat.
    """

    schema: Schema
    path: Path
    name: str
    rows: NDArray[np.intp]
    patients: NDArray[np.uint64]
    sites: pd.Categorical | None
    notes: tuple[str, ...]
    _numbers: Mapping[str, NDArray[np.float64]]
    _codes: Mapping[str, NDArray[np.int32]]
    repeated_id: str | None = None

    def __len__(self) -> int:
        return len(self.rows)

    def count_patients(self) -> int:
        return len(pd.unique(self.patients))

    def numbers(self, name: str) -> NDArray[np.float64]:
        """A number column, with NaN where it is missing. Outside a study it is within its range.

        A study's dates are numbers too: of days.
        """
        if (values := self._numbers.get(self.schema.column(name).name)) is None:
            raise SettingError("column", name, "a number in the schema, and no identifier")
        return values

    def codes(self, name: str) -> NDArray[np.int32]:
        """A category column as indices into its `levels`, with -1 where it is missing."""
        if (codes := self._codes.get(self.schema.column(name).name)) is None:
            raise SettingError("column", name, "a category in the schema, and no identifier")
        return codes

    def labels(self) -> NDArray[np.int32]:
        """Each row's index into the schema's `classes`."""
        label = self.schema.label_column
        codes = self.codes(label.name)
        if not self.schema.positive:
            return codes
        positive = set(map(label.key, self.schema.positive))
        return np.array([label.key(level) in positive for level in label.levels], np.int32)[codes]

    def values(self) -> pd.DataFrame:
        """All that was read of each row, but for its patient and its site."""
        # Adding 0 turns -0 into 0, which is the same value with other bytes.
        numbers = {name: values + 0.0 for name, values in self._numbers.items()}
        return pd.DataFrame({**numbers, **self._codes})

    def is_blank(self) -> NDArray[np.bool_]:
        """Mark the rows in which every value is missing."""
        parts = [
            *map(np.isnan, self._numbers.values()),
            *(c == MISSING for c in self._codes.values()),
        ]
        return np.asarray(np.all(parts, axis=0) | np.zeros(len(self), bool))

    def take(self, rows: NDArray[np.intp]) -> "Table":
        return replace(
            self,
            rows=self.rows[rows],
            patients=self.patients[rows],
            sites=None if self.sites is None else self.sites[rows],
            _numbers={name: values[rows] for name, values in self._numbers.items()},
            _codes={name: codes[rows] for name, codes in self._codes.items()},
        )

    def with_values(self, schema: Schema, values: Mapping[str, NDArray[Any]]) -> "Table":
        """Add or replace columns of numbers or of codes, under a schema that has them."""
        numbers = {name: cells for name, cells in values.items() if cells.dtype.kind == "f"}
        codes = {**self._codes, **{n: cells for n, cells in values.items() if n not in numbers}}
        return replace(self, schema=schema, _numbers={**self._numbers, **numbers}, _codes=codes)

    def within_ranges(self) -> "Table":
        """Clip each number to its range."""
        ranges = {c.name: c.bounds for c in self.schema.columns if c.is_read and c.type == "number"}
        clipped = {
            name: values.clip(*ranges[name]) if name in ranges else values
            for name, values in self._numbers.items()
        }
        return replace(self, _numbers=clipped)

    def is_first_row(self) -> NDArray[np.bool_]:
        """Mark each patient's first row."""
        return np.asarray(~pd.Series(self.patients).duplicated())

    def first_rows(self) -> "Table":
        """Keep each patient's first row, so that a patient adds one row to a statistic."""
        return self.take(np.flatnonzero(self.is_first_row()))


def read_table(path: Path, schema: Schema, *, labelled: bool = True) -> Table:
    """Read one file, or raise FileError. Rows without a label are left out.

    With `labelled=False`, for scoring, only the features' columns are needed and every row is kept.
    """
    return read_columns(path, schema, None, labelled)


def read_columns(
    path: Path,
    schema: Schema,
    study: Reading | None,
    labelled: bool = True,
    *,
    as_one_site: bool = False,
) -> Table:
    """Read the columns that a study asks for, or without one those of `read_table`.

    A hospital's table is read `as_one_site`: it is one in each sum, whatever its site column says.
    """
    grid = read_grid(path, [c.name for c in schema.columns], schema.encoding)
    return table_of(grid, path, schema, study, labelled, as_one_site=as_one_site)


def table_of(
    grid: Grid,
    path: Path,
    schema: Schema,
    study: Reading | None = None,
    labelled: bool = True,
    *,
    as_one_site: bool = False,
) -> Table:
    """Do as `read_columns` does, with a grid from anywhere. Errors name `path`.

    What a row becomes follows from the schema, the header and that row. Other rows can only bring
    about an error, or under `one_row_a_patient` add to their own patient's row.
    """
    dates = [] if study is None else [schema.column(name) for name in study.dates]
    columns = [c for c in schema.feature_columns if study is None or c.name in study.columns]
    columns = [column for column in columns if column not in dates]
    label = schema.label if labelled else None
    columns += [schema.label_column] if label else []
    patient = schema.patient_column if labelled or schema.one_row_a_patient else None
    site = schema.site_column if labelled else None
    needed = [c.name for c in (*columns, *dates)] + [name for name in (patient, site) if name]
    sheet = sheet_for(grid, path, schema, needed, labelled)
    usual = {"", *PACKAGE_MARKS, *map(value_key, schema.missing)}

    def marks(column: Column) -> set[str]:
        as_written = schema.missing if column.similar == "different" and column.is_read else ()
        return usual | set(map(column.key, (*column.missing, *as_written)))

    require_decided(columns)
    for column in columns:
        refuse_thousands(sheet, schema, column)
        check_column(sheet, schema, column, marks(column), is_scoring=not labelled)
    numbers, codes = {}, {}
    for column in [*columns, *dates]:
        if study is not None and column in dates:
            layout = study.date_layout or schema.date_format
            numbers[column.name] = read_days(sheet, column.name, marks(column), layout)
        elif column.type == "number":
            values = read_numbers(sheet, column, marks(column), schema.decimal, clip=study is None)
            numbers[column.name] = values
        else:
            codes[column.name] = read_codes(sheet, column, marks(column))
    patients, sites, repeated = np.arange(len(sheet.rows), dtype=np.uint64), None, None
    if patient:
        patients = read_patients(sheet, schema.column(patient), marks(schema.column(patient)))
    elif labelled:
        are_local = schema.patient_ids == "local" or not as_one_site
        repeated = find_repeated_id(sheet, schema.missing, site if are_local else None)
    if site:
        sites = read_site_names(sheet, schema.column(site), marks(schema.column(site)))
        codes[site] = sites.codes.astype(np.int32)
        # From here on, either of these tells patients apart by id alone.
        if patient and schema.patient_ids == "local" and (as_one_site or schema.one_row_a_patient):
            named = np.where(sites.isna(), np.nan, sites.codes)
            refuse_at_two_sites(sheet, patient, patients, named, _TWO_PEOPLE)
    if schema.one_row_a_patient:
        merged = _merge_rows(sheet, schema, patients, numbers | codes)
        numbers, codes = ({name: merged[name] for name in each} for each in (numbers, codes))
        firsts = ~pd.Series(patients).duplicated().to_numpy()
        sheet, patients = replace(sheet, rows=sheet.rows[firsts]), patients[firsts]
    if site and sites is not None:
        sites = pd.Categorical.from_codes(codes.pop(site), sites.categories)
        sheet.refuse(site, sites.isna(), "the site is missing: fill it in, or remove the row")
    is_kept = np.ones(len(sheet.rows), dtype=bool)
    if label:
        is_kept = find_labelled(sheet, schema, codes[schema.label_column.name])
        read = numbers | codes
        features = [read[column.name] for column in columns[:-1]]
        _refuse_if_alike(sheet, schema, features, is_kept)
    name = Path(path.stem).stem if path.suffix.lower() == ".gz" else path.stem
    notes = tuple(dict.fromkeys(sheet.notes))
    table = Table(schema, path, name, sheet.rows, patients, sites, notes, numbers, codes, repeated)
    return table if is_kept.all() else table.take(np.flatnonzero(is_kept))


def sheet_for(
    grid: Grid, path: Path, schema: Schema, needed: Collection[str], labelled: bool = True
) -> Sheet:
    """Lay a grid out as the schema says. Without a header, its columns are in that order."""
    names = [column.name for column in schema.columns]
    orders = [] if schema.header else [names]
    if orders and schema.label and not labelled:
        orders.append([name for name in names if name != schema.label_column.name])
    settled = [HIDDEN] * schema.read_hidden_rows + [MERGED] * schema.fill_merged_cells
    return sheet_of(grid, path, names, needed, by_position=orders, settled=settled)


def _merge_rows(
    sheet: Sheet, schema: Schema, patients: NDArray[np.uint64], read: Mapping[str, NDArray[Any]]
) -> dict[str, NDArray[Any]]:
    """Give each patient's one value in each column, as for REDCap's row for each event or form."""
    owners, merged, conflicts = pd.factorize(patients)[0], {}, {}
    for name, values in read.items():
        is_code, rule = values.dtype.kind == "i", schema.column(name).merge
        given = np.where(values == MISSING, np.nan, values) if is_code else values
        kept = pd.Series(given).groupby(owners).agg(rule or "first").to_numpy()
        if rule is None and (differs := ~np.isnan(given) & (given != kept[owners])).any():
            conflicts[name] = differs
        merged[name] = np.nan_to_num(kept, nan=MISSING).astype(np.int32) if is_code else kept
    for name, differs in conflicts.items():
        others = ", ".join(repr(other) for other in conflicts if other != name)
        sheet.refuse(
            name,
            differs,
            "the patient has another value in an earlier row: correct it, or say which counts "
            'with merge = "first", "last", "min" or "max" for this column in the schema'
            + f". So it is with {others}"
            * bool(others),
        )
    return merged


def _refuse_if_alike(
    sheet: Sheet, schema: Schema, features: list[NDArray[Any]], is_kept: NDArray[np.bool_]
) -> None:
    if not features or is_kept.sum() < _MANY_ALIKE:
        return
    if all(len(pd.unique(values[is_kept])) == 1 for values in features):
        advice = "check that the file has the schema's columns filled in"
        if not (is_kept.all() or schema.one_row_a_patient):
            advice = (
                "if a patient's features and label are in different rows, as in REDCap's events, "
                "put one_row_a_patient = true in the schema (--one-row-a-patient)"
            )
        raise FileError(f"{sheet.path}: all rows with a label have the same features: {advice}")
