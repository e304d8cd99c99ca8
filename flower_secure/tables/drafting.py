"""Draft a schema from the data, for a person to review."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from flower_secure.errors import FileError, SettingError
from flower_secure.files import require_distinct
from flower_secure.tables import identifiers
from flower_secure.tables.cells import is_number, name_key, value_key
from flower_secure.tables.draft_columns import (
    COMMON,
    MISSING_NUMBERS,
    MOST_CATEGORIES,
    Keys,
    describe_category,
    describe_label,
    describe_number,
    describe_wanted_category,
    unused,
)
from flower_secure.tables.numbers import NumberReader, parse
from flower_secure.tables.schema import MISSING_MARKS, Schema
from flower_secure.tables.schema_file import build_schema
from flower_secure.tables.sheet import Sheet, read_sheet
from flower_secure.tables.table import read_patients

_MISSING_KEYS = [value_key(mark) for mark in MISSING_MARKS]
_WITH_UNIT = r"[$€£] ?[\d.,]+|[\d.,]+( ?[%$€£]| [^\d ]\S{0,7})"
# Up to so many distinct whole numbers are taken for codes, in no order.
_MOST_CODES = 5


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
) -> Schema:
    """Draft one schema for all the files, with the first one's columns.

    `names` names the columns of files without a header, which are otherwise `column_1` and so on.
    A `positive` value that the label does not have may be a comparison, such as `>0`.
    `wanted` has the columns that a study names, each as "number", "category" or "any". They are
    not taken for identifiers, and keep their rare values.
    """
    if decimal not in (None, ".", ","):
        raise SettingError("decimal", decimal, "'.' or ','")
    roles = {"label": label, "patient_column": patient_column, "site_column": site_column}
    given = [name for name in (*roles.values(), *drop, *(wanted or ())) if name is not None]
    require_distinct(files)
    sheets = _read_sheets(files, given, names)
    for each in given:
        sheets[0].column(each)
    spelled = {name_key(name): name for name in sheets[0].names}
    roles = {role: name and spelled[name_key(name)] for role, name in roles.items()}
    settled = {spelled[name_key(name)]: unused("Dropped on request.") for name in drop}
    patients = None
    if name := roles["patient_column"]:
        settled[name] = unused("Keeps a patient's rows together.") | {"tier": "identifier"}
        patients = np.concatenate([read_patients(s, name, MISSING_MARKS) for s in sheets])
    if name := roles["site_column"]:
        settled[name] = unused("Divides the rows among sites.")
    if name := roles["label"]:
        tally = _tally(sheets, name, patients)
        _check_label(sheets, name, tally, bool(positive))
        settled[name], positive = describe_label(tally, positive)
    types = {spelled[name_key(name)]: kind for name, kind in (wanted or {}).items()}
    columns = _describe_columns(sheets, settled, patients, decimal, types)
    header = all(sheet.has_header for sheet in sheets)
    fields = {"drafted": True, "positive": positive, "header": header, "decimal": decimal}
    return build_schema(fields | roles | {"columns": columns}, files[0])


def _read_sheets(files: Sequence[Path], given: list[str], names: Sequence[str]) -> list[Sheet]:
    if not files:
        raise SettingError("data", [], "one file or more")
    sheets: list[Sheet] = []
    for path in files:
        sheet = read_sheet(path, [*given, *names])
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


def _describe_columns(
    sheets: list[Sheet],
    settled: dict[str, Keys],
    patients: NDArray[np.uint64] | None,
    decimal: str | None,
    wanted: Mapping[str, str],
) -> list[Keys]:
    described = dict(settled)
    numbers: dict[str, list[str]] = {}
    for name in sheets[0].names:
        if name in settled:
            continue
        counts = _count_texts(sheets, name)
        if counts.empty:
            described[name] = unused("It has no values.")
            continue
        texts = counts.index.to_series()
        values = np.fmax(parse(texts, "."), parse(texts, ","))
        marks = texts.str.lower().isin(MISSING_NUMBERS).to_numpy(bool)
        strays = np.isnan(values) & ~marks
        numeric = counts[strays].sum() < counts[~np.isnan(values)].sum() / 4
        if 2 * counts[texts.str.fullmatch(_WITH_UNIT)].sum() > counts.sum() and len(counts) > 20:
            described[name] = unused("Numbers with a unit: export them without it.")
        elif name in wanted:
            is_number_like = numeric and not _are_codes(name, values, texts[strays])
            if wanted[name] == "number" or (wanted[name] == "any" and is_number_like):
                numbers[name] = sorted(set(texts[marks].str.lower()))
            else:
                tally = _tally(sheets, name, patients)
                described[name] = describe_wanted_category(tally, numeric)
        elif flagged := identifiers.flag(name, counts, numeric):
            described[name] = flagged
        elif numeric and not _are_codes(name, values, texts[strays]):
            numbers[name] = sorted(set(texts[marks].str.lower()))
        else:
            described[name] = describe_category(_tally(sheets, name, patients))
    readers = [(sheet, NumberReader(sheet, numbers, decimal)) for sheet in sheets]
    for name, own_marks in numbers.items():
        parts = [reader.read(name)[sheet.column(name).codes] for sheet, reader in readers]
        described[name] = describe_number(np.concatenate(parts), name in wanted) | {
            "missing": own_marks
        }
    return [{"name": name} | described[name] for name in sheets[0].names]


def _are_codes(name: str, values: NDArray[np.float64], strays: pd.Series) -> bool:
    """Tell codes from measurements: by the name, by their number, or by the likes of `V57`."""
    distinct = np.unique(values[~np.isnan(values)])
    few = len(distinct) <= _MOST_CODES and bool((distinct % 1 == 0).all())
    lettered = strays.str.fullmatch(r"[A-Za-z]{1,2}\d[\d.]*").sum()
    return few or identifiers.names_a_code(name) or bool(2 * lettered > max(len(strays), 2))


def _count_texts(sheets: list[Sheet], name: str) -> pd.Series:
    """Count the rows of each text that is not a missing-value mark."""
    columns = [sheet.column(name) for sheet in sheets]
    counts = pd.concat([pd.Series(cells.counts(), cells.texts) for cells in columns])
    counts = counts.groupby(level=0, sort=False).sum()
    return counts[~counts.index.str.lower().isin(_MISSING_KEYS)]


def _tally(sheets: list[Sheet], name: str, patients: NDArray[np.uint64] | None) -> pd.DataFrame:
    """For each value, whatever its spelling: its usual `text`, its `rows` and its `patients`."""
    columns = [sheet.column(name) for sheet in sheets]
    spellings = pd.concat(
        pd.DataFrame({"key": cells.value_keys(), "text": cells.texts, "rows": cells.counts()})
        for cells in columns
    )
    by_key = spellings.sort_values(["rows", "text"], ascending=[False, True]).groupby("key")
    tally = by_key.agg(text=("text", "first"), rows=("rows", "sum"))
    tally["text"] = [key if is_number(key) else text for key, text in tally["text"].items()]
    tally["patients"] = tally["rows"]
    if patients is not None:
        codes = [tally.index.get_indexer(cells.value_keys())[cells.codes] for cells in columns]
        tally["patients"] = pd.Series(patients).groupby(np.concatenate(codes)).nunique().to_numpy()
    return tally.drop(_MISSING_KEYS, errors="ignore")


def _check_label(sheets: list[Sheet], name: str, tally: pd.DataFrame, is_binary: bool) -> None:
    place = f"{', '.join(str(sheet.path) for sheet in sheets)}, column {name!r}"
    if len(tally) < 2:
        raise FileError(f"{place}: the label has fewer than two classes, so nothing can be learnt")
    if len(tally) > MOST_CATEGORIES:
        raise FileError(f"{place}: a label may have at most {MOST_CATEGORIES} different values")
    if is_binary or len(tally) == 2:
        return
    rare = tally.index[tally["patients"] < COMMON]
    for sheet in sheets:
        cells = sheet.column(name)
        sheet.refuse(
            name,
            cells.value_keys().isin(rare).to_numpy()[cells.codes],
            f"fewer than {COMMON} patients have this class: correct it, or give --positive",
        )
