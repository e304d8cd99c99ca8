"""Reading a narrow CSV file of up to 10 million generated rows, beside `pandas.read_csv`."""

import resource
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path

import numpy as np
import pandas as pd

from benchmarks.figures import Sheet
from flower_secure.tables.schema import Column, Schema
from flower_secure.tables.table import read_table

FEW, MANY = 1_000_000, 10_000_000
SCHEMA = Schema(
    label="died",
    patient_column="patient",
    columns=(
        Column(name="patient", type="unused", tier="identifier"),
        Column(name="age", type="number", range=(18, 100)),
        Column(name="weight", type="number", range=(0, 200)),
        Column(name="ward", type="category", categories=("north", "south", "east")),
        Column(name="died", type="category", categories=("0", "1")),
    ),
)


def write(path: Path, rows: int) -> None:
    """Each row has an id of its own, which is the most work."""
    rng = np.random.default_rng(0)
    for start in range(0, rows, FEW):
        part = {
            "patient": [f"P{at:08}" for at in range(start, start + FEW)],
            "age": rng.integers(18, 100, FEW),
            "weight": rng.normal(80, 12, FEW).round(1),
            "ward": rng.choice(["north", "south", "east"], FEW),
            "died": rng.integers(2, size=FEW),
        }
        pd.DataFrame(part).to_csv(path, mode="a", header=not start, index=False)


def measure(path: Path, is_ours: bool) -> tuple[float, float]:
    """Give the CPU seconds, and the megabytes that the peak of memory rises by."""
    before, started = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss, time.process_time()
    read_table(path, SCHEMA) if is_ours else pd.read_csv(path)
    seconds = time.process_time() - started
    return seconds, (resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before) / 1024


def main() -> None:
    sheet, found = Sheet("long_tables"), {}
    # A new process for each step, since a peak of memory never falls.
    pool = ProcessPoolExecutor(1, get_context("spawn"), max_tasks_per_child=1)
    with tempfile.TemporaryDirectory() as folder, pool:
        for rows in (FEW, MANY):
            pool.submit(write, path := Path(folder, f"{rows}.csv"), rows).result()
            for is_ours, name in enumerate(["`pandas.read_csv`", "reading against the schema"]):
                seconds, size = found[rows, is_ours] = pool.submit(measure, path, is_ours).result()
                sheet.add(f"{rows:,} rows: {name}", seconds, "s")
                sheet.add(f"{rows:,} rows: {name}, memory", size, "MB")
    for at, name in enumerate(["Time", "Memory"]):
        growth = found[MANY, 1][at] / found[FEW, 1][at]
        sheet.add(f"{name} for ten times the rows", growth, "×", at_most=10)
    sheet.finish()


if __name__ == "__main__":
    main()
