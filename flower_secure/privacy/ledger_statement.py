"""What a ledger holds, summed up for its owner."""

import json
import os
import sqlite3
from dataclasses import dataclass
from pathlib import Path

from flower_secure.errors import FileError
from flower_secure.privacy import ledger_file
from flower_secure.privacy.accounting import GaussianEvent, spent_epsilon


@dataclass(frozen=True)
class Spend:
    """A run's charges that share a purpose and terms. See `Account.charge`. None is unknown."""

    purpose: str
    mode: str
    colluders: int | None
    has_ids: bool | None
    events: tuple[GaussianEvent, ...]


@dataclass(frozen=True)
class Run:
    """One run's spends on one data set."""

    run_id: int
    started: str
    modes: tuple[str, ...]
    events: tuple[GaussianEvent, ...]
    spends: tuple[Spend, ...]


@dataclass(frozen=True)
class ExactFigure:
    """Figures that left outside ε in one run, how often, and the first and last time."""

    run_id: int
    kind: str
    names: tuple[str, ...]
    times: int
    first: str
    last: str


@dataclass(frozen=True)
class Statement:
    """A data set's runs, oldest first, with the cap and δ that its last spend was held to.

    Attributes
    ----------
    exact
        Every exact figure that left since `exact_since`, oldest first.
    exact_since
        When the file began to record them. None for format 1, which does not.
    """

    dataset: str
    unit: str
    cap: float
    delta: float
    runs: tuple[Run, ...]
    exact: tuple[ExactFigure, ...]
    exact_since: str | None

    @property
    def epsilon(self) -> float:
        """The ε of all runs together."""
        return spent_epsilon((event for run in self.runs for event in run.events), self.delta)

    @property
    def spends(self) -> tuple[Spend, ...]:
        """The spends of all runs."""
        return tuple(spend for run in self.runs for spend in run.spends)


def read_statements(path: Path) -> list[Statement]:
    """Give a statement for each data set in a ledger, by name."""
    if not os.path.isfile(path):
        raise FileError(f"there is no ledger at {path}: give the file that dp-ledger names")
    with ledger_file.reading(path) as database:
        datasets = database.execute("SELECT * FROM datasets ORDER BY name").fetchall()
        (since,) = database.execute("SELECT time FROM exact_since").fetchone()
        return [
            Statement(name, unit, cap, delta, _runs(database, name), _exact(database, name), since)
            for name, unit, cap, delta in datasets
        ]


def _runs(database: sqlite3.Connection, dataset: str) -> tuple[Run, ...]:
    runs = database.execute(
        "SELECT run, min(time) FROM events WHERE dataset = ? GROUP BY run ORDER BY min(id)",
        [dataset],
    ).fetchall()
    return tuple(_run(database, dataset, run, started) for run, started in runs)


def _run(database: sqlite3.Connection, dataset: str, run: str, started: str) -> Run:
    events = []
    alike: dict[tuple[str, str, int | None, bool | None], list[GaussianEvent]] = {}
    for purpose, mode, colluders, has_ids, *release in database.execute(
        "SELECT purpose, mode, colluders, has_ids, noise_multiplier, sample_rate, steps "
        "FROM events WHERE dataset = ? AND run = ? ORDER BY id",
        (dataset, run),
    ):
        events.append(event := GaussianEvent(*release))
        terms = (purpose, mode, colluders, None if has_ids is None else bool(has_ids))
        alike.setdefault(terms, []).append(event)
    spends = tuple(Spend(*terms, tuple(charged)) for terms, charged in alike.items())
    modes = tuple(dict.fromkeys(spend.mode for spend in spends))
    return Run(int(run), started, modes, tuple(events), spends)


def _exact(database: sqlite3.Connection, dataset: str) -> tuple[ExactFigure, ...]:
    rows = database.execute(
        "SELECT run, kind, names, times, first_time, last_time FROM exact "
        "WHERE dataset = ? ORDER BY id",
        [dataset],
    )
    return tuple(
        ExactFigure(int(run), kind, tuple(json.loads(names)), times, first, last)
        for run, kind, names, times, first, last in rows
    )
