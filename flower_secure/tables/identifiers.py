"""Spot columns that may name a person. It is a first pass for a reviewer, and misses some."""

import re
from typing import Any

import pandas as pd

_PERSON = "patient|pat|pt|subject|person|participant|member|encounter|visit|record|account|nhs"
_KEY = "id|ids|nbr|no|nr|num|number|key|code"
_ALWAYS = re.compile(
    r"\b(mrn|ssn|dob|e ?mail|(tele)?phone|fax|address|street|zip(code)?|post(al)? ?code|passport"
    r"|uuid|guid|surname|birth ?(date|day)|date of birth|social security"
    rf"|(first|last|full|given|family|middle|{_PERSON}) ?name|({_PERSON}) ?({_KEY})$)\b"
    r"|^(name|id|pid|patient|subject)$"
)
_KEY_NAME = re.compile(rf"\b({_KEY})$|^id\b")
_DATE = (
    r"\d{4}[-/.]\d\d?[-/.]\d\d?([ T].*)?|\d\d?[-/.]\d\d?[-/.]\d{2,4}( .*)?"
    r"|\d\d?[ -][A-Za-z]{3,9}[ -]\d{2,4}|[A-Za-z]{3,9} \d\d?, \d{4}"
)
_CONTACT = r"\S+@\S+\.\S+|https?://\S+|\d{3}-\d\d-\d{4}|(\+\d+ )?\(?\d{3}\)?[ -]\d{3}-\d{4}"


def words(name: str) -> str:
    """Turn `PatientID` and `patient_id` into `patient id`."""
    return re.sub(r"[\W_]+", " ", re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name)).strip().casefold()


def names_a_code(name: str) -> bool:
    return bool(re.search(r"\b(id|code|icd ?\d*)$", words(name)))


def flag(name: str, counts: pd.Series, numeric: bool) -> dict[str, Any] | None:
    """Return the keys of a column that must not reach a model, given each text's count of rows."""
    texts, rows = counts.index.to_series(), counts.sum()

    def mostly(pattern: str) -> bool:
        return bool(2 * counts[texts.str.fullmatch(pattern)].sum() > rows)

    def identifier(reason: str) -> dict[str, Any]:
        return {"type": "unused", "tier": "identifier", "note": f"Likely an identifier: {reason}."}

    if _ALWAYS.search(words(name)):
        return identifier("its name says so")
    if _KEY_NAME.search(words(name)) and len(counts) > max(rows / 5, 20):
        return identifier("it is named like a key, and has many values")
    if numeric:
        if rows >= 20 and len(counts) > 0.98 * rows and texts.str.fullmatch(r"\d+(\.0)?").all():
            return identifier("whole numbers that hardly ever repeat")
        return identifier("whole numbers of 8 digits or more") if mostly(r"\d{8,}") else None
    if mostly(_DATE):
        return identifier("dates. Export an age or a duration instead")
    if mostly(_CONTACT):
        return identifier("addresses, telephone or social security numbers")
    varied = len(counts) > rows / 2
    if mostly(r"(\S+ ){3,}\S+") and (varied or len(counts) > 100):
        return {"type": "text", "note": "Likely free text, which is never read."}
    return identifier("most of its values differ") if varied and rows >= 10 else None
