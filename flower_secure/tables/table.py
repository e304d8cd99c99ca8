"""A site's rows, checked against a schema."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from flower_secure.errors import FileError, SettingError
from flower_secure.tables.cells import is_number, value_key
from flower_secure.tables.dates import read_days
from flower_secure.tables.numbers import NumberReader
from flower_secure.tables.schema import Column, Schema
from flower_secure.tables.sheet import Sheet, read_sheet

MISSING = -1
# So many values outside a range, if they are also the majority, point to another unit.
_MANY_OUTSIDE = 10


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
        positive = set(map(value_key, self.schema.positive))
        return np.array([value_key(level) in positive for level in label.levels], np.int32)[codes]

    def values(self) -> pd.DataFrame:
        """All that was read of each row, but for its patient and its site."""
        # Adding 0 turns -0 into 0, which is the same value with other bytes.
        numbers = {name: values + 0.0 for name, values in self._numbers.items()}
        return pd.DataFrame({**numbers, **self._codes})

    def take(self, rows: NDArray[np.intp]) -> "Table":
        return replace(
            self,
            rows=self.rows[rows],
            patients=self.patients[rows],
            sites=None if self.sites is None else self.sites[rows],
            _numbers={name: values[rows] for name, values in self._numbers.items()},
            _codes={name: codes[rows] for name, codes in self._codes.items()},
        )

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


def read_columns(path: Path, schema: Schema, study: Reading | None, labelled: bool = True) -> Table:
    """`read_table`, or with `study` as that asks."""
    sheet = _name_columns(read_sheet(path, [c.name for c in schema.columns]), schema, labelled)
    dates = [] if study is None else [schema.column(name) for name in study.dates]
    columns = [c for c in schema.feature_columns if study is None or c.name in study.columns]
    columns = [column for column in columns if column not in dates]
    if labelled and schema.label:
        columns.append(schema.label_column)
    reader = NumberReader(sheet, [c.name for c in columns if c.type == "number"], schema.decimal)
    numbers, codes = {}, {}
    for column in [*columns, *dates]:
        marks = {value_key(mark) for mark in ("", *schema.missing, *column.missing)}
        if study is not None and column in dates:
            numbers[column.name] = read_days(sheet, column.name, marks, study.date_layout)
        elif column.type == "number":
            numbers[column.name] = _read_numbers(sheet, column, marks, reader, clip=study is None)
        else:
            codes[column.name] = _read_codes(sheet, column, marks)
    patients, sites = np.arange(len(sheet.rows), dtype=np.uint64), None
    if labelled and schema.patient_column:
        patients = read_patients(sheet, schema.patient_column, schema.missing)
    if labelled and schema.site_column:
        sites = _read_sites(sheet, schema.site_column, schema.missing)
    unlabelled = np.zeros(len(sheet.rows), dtype=bool)
    if labelled and schema.label:
        unlabelled = codes[schema.label_column.name] == MISSING
        if unlabelled.all():
            sheet.refuse(schema.label, unlabelled, "no row has a label")
        _note(sheet, schema.label, unlabelled, "left out, for want of a label")
    name = Path(path.stem).stem if path.suffix.lower() == ".gz" else path.stem
    notes = tuple(sheet.notes)
    table = Table(schema, path, name, sheet.rows, patients, sites, notes, numbers, codes)
    return table.take(np.flatnonzero(~unlabelled)) if unlabelled.any() else table


def read_patients(sheet: Sheet, name: str, missing: tuple[str, ...]) -> NDArray[np.uint64]:
    """Hash the ids, so that they can be compared between files and are not carried along."""
    keys = _required_keys(sheet, name, missing, "the patient")
    hashes: NDArray[np.uint64] = pd.util.hash_array(keys.to_numpy(), categorize=False)
    return hashes[sheet.column(name).codes]


def _name_columns(sheet: Sheet, schema: Schema, labelled: bool) -> Sheet:
    """Without a header, the columns are the schema's, in its order."""
    if sheet.has_header:
        return sheet
    if schema.header:
        raise FileError(
            f"{sheet.path}, row {sheet.rows[0]}: it is not a header with the schema's columns: "
            "add one, or put header = false in the schema"
        )
    names = [column.name for column in schema.columns]
    if not labelled and schema.label and len(sheet.columns) == len(names) - 1:
        names.remove(schema.label_column.name)
    surplus = sheet.columns[len(names) :]
    if len(sheet.columns) < len(names) or any(column.filled().any() for column in surplus):
        raise FileError(
            f"{sheet.path}, row {sheet.rows[0]}: it has {len(sheet.columns)} columns and no "
            f"header, and the schema has {len(names)}"
        )
    return replace(sheet, names=names)


def _read_numbers(
    sheet: Sheet, column: Column, marks: set[str], reader: NumberReader, clip: bool
) -> NDArray[np.float64]:
    cells = sheet.column(column.name)
    values = reader.read(column.name)
    unreadable = np.isnan(values)
    unreadable[unreadable] = [value_key(text) not in marks for text in cells.texts[unreadable]]
    advice = "correct it, remove the row if it is no patient, or list the mark under missing"
    sheet.refuse(column.name, unreadable[cells.codes], f"not a number: {advice}")
    values[np.isin(values, [float(mark) for mark in marks if is_number(mark)])] = np.nan
    values = values[cells.codes]
    low, high = column.bounds
    outside = (values < low) | (values > high)
    fault = f"outside the range {low:g} to {high:g}"
    if outside.sum() > max(_MANY_OUTSIDE, np.isfinite(values).sum() / 2):
        sheet.refuse(column.name, outside, f"{fault}: check the unit and the missing-value marks")
    _note(sheet, column.name, outside & clip, f"{fault}, so clipped to it")
    _note_if_empty(sheet, column, np.isnan(values))
    return np.clip(values, low, high) if clip else values


def _read_codes(sheet: Sheet, column: Column, marks: set[str]) -> NDArray[np.int32]:
    cells = sheet.column(column.name)
    known = dict.fromkeys(marks, MISSING)
    known |= {value_key(category): code for code, category in enumerate(column.categories)}
    other = len(column.categories)
    codes = np.array([known.get(key, other) for key in cells.value_keys()], np.int32)[cells.codes]
    unlisted = codes == other
    fault = "not one of the schema's categories"
    if not column.other:
        sheet.refuse(column.name, unlisted, f"{fault}: correct it, list it, or set other = true")
    _note(sheet, column.name, unlisted, f"{fault}, so counted as other")
    _note_if_empty(sheet, column, codes == MISSING)
    return codes


def _read_sites(sheet: Sheet, name: str, missing: tuple[str, ...]) -> pd.Categorical:
    cells = sheet.column(name)
    keys = _required_keys(sheet, name, missing, "the site")
    codes, _ = pd.factorize(keys, sort=True)
    first_spellings = cells.texts.groupby(codes).first()
    return pd.Categorical.from_codes(codes[cells.codes], first_spellings.tolist())


def _required_keys(sheet: Sheet, name: str, missing: tuple[str, ...], role: str) -> pd.Series:
    cells = sheet.column(name)
    keys = cells.value_keys()
    absent = keys.isin(["", *map(value_key, missing)]).to_numpy()
    sheet.refuse(name, absent[cells.codes], f"{role} is missing: fill it in, or remove the row")
    return keys


def _note(sheet: Sheet, name: str, marked: NDArray[np.bool_], what: str) -> None:
    if marked.any():
        sheet.notes.append(f"{sheet.place(name, marked)}: {what}")


def _note_if_empty(sheet: Sheet, column: Column, absent: NDArray[np.bool_]) -> None:
    if absent.all():
        sheet.notes.append(f"{sheet.path}, column {column.name!r}: every value is missing")
