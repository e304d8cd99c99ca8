"""Draft a schema from the data, for a person to review."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd

from flower_secure.errors import FileError, SettingError
from flower_secure.files import require_distinct
from flower_secure.tables import identifiers
from flower_secure.tables.cells import MISSING_MARKS, name_key, value_key
from flower_secure.tables.draft_columns import (
    COMMON,
    MOST_CATEGORIES,
    Keys,
    describe_label,
    label_marks,
    unused,
)
from flower_secure.tables.draft_features import Drafter
from flower_secure.tables.giveaways import Giveaways
from flower_secure.tables.merging import merge_rows
from flower_secure.tables.schema import Schema
from flower_secure.tables.schema_file import build_schema
from flower_secure.tables.sheet import Sheet, read_sheet
from flower_secure.tables.tally import Tally, tally_of, without
from flower_secure.tables.values import read_patients

# REDCap's columns that say which of a patient's rows this is.
_OF_A_ROW = ("event name", "repeat instrument", "repeat instance")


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
    if name := roles["patient_column"]:
        as_text = any(sheet.column(name).merged_codes().any() for sheet in sheets)
        settled[name] = unused("Keeps a patient's rows together.")
        settled[name] |= {"tier": "identifier", "as_text": as_text}
        ids = [read_patients(sheet, name, MISSING_MARKS, as_text) for sheet in sheets]
        if one_row_a_patient:
            merged = [each for each in spelled.values() if each not in settled]
            pairs = zip(sheets, ids, strict=True)
            sheets = [merge_rows(*pair, merged, MISSING_MARKS, label) for pair in pairs]
        else:
            patients = pd.factorize(np.concatenate(ids))[0]
    if name := roles["site_column"]:
        settled[name] = unused("Divides the rows among sites.")
    drafter = Drafter(sheets, patients, decimal)
    if name := roles["label"]:
        settled[name], positive = _draft_label(drafter, name, positive)
    types = {spelled[name_key(name)]: kind for name, kind in (wanted or {}).items()}
    described = settled | drafter.describe([n for n in spelled.values() if n not in settled], types)
    fields = {
        "drafted": True,
        "positive": positive,
        "one_row_a_patient": one_row_a_patient,
        "header": all(sheet.has_header for sheet in sheets),
        "encoding": encoding,
        "decimal": decimal,
        "columns": [{"name": name} | described[name] for name in spelled.values()],
    }
    return build_schema(fields | roles, files[0])


def _read_sheets(
    files: Sequence[Path], given: list[str], names: Sequence[str], encoding: str | None
) -> list[Sheet]:
    if not files:
        raise SettingError("data", [], "one file or more")
    sheets: list[Sheet] = []
    for path in files:
        sheet = read_sheet(path, [*given, *names], encoding)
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
