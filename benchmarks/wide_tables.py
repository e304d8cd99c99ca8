"""Drafting and reading a wide CSV file of generated rows, beside `pandas.read_csv`."""

import statistics
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd

from benchmarks.figures import Sheet, median_ratio
from flower_secure.tables.drafting import draft_schema
from flower_secure.tables.table import read_table

ROWS, COLUMNS, TURNS = 1000, 5000, 3


def write(path: Path, columns: int) -> Path:
    """Seven columns in ten are measurements, two are flags and one is words. 2% are missing."""
    rng = np.random.default_rng(0)
    makers = [lambda: rng.normal(50, 10, ROWS).round(2)] * 7 + [
        lambda: rng.integers(2, size=ROWS)
    ] * 2
    makers.append(lambda: rng.choice(["low", "normal", "high"], ROWS))
    frame = pd.DataFrame({f"x{at}": makers[at % 10]() for at in range(columns - 1)})
    frame = frame.astype(object).mask(rng.random(frame.shape) < 0.02)
    frame.join(pd.Series(rng.integers(2, size=ROWS), name="died")).to_csv(path, index=False)
    return path


def draft_and_read(path: Path) -> None:
    read_table(path, draft_schema([path], label="died"))


def seconds(run: Callable[[], object]) -> float:
    started = time.process_time()
    run()
    return time.process_time() - started


def main() -> None:
    sheet = Sheet("wide_tables")
    with tempfile.TemporaryDirectory() as folder:
        wide, tenth = (write(Path(folder, f"{n}.csv"), n) for n in (COLUMNS, COLUMNS // 10))
        runs = (
            partial(pd.read_csv, wide),
            partial(draft_and_read, wide),
            partial(draft_and_read, tenth),
        )
        turns = [[seconds(run) for run in runs] for _ in range(TURNS)]
    plain, ours, narrow = zip(*turns, strict=True)
    sheet.add("5,000 columns: `pandas.read_csv`", statistics.median(plain), "s")
    sheet.add("5,000 columns: drafting and reading", statistics.median(ours), "s")
    sheet.add("Drafting and reading over pandas", median_ratio(ours, plain), "×", at_most=25)
    sheet.add("500 columns over 5,000", median_ratio(narrow, ours), "×", at_most=0.125)
    sheet.finish(turns=turns)


if __name__ == "__main__":
    main()
