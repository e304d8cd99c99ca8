"""Numbers as people write them, with a decimal point or a decimal comma."""

from dataclasses import replace

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from flower_secure.tables.cells import Cells

# What a lab writes before a limit that it cannot measure beyond.
CENSORED = "[<>≤≥]=? ?"


def parse(cells: Cells, decimal: str) -> NDArray[np.float64]:
    """Read the distinct texts with this decimal mark. What is not a finite number becomes NaN."""
    if decimal == "." and cells.plain_numbers is not None:
        return cells.plain_numbers
    between = "[ '’,]" if decimal == "." else "[ '’.]"
    whole = rf"([0-9]+|[1-9][0-9]{{0,2}}({between}[0-9]{{3}})+)"
    fits = cells.matches(
        rf"[-+−]?({whole}([{decimal}][0-9]*)?|[{decimal}][0-9]+)([eE][-+]?[0-9]+)?"
    )
    plain = pc.replace_substring_regex(cells.texts.filter(fits), rf"^\+|{between}", "")
    plain = pc.replace_substring(pc.replace_substring(plain, decimal, "."), "−", "-")
    values = np.full(len(fits), np.nan)
    values[fits] = plain.cast(pa.float64()).to_numpy()
    if decimal == "," and cells.typed.any():
        values = np.where(cells.typed, parse(cells, "."), values)
    return np.where(np.isfinite(values), values, np.nan)


def limits_of(cells: Cells) -> Cells:
    """Turn `<5` into `5`."""
    texts = pc.replace_substring_regex(cells.texts, rf"^{CENSORED}([-\d.,])", r"\1")
    return replace(cells, texts=texts)


def numbers_of(cells: Cells, decimal: str | None, censored: str | None) -> NDArray[np.float64]:
    """Give each distinct text's number, or NaN, by the schema's keys of these names."""
    values = parse(limits_of(cells) if censored else cells, decimal or ".")
    if censored == "half":
        values = np.where(cells.matches("[<≤].*") & (values > 0), values / 2, values)
    # Adding 0 turns -0 into 0, which is the same value with other bytes.
    return values + 0.0


def in_doubt(cells: Cells, marks: str) -> NDArray[np.bool_]:
    """Mark the texts such as `1,234`, in which one of these marks may be decimal or thousands."""
    return cells.matches(rf"({CENSORED})?[-+−]?[1-9]\d?\d?[{marks}]\d{{3}}") & ~cells.typed
