"""What a ledger holds, summed up for its owner."""

import os
import sqlite3
from dataclasses import dataclass
from pathlib import Path

from flower_secure.errors import FileError
from flower_secure.privacy import ledger_file
from flower_secure.privacy.accounting import GaussianEvent, spent_epsilon


@dataclass(frozen=True)
class Run:
    """One run's spends on one data set."""

    run_id: int
    started: str
    modes: tuple[str, ...]
    events: tuple[GaussianEvent, ...]


@dataclass(frozen=True)
class Statement:
    """A data set's runs, oldest first, with the cap and δ that its last spend was held to."""

    dataset: str
    unit: str
    cap: float
    delta: float
    runs: tuple[Run, ...]

    @property
    def epsilon(self) -> float:
        """The ε of all runs together."""
        return spent_epsilon((event for run in self.runs for event in run.events), self.delta)


def read_statements(path: Path) -> list[Statement]:
    """Give a statement for each data set in a ledger, by name."""
    if not os.path.isfile(path):
        raise FileError(f"there is no ledger at {path}: give the file that dp-ledger names")
    with ledger_file.reading(path) as database:
        datasets = database.execute("SELECT * FROM datasets ORDER BY name").fetchall()
        return [
            Statement(name, unit, cap, delta, _read_runs(database, name))
            for name, unit, cap, delta in datasets
        ]


def _read_runs(database: sqlite3.Connection, dataset: str) -> tuple[Run, ...]:
    entries: dict[str, list[tuple[str, str, GaussianEvent]]] = {}
    for run, time, mode, *event in database.execute(
        "SELECT run, time, mode, noise_multiplier, sample_rate, steps FROM events "
        "WHERE dataset = ? ORDER BY id",
        [dataset],
    ):
        entries.setdefault(run, []).append((time, mode, GaussianEvent(*event)))
    runs = []
    for run, spends in entries.items():
        times, modes, events = zip(*spends, strict=True)
        runs.append(Run(int(run), times[0], tuple(dict.fromkeys(modes)), events))
    return tuple(runs)
