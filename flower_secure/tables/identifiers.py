"""Spot columns that may name a person. It is a first pass for a reviewer, and misses some."""

import re
from collections.abc import Callable, Iterable
from functools import lru_cache, partial
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from flower_secure.errors import FileError
from flower_secure.tables.cells import PACKAGE_MARKS, Cells, value_key
from flower_secure.tables.dates import DATE
from flower_secure.tables.sheet import Sheet

_PERSON = "patient|pat|pt|subject|person|participant|member|encounter|visit|record|account|nhs"
_KEY = "id|ids|nbr|no|nr|num|number|key|code"
_ALWAYS = re.compile(
    r"\b(mrn|ssn|dob|e ?mail|(tele)?phone|fax|address|street|zip(code)?|post(al)? ?code|passport"
    r"|uuid|guid|surname|birth ?(date|day)|date of birth|social security"
    rf"|(first|last|full|given|family|middle|{_PERSON}) ?name|({_PERSON}) ?({_KEY})$)\b"
    r"|^(name|id|pid|patient|subject)$"
)
_KEY_NAME = re.compile(rf"\b({_KEY})$|^id\b")
# A stay or a sample that is in two rows has its patient in two as well.
_OF_A_PATIENT = re.compile(
    r"^(id|ids|pid|eid|patient|pat|subject|participant|person|seqn|u?subjid)$"
    r"|\b(mrn|ssn|pseudonym)\b|^(patient|unique)\w*id$"
    r"|\b(patient|pat|pt|subj|subject|person|participant|member|record|nhs)"
    rf" ?({_KEY})$|\b(encounter|admission|hadm|stay) ?id$"
)
# Of the other columns that end in "id", these have many values and name no patient.
_OF_A_GROUP = re.compile(
    r"hospital|site|cent(re|er)|clinic|practice|ward|unit|doctor|physician|surgeon|provider"
    r"|family|household|cluster|pair|match|type|source|code|concept"
)
_CONTACT = r"\S+@\S+\.\S+|https?://\S+|\d{3}-\d\d-\d{4}|(\+\d+ )?\(?\d{3}\)?[ -]\d{3}-\d{4}"


@lru_cache(maxsize=8)
def words(name: str) -> str:
    """Turn `PatientID` and `patient_id` into `patient id`."""
    return re.sub(r"[\W_]+", " ", re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name)).strip().casefold()


def names_a_code(name: str) -> bool:
    return bool(re.search(r"\b(id|code|icd ?\d*)$", words(name)))


def is_repeated_id(name: str, counts: Callable[[], NDArray[np.intp]]) -> bool:
    """Whether a column looks like a patient's id, and has some value in several rows.

    `counts` gives the rows of each value that is not missing. Most names do not need it.
    """
    is_clear = bool(_OF_A_PATIENT.search(said := words(name)))
    if not is_clear and (not re.search(r"\bid$|^id\b", said) or _OF_A_GROUP.search(said)):
        return False
    rows = counts()
    return bool((rows > 1).any() and (is_clear or len(rows) > max(rows.sum() / 20, 20)))


def find_repeated_id(sheet: Sheet, missing: Iterable[str], site_column: str | None) -> str | None:
    """Name the first such column of a file. Each of its sites may number its own patients."""

    def counts(cells: Cells) -> NDArray[np.intp]:
        keys = cells.codes.astype(np.int64)
        if site_column is not None:
            keys += len(cells.texts) * sheet.column(site_column).codes.astype(np.int64)
        is_missing = cells.among({"", *PACKAGE_MARKS, *map(value_key, missing)})[cells.codes]
        return np.unique(keys[~is_missing], return_counts=True)[1]

    columns = zip(sheet.names, sheet.columns, strict=True)
    return next((name for name, c in columns if is_repeated_id(name, partial(counts, c))), None)


def refuse_at_two_sites(
    sheet: Sheet, column: str, patients: NDArray[Any], sites: NDArray[Any], advice: str
) -> None:
    """Refuse an id whose rows name different sites. A row with NaN for its site names none."""
    named = pd.Series(sites)
    differs = named.notna() & (named != named.groupby(patients).transform("first"))
    sheet.refuse(column, differs.to_numpy(), f"the patient is at another site too: {advice}")


def require_separate_patients(path: Path, repeated_id: str | None, how_to_name: str) -> None:
    """Stop virtual sites from taking rows for patients where an id says that they are not."""
    if repeated_id is not None:
        raise FileError(
            f"{path}: {repeated_id!r} looks like a patient's id and repeats, but each row would "
            f"count as a patient: {how_to_name}. If the rows really are separate patients, give "
            "--one-row-per-patient"
        )


def identifier(reason: str) -> dict[str, Any]:
    return {"type": "unused", "tier": "identifier", "note": f"Likely an identifier: {reason}."}


def flag_dates(cells: Cells, counts: NDArray[np.intp]) -> dict[str, Any] | None:
    """Return the keys of a column of dates, given each distinct text's count of rows."""
    # That pattern is slow to build, and a date has a digit.
    may_be = 2 * counts[cells.matches(r"\d.{5,}|.+\d.*")].sum() > counts.sum()
    is_dates = may_be and 2 * counts[cells.matches(DATE)].sum() > counts.sum()
    return identifier("dates. Export an age or a duration instead") if is_dates else None


def flag(
    name: str, cells: Cells, counts: NDArray[np.intp], numbers: NDArray[np.float64] | None
) -> dict[str, Any] | None:
    """Return the keys of a column that must not reach a model. A missing value has the count 0.

    `numbers` has each distinct text's number, if the column is one of numbers.
    """
    rows, distinct = counts.sum(), np.count_nonzero(counts)

    def mostly(pattern: str) -> bool:
        return bool(2 * counts[cells.matches(pattern)].sum() > rows)

    if _ALWAYS.search(words(name)):
        return identifier("its name says so")
    if _KEY_NAME.search(words(name)) and distinct > max(rows / 5, 20):
        return identifier("it is named like a key, and has many values")
    if numbers is not None:
        is_varied = rows >= 20 and distinct > 0.98 * rows and not (numbers % 1 > 0).any()
        if is_varied and cells.matches(r"\d+(\.0)?")[counts > 0].all():
            return identifier("whole numbers that hardly ever repeat")
        if (numbers >= 1e5).any() and mostly(r"\d{8,}"):
            return flag_dates(cells, counts) or identifier("whole numbers of 8 digits or more")
        return None
    if dates := flag_dates(cells, counts):
        return dates
    if mostly(_CONTACT):
        return identifier("addresses, telephone or social security numbers")
    varied = distinct > rows / 2
    if (varied or distinct > 100) and mostly(r"(\S+ ){3,}\S+"):
        return {"type": "text", "note": "Likely free text, which is never read."}
    return identifier("most of its values differ") if varied and rows >= 10 else None
