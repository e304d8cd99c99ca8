"""Tables that people will open in a spreadsheet."""

from pathlib import Path

import pandas as pd

from flower_secure.files import write_atomically

# What a spreadsheet would run as a formula. A plain negative number is safe.
_FORMULA = r"^(?!-[\d.]+(?:e[+-]?\d+)?$)(?=\s*[=+\-@]|[\t\r])"


def write_csv(path: Path, frame: pd.DataFrame) -> None:
    """Write a CSV file in which every name and text stays text."""
    names = pd.Series(frame.columns, dtype=object).replace(_FORMULA, "'", regex=True)
    safe = frame.replace(_FORMULA, "'", regex=True)
    write_atomically(path, safe.to_csv(index=False, header=list(names)).encode("utf-8-sig"))
