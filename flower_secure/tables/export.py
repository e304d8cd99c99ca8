"""Tables that people will open in a spreadsheet."""

import re
from pathlib import Path

import pandas as pd

from flower_secure.files import write_output

# What a spreadsheet would run as a formula. A plain negative number is safe.
_FORMULA = re.compile(r"(?!-[\d.]+(e[+-]?\d+)?$)\s*[=+\-@]")


def as_text(cell: str) -> str:
    """Keep a cell from being taken for a formula."""
    return f"'{cell}" if _FORMULA.match(cell) else cell


def csv_bytes(texts: pd.DataFrame) -> bytes:
    """Lay a table of texts out as CSV."""
    return str(texts.map(as_text).rename(columns=as_text).to_csv(index=False)).encode()


def write_csv(path: Path, texts: pd.DataFrame) -> None:
    """Write a table of texts, as a result that a later run may replace."""
    write_output(path, csv_bytes(texts))
