"""Draft a schema from the data, for a person to review."""

import re
from collections import Counter
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from flower_secure.errors import FileError, SettingError
from flower_secure.files import require_distinct
from flower_secure.tables import identifiers, missing_codes
from flower_secure.tables.cells import (
    CENSORED,
    MISSING_KEYS,
    Cells,
    is_number,
    limits_of,
    name_key,
    numbers_of,
    parse,
    value_key,
    written_key,
)
from flower_secure.tables.draft_columns import (
    COMMON,
    MOST_CATEGORIES,
    Keys,
    codes_in,
    describe_category,
    describe_label,
    describe_number,
    describe_wanted_category,
    tally_of,
    unused,
    with_case_open,
    with_codes,
    without,
)
from flower_secure.tables.draft_layout import first_values, guess_decimal, guess_sheet
from flower_secure.tables.features import feature_names
from flower_secure.tables.missing_codes import (
    AGE_CAP,
    OR_A_CAP,
    Codes,
    marked_missing,
    question,
    show,
)
from flower_secure.tables.outcomes import Giveaways, names_follow_up
from flower_secure.tables.schema import MOST_LABEL, Column, Schema, assignment, build_schema
from flower_secure.tables.sheet import Sheet
from flower_secure.tables.values import read_patients

# REDCap's columns that say which of a patient's rows this is.
_OF_A_ROW = ("event name", "repeat instrument", "repeat instance")
_WITH_UNIT = r"[$€£] ?[\d.,]+|[\d.,]+( ?[%$€£]| [^\d ]\S{0,7})"
# Up to so many distinct whole numbers are taken for codes, in no order.
_MOST_CODES = 5
_MOST_STRAYS = 3
GIVES_AWAY = "Left out, since it gives the label away."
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
    public: Collection[str] = (),
    outcomes: Collection[str] = (),
) -> Schema:
    """Draft one schema for all the files, with the first one's columns.

    `names` names the columns of files without a header, which are otherwise `column_1` and so on.
    A `positive` value that the label does not have may be a comparison, such as `>0`.
    `wanted` has the columns that a study names, each as "number", "category" or "any". They are
    not taken for identifiers, and keep their rare values. Of very many values they keep the common
    and the `public` ones, but those that are `outcomes` keep all.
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
    drafter.public, drafter.outcomes = public, {*map(name_key, outcomes)}
    if name := roles["label"]:
        settled[name], positive = _draft_label(drafter, name, positive)
    types = {spelled[name_key(name)]: kind for name, kind in (wanted or {}).items()}
    described = settled | drafter.describe([n for n in spelled.values() if n not in settled], types)
    for name in ticks:
        # REDCap exports a checkbox, `illness___1`, as 0 wherever its form was not filled in.
        if described[name].get("categories") == ["0", "1"]:
            described[name] |= {"merge": "max", "note": "Ticked if it is in any of the rows."}
    for name, title in sheets[0].titles.items():
        if name in described and title != name:
            described[name] = described[name] | {"label": title[:MOST_LABEL]}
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
    lines += [f"  {line}" for line in marked_missing(schema.columns)]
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
        self.public: Collection[str] = ()
        self.outcomes: Collection[str] = ()
        self._codes: dict[str, Codes] = {}

    def describe(self, names: Sequence[str], wanted: Mapping[str, str]) -> dict[str, Keys]:
        """Give each column's keys. `wanted` has the types that a study needs."""
        described = {name: self._classify(name, wanted.get(name)) for name in names}
        # A negative code that is clear in two columns is the file's own, and settles some doubts.
        clear = Counter(code for codes in self._codes.values() for code in codes.clear if code < 0)
        usual = {code for code, columns in clear.items() if columns > 1}
        for name in [name for name, codes in self._codes.items() if usual & {*codes.doubtful}]:
            described[name] = self._classify(name, wanted.get(name), usual)
        numbers = [name for name, keys in described.items() if keys["type"] == "number"]
        self.decimal = self.decimal or guess_decimal(self.sheets, numbers)
        for name in numbers:
            rule = "half" if "censored" in described[name] else None
            columns = (sheet.column(name) for sheet in self.sheets)
            values = np.concatenate([numbers_of(c, self.decimal, rule)[c.codes] for c in columns])
            described[name] = self._number(name, described[name], values, name in wanted)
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

    def _classify(self, name: str, wanted: str | None, usual: Collection[float] = ()) -> Keys:
        """A number's figures come later, since its decimal mark may follow from other columns."""
        cells = self.worded(name)
        if not (counts := self.counts(cells)).any():
            return unused("It has no values.")
        values, number = cells.plain_numbers, dict[str, Any](type="number", missing=[])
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
            strays = np.isnan(values) & (counts > 0)
            if np.isfinite(values).any():
                marks = strays & cells.matches(missing_codes.no_number(values))
                number["missing"] = sorted({*map(str.lower, cells.texts.filter(marks).to_pylist())})
                strays, counts = strays & ~marks, np.where(marks, 0, counts)
        # A word or two among many numbers may be codes, in however many rows they are.
        numeric = bool(counts[strays].sum() < counts[~np.isnan(values)].sum() / 4) or (
            strays.sum() <= _MOST_STRAYS and np.isfinite(values).sum() > 20
        )
        if numeric:
            labels = self.words_of(name)
            codes = self._codes[name] = missing_codes.find_codes(name, values, counts, labels)
            # Beside 0, -1 may be a real step down in any file.
            settled = {*usual} & {*codes.doubtful} - ({-1} if 0 in values else set())
            codes.clear += settled
            codes.doubtful = [code for code in codes.doubtful if code not in settled]
            is_code = codes.among(values)
            values, counts = np.where(is_code, np.nan, values), np.where(is_code, 0, counts)
        if wanted is None:
            flagged = identifiers.flag(name, cells, counts, values if numeric else None)
        else:
            flagged = None if numeric else identifiers.flag_dates(cells, counts)
        if flagged:
            return flagged
        is_measured = numeric and not _are_codes(name, cells, values, strays)
        if wanted == "number" or (is_measured and wanted != "category"):
            return number | self._ask_of_words(cells, strays, number)
        return self._category(name, cells, wanted is not None)

    def _ask_of_words(self, cells: Cells, strays: NDArray[np.bool_], keys: Keys) -> Keys:
        """Ask what a number's other texts mean. Reading names the rows of the rare ones."""
        if "censored" not in keys and not strays.any():
            return {}
        is_capped = cells.matches(r"[>≥].*") & ~strays
        rows = np.flatnonzero((strays | is_capped)[cells.codes])
        tally = tally_of(cells.take(rows), None if self.patients is None else self.patients[rows])
        common = [count.text for count in tally.values() if count.patients >= COMMON]
        if words := [text for text in common if text.isprintable() and re.fullmatch(r"\D+", text)]:
            line = assignment("missing", (*keys["missing"], *words))
            problem = f"{' and '.join(map(repr, words))} is no number"
            otherwise = "If it stands for a number or a limit, export that, such as 0 or <5"
            return {"undecided": f"{problem}. If it means unknown, write {line}. {otherwise}"}
        if caps := [text for text in common if text[0] in ">≥" and "censored" in keys]:
            problem = f"{caps[0]!r} is a cap, so neither a measurement nor missing"
            answer = 'To read it as that limit, write censored = "limit"'
            return {"undecided": f"{problem}. {answer}", "censored": None, "note": ""}
        return {}

    def _number(self, name: str, keys: Keys, values: NDArray[np.float64], is_wanted: bool) -> Keys:
        codes = self._codes.get(name, Codes())
        measured = np.where(codes.among(values), np.nan, values)
        figures = describe_number(measured, is_wanted)
        if figures["type"] != "number":
            return figures
        keys = keys | figures | {"missing": [*keys["missing"], *map(show, codes.clear)]}
        if codes.capped:
            keys["undecided"] = AGE_CAP
        elif asked := tuple(map(show, codes.doubtful)):
            low, high = figures["range"]
            wider = min(low, *codes.doubtful), max(high, *codes.doubtful)
            if_real = {"valid": asked} | ({} if wider == (low, high) else {"range": wider})
            keys["undecided"] = question(asked, keys["missing"], **if_real)
            keys["undecided"] += OR_A_CAP * (codes.doubtful[-1] > figures["centre"])
        if self.giveaways and (names_follow_up(name) or self.giveaways.by_number(measured)):
            return _left_out(keys)
        return keys

    def _category(self, name: str, cells: Cells, is_wanted: bool) -> Keys:
        as_text = any(_has_leading_zero(text) for text in cells.listed) and (
            identifiers.names_a_code(name)
            or any(sheet.column(name).merged_codes().any() for sheet in self.sheets)
        )
        key_of: Callable[[str], str] = partial(value_key, as_text=True) if as_text else value_key
        if is_cased := cells.cased_codes().any():
            key_of = written_key
        tally = tally_of(cells, self.patients, key_of)
        clear, doubtful = codes_in(name, tally)
        settled = {*map(show, self._codes.get(name, Codes()).clear)} & {*tally}
        clear, doubtful = [*clear, *settled], [key for key in doubtful if key not in settled]
        real = without(tally, clear + doubtful)
        if is_wanted:
            public, is_outcome = {*map(key_of, self.public)}, name_key(name) in self.outcomes
            keys = describe_wanted_category(real, public, is_outcome)
        else:
            keys = describe_category(real)
        if keys["type"] != "category":
            return keys
        keys = with_codes(keys, tally, clear, doubtful) | {"as_text": as_text}
        keys = with_case_open(keys) if is_cased else keys
        codes = pd.factorize(cells.value_keys(key_of))[0][cells.codes]
        return _left_out(keys) if self.giveaways and self.giveaways.by_category(codes) else keys


def _left_out(keys: Keys) -> Keys:
    """The figures stay, so that one word brings the column back."""
    way_back = f'If it is known when a prediction is made, set type = "{keys["type"]}".'
    return keys | unused(f"{GIVES_AWAY} {way_back}")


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
    if len(tally) > MOST_CATEGORIES:
        raise FileError(f"{place}: a label may have at most {MOST_CATEGORIES} different values")
    if cells.cased_codes().any():
        raise FileError(
            f"{place}: some labels differ only in case: write them alike, or draft without a "
            "label and answer the draft's question"
        )
    words = drafter.words_of(name)
    named = [words.get(value_key(each), each) for each in positive]
    keys, positive = describe_label(name, tally, named) if len(tally) > 1 else ({}, [])
    listed, chosen = [*map(value_key, keys.get("categories", ()))], {*map(value_key, positive)}
    if len(listed) < 2:
        raise FileError(f"{place}: the label has fewer than two classes, so nothing can be learnt")
    # A rare word may be a slip for the event, and must not be written into a draft.
    if len(given := without(tally, map(value_key, keys["missing"]))) > 2:
        rare = [key for key in given if tally[key].patients < COMMON and key not in chosen]
        _refuse_rare_classes(drafter, name, [k for k in rare if not (chosen and is_number(k))])
    places = {key: int(key in chosen) if chosen else at for at, key in enumerate(listed)}
    classes = np.array([places.get(key, -1) for key in cells.value_keys()])[cells.codes]
    drafter.giveaways = Giveaways(classes)
    return keys, positive


def _refuse_rare_classes(drafter: Drafter, name: str, rare: list[str]) -> None:
    cells, start = drafter.worded(name), 0
    is_rare = cells.among(rare)
    for sheet in drafter.sheets:
        sheet.refuse(
            name,
            is_rare[cells.codes[start : (start := start + len(sheet.rows))]],
            f"fewer than {COMMON} patients have this class: correct it, give it as --positive, "
            "or draft without a label and list it in the schema",
        )
