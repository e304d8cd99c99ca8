"""Draft a schema from the data, for a person to review."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from flower_secure.errors import FileError, SettingError
from flower_secure.files import require_distinct
from flower_secure.tables import identifiers
from flower_secure.tables.cells import Cells, name_key, value_key
from flower_secure.tables.draft_columns import (
    COMMON,
    MISSING_KEYS,
    MISSING_NUMBERS,
    MOST_CATEGORIES,
    Keys,
    Tally,
    describe_category,
    describe_label,
    describe_number,
    describe_wanted_category,
    label_marks,
    tally_of,
    unused,
    without,
)
from flower_secure.tables.draft_layout import first_values, guess_decimal, guess_sheet
from flower_secure.tables.features import feature_names
from flower_secure.tables.numbers import CENSORED, limits_of, numbers_of, parse
from flower_secure.tables.outcomes import GIVES_AWAY, Giveaways
from flower_secure.tables.schema import Column, Schema
from flower_secure.tables.schema_file import build_schema
from flower_secure.tables.sheet import Sheet
from flower_secure.tables.values import read_patients

# REDCap's columns that say which of a patient's rows this is.
_OF_A_ROW = ("event name", "repeat instrument", "repeat instance")
_WITH_UNIT = r"[$€£] ?[\d.,]+|[\d.,]+( ?[%$€£]| [^\d ]\S{0,7})"
# Up to so many distinct whole numbers are taken for codes, in no order.
_MOST_CODES = 5
_MISSING = pc.SetLookupOptions(pa.array(sorted(MISSING_KEYS)))
_CENSORED_NOTE = (
    'A value such as <5 is read as 2.5, and >90 as 90. With censored = "limit" it is 5.'
)


def draft_schema(
    files: Sequence[Path],
    *,
    label: str | None = None,
    positive: Sequence[str] = (),
    patient_column: str | None = None,
    site_column: str | None = None,
    drop: Sequence[str] = (),
    names: Sequence[str] = (),
    decimal: str | None = None,
    wanted: Mapping[str, str] | None = None,
    encoding: str | None = None,
    one_row_a_patient: bool = False,
) -> Schema:
    """Draft one schema for all the files, with the first one's columns.

    `names` names the columns of files without a header, which are otherwise `column_1` and so on.
    A `positive` value that the label does not have may be a comparison, such as `>0`.
    `wanted` has the columns that a study names, each as "number", "category" or "any". They are
    not taken for identifiers, and keep their rare values.
    """
    if decimal not in (None, ".", ","):
        raise SettingError("decimal", decimal, "'.' or ','")
    if one_row_a_patient and patient_column is None:
        raise SettingError("patient-column", None, "given, for one row a patient")
    roles = {"label": label, "patient_column": patient_column, "site_column": site_column}
    given = [name for name in (*roles.values(), *drop, *(wanted or ())) if name is not None]
    require_distinct(files)
    sheets = _read_sheets(files, given, names, encoding)
    for each in given:
        sheets[0].column(each)
    spelled = {name_key(name): name for name in sheets[0].names}
    roles = {role: name and spelled[name_key(name)] for role, name in roles.items()}
    settled = {spelled[name_key(name)]: unused("Dropped on request.") for name in drop}
    for key, each in spelled.items():
        if sheets[0].count(each) > 1:
            settled[each] = unused("Several columns have this name, so none of them is read.")
        elif one_row_a_patient and key.removeprefix("redcap ") in _OF_A_ROW:
            settled[each] = unused("Differs among a patient's rows, which are merged.")
    patients = None
    ticks = [each for each in spelled.values() if one_row_a_patient and "___" in each]
    if name := roles["patient_column"]:
        settled[name] = unused("Keeps a patient's rows together.") | {"tier": "identifier"}
        # Whether similar ids are one patient is not for a draft to say: reading stops at them.
        as_written = Column(name=name, type="unused", similar="different")
        ids = [read_patients(sheet, as_written, MISSING_KEYS) for sheet in sheets]
        if one_row_a_patient:
            sheets = [first_values(*pair, ticks) for pair in zip(sheets, ids, strict=True)]
        else:
            patients = pd.factorize(np.concatenate(ids))[0]
    if name := roles["site_column"]:
        settled[name] = unused("Divides the rows among sites.")
    drafter = Drafter(sheets, patients, decimal)
    if name := roles["label"]:
        settled[name], positive = _draft_label(drafter, name, positive)
    types = {spelled[name_key(name)]: kind for name, kind in (wanted or {}).items()}
    described = settled | drafter.describe([n for n in spelled.values() if n not in settled], types)
    for name in ticks:
        # REDCap exports a checkbox, `illness___1`, as 0 wherever its form was not filled in.
        if described[name].get("categories") == ["0", "1"]:
            described[name] |= {"merge": "max", "note": "Ticked if it is in any of the rows."}
    fields = {
        "drafted": True,
        "positive": positive,
        "one_row_a_patient": one_row_a_patient,
        "header": all(sheet.has_header for sheet in sheets),
        "encoding": encoding,
        "decimal": drafter.decimal,
        "columns": [{"name": name} | described[name] for name in spelled.values()],
    }
    return build_schema(fields | roles, files[0])


def describe_draft(schema: Schema) -> str:
    """Say what a draft has decided. Names are quoted, so that they stay plain text."""
    used, features = len(schema.feature_columns), len(feature_names(schema))
    lines = [f"{used} of {len(schema.columns)} columns give {features} features."]
    lines += [f"  {column.name!r}: {column.note}" for column in schema.columns if column.note]
    if schema.label and schema.positive:
        label = schema.label_column
        negative = [level for level in label.levels if level not in schema.positive]
        lines += [f"These labels count as negative: {', '.join(map(repr, negative))}."]
    if schema.label is None:
        lines.append("There is no label: training needs --label.")
    if schema.patient_column is None:
        lines.append("Each row counts as a patient. If patients recur, give --patient-column.")
    lines.append("The draft comes from the data, and no ε covers it. Review it before sharing it.")
    return "\n".join(lines)


class Drafter:
    """Looks at the same column of all files together. `patients` numbers each row's."""

    def __init__(
        self, sheets: Sequence[Sheet], patients: NDArray[np.intp] | None, decimal: str | None
    ) -> None:
        self.sheets, self.patients, self.decimal = sheets, patients, decimal
        self.files = ", ".join(str(sheet.path) for sheet in sheets)
        self.giveaways: Giveaways | None = None

    def describe(self, names: Sequence[str], wanted: Mapping[str, str]) -> dict[str, Keys]:
        """Give each column's keys. `wanted` has the types that a study needs."""
        described = {name: self._classify(name, wanted.get(name)) for name in names}
        numbers = [name for name, keys in described.items() if keys["type"] == "number"]
        self.decimal = self.decimal or guess_decimal(self.sheets, numbers)
        for name in numbers:
            rule = described[name].get("censored")
            columns = (sheet.column(name) for sheet in self.sheets)
            values = np.concatenate([numbers_of(c, self.decimal, rule)[c.codes] for c in columns])
            keys = describe_number(values, name in wanted)
            described[name] = described[name] | keys if keys["type"] == "number" else keys
            if self.giveaways and keys["type"] == "number" and self.giveaways.by_number(values):
                described[name]["note"] = GIVES_AWAY
        return described

    def words_of(self, name: str) -> dict[str, str]:
        """Give a column's value labels."""
        labels = (sheet.labels.get(name_key(name), {}) for sheet in reversed(self.sheets))
        return {code: word for each in labels for code, word in each.items()}

    def worded(self, name: str) -> Cells:
        """Give a column, with its labels in place of its codes if every code has one."""
        cells, words = self._joined(name), self.words_of(name)
        if not words or not cells.among({*words, *MISSING_KEYS}).all():
            return cells
        return Cells(pa.array([words.get(key, key) for key in cells.value_keys()]), cells.codes)

    def counts(self, cells: Cells) -> NDArray[np.intp]:
        """Count the rows of each distinct text that is not a mark for a missing value."""
        if cells.plain_numbers is not None:
            return np.where(np.isnan(cells.plain_numbers), 0, cells.counts())
        is_missing = pc.is_in(pc.utf8_lower(cells.texts), options=_MISSING)
        return np.where(is_missing.to_numpy(zero_copy_only=False), 0, cells.counts())

    def _joined(self, name: str) -> Cells:
        first, *others = columns = [sheet.column(name) for sheet in self.sheets]
        if not others:
            return first
        return Cells.of(pa.concat_arrays([cells.texts.take(cells.codes) for cells in columns]))

    def _classify(self, name: str, wanted: str | None) -> Keys:
        """A number's figures come later, since its decimal mark may follow from other columns."""
        cells = self.worded(name)
        if not (counts := self.counts(cells)).any():
            return unused("It has no values.")
        values, number = cells.plain_numbers, dict[str, object](type="number")
        strays = np.zeros(len(counts), bool)
        if values is None:
            values = np.fmax(parse(cells, "."), parse(cells, ","))
            if (
                np.count_nonzero(counts) > 20
                and 2 * counts[cells.matches(_WITH_UNIT)].sum() > counts.sum()
            ):
                return unused("Numbers with a unit: export them without it.")
            # Alone, the likes of <30 and >30 are categories.
            if (
                np.isfinite(values).sum() > _MOST_CODES
                and cells.matches(rf"{CENSORED}[\d.,]+").any()
            ):
                values = np.fmax(parse(limits_of(cells), "."), parse(limits_of(cells), ","))
                number |= {"censored": "half", "note": _CENSORED_NOTE}
            marks = cells.matches(f"(?i){'|'.join(MISSING_NUMBERS)}")
            number["missing"] = sorted(
                {text.lower() for text in cells.texts.filter(marks).to_pylist()}
            )
            strays = np.isnan(values) & ~marks & (counts > 0)
        numeric = bool(counts[strays].sum() < counts[~np.isnan(values)].sum() / 4)
        if wanted is None:
            flagged = identifiers.flag(name, cells, counts, values if numeric else None)
        else:
            flagged = None if numeric else identifiers.flag_dates(cells, counts)
        if flagged:
            return flagged
        is_measured = numeric and not _are_codes(name, cells, values, strays)
        if wanted == "number" or (is_measured and wanted != "category"):
            return number
        return self._category(name, cells, wanted is not None, numeric)

    def _category(self, name: str, cells: Cells, is_wanted: bool, numeric: bool) -> Keys:
        as_text = any(_has_leading_zero(text) for text in cells.listed) and (
            identifiers.names_a_code(name)
            or any(sheet.column(name).merged_codes().any() for sheet in self.sheets)
        )
        tally = tally_of(cells, self.patients, as_text)
        keys = describe_wanted_category(tally, numeric) if is_wanted else describe_category(tally)
        codes = pd.factorize(cells.value_keys(as_text))[0][cells.codes]
        if self.giveaways and keys["type"] == "category" and self.giveaways.by_category(codes):
            keys["note"] = GIVES_AWAY
        return keys | {"as_text": as_text and keys["type"] == "category"}


def _has_leading_zero(text: str) -> bool:
    return text[:1] == "0" and text[1:2].isdecimal()


def _are_codes(
    name: str, cells: Cells, values: NDArray[np.float64], strays: NDArray[np.bool_]
) -> bool:
    """Tell codes from measurements: by the name, by their number, or by the likes of `V57`."""
    distinct = pd.unique(values[~np.isnan(values)])
    if (len(distinct) <= _MOST_CODES and not (distinct % 1).any()) or identifiers.names_a_code(
        name
    ):
        return True
    lettered = strays.any() and (strays & cells.matches(r"[A-Za-z]{1,2}\d[\d.]*")).sum()
    return bool(2 * lettered > max(strays.sum(), 2))


def _read_sheets(
    files: Sequence[Path], given: list[str], names: Sequence[str], encoding: str | None
) -> list[Sheet]:
    if not files:
        raise SettingError("data", [], "one file or more")
    sheets: list[Sheet] = []
    for path in files:
        sheet = guess_sheet(path, [*given, *names], encoding)
        if names and not sheet.has_header:
            if len(names) != len(sheet.names):
                raise FileError(
                    f"{path}, row {sheet.rows[0]}: it has {len(sheet.names)} columns and no "
                    f"header, and {len(names)} are expected"
                )
            sheet = replace(sheet, names=list(names))
        sheets.append(sheet)
        names = sheets[0].names
    return sheets


def _draft_label(drafter: Drafter, name: str, positive: Sequence[str]) -> tuple[Keys, list[str]]:
    cells, place = drafter.worded(name), f"{drafter.files}, column {name!r}"
    if identifiers.flag_dates(cells, drafter.counts(cells)):
        raise FileError(f"{place}: the label holds dates: export whether it happened instead")
    tally = tally_of(cells, drafter.patients)
    tally = without(tally, marks := label_marks(tally))
    if len(tally) < 2:
        raise FileError(f"{place}: the label has fewer than two classes, so nothing can be learnt")
    if len(tally) > MOST_CATEGORIES:
        raise FileError(f"{place}: a label may have at most {MOST_CATEGORIES} different values")
    if not positive and len(tally) > 2:
        _refuse_rare_classes(drafter, name, tally)
    words = drafter.words_of(name)
    keys, positive = describe_label(tally, [words.get(value_key(p), p) for p in positive])
    chosen = set(map(value_key, positive))
    places = {key: int(key in chosen) if chosen else at for at, key in enumerate(tally)}
    classes = np.array([places.get(key, -1) for key in cells.value_keys()])[cells.codes]
    drafter.giveaways = Giveaways(classes)
    return keys | {"missing": marks}, positive


def _refuse_rare_classes(drafter: Drafter, name: str, tally: Tally) -> None:
    cells, start = drafter.worded(name), 0
    is_rare = cells.among(key for key, count in tally.items() if count.patients < COMMON)
    for sheet in drafter.sheets:
        sheet.refuse(
            name,
            is_rare[cells.codes[start : (start := start + len(sheet.rows))]],
            f"fewer than {COMMON} patients have this class: correct it, or give --positive",
        )
