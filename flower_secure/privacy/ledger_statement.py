"""What a ledger holds, summed up for its owner."""

import json
import sqlite3
from dataclasses import dataclass
from pathlib import Path

from flower_secure.errors import FileError
from flower_secure.privacy import ledger_file
from flower_secure.privacy.accounting import GaussianEvent, spent_epsilon
from flower_secure.privacy.ledger_names import among, folded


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
    other_spellings
        The other names under which the file holds this data set.
    """

    dataset: str
    unit: str
    cap: float
    delta: float
    runs: tuple[Run, ...]
    exact: tuple[ExactFigure, ...]
    exact_since: str | None
    other_spellings: tuple[str, ...] = ()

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
    try:
        is_there = path.is_file()
    except OSError as error:
        raise FileError(f"{path} cannot be read: {error.strerror}") from None
    if not is_there:
        raise FileError(f"there is no ledger at {path}: give the file that dp-ledger names")
    with ledger_file.reading(path) as database:
        alike: dict[tuple[str, str], list[str]] = {}
        # The spelling that was charged last comes first, since its cap is the one to show.
        for name, unit in database.execute(
            "SELECT name, unit FROM datasets "
            "ORDER BY (SELECT max(id) FROM events WHERE dataset = name) DESC, name"
        ):
            alike.setdefault((folded(name), unit), []).append(name)
        return [_statement(database, names) for names in sorted(alike.values())]


def _statement(database: sqlite3.Connection, names: list[str]) -> Statement:
    query = "SELECT * FROM datasets WHERE name = ?"
    name, unit, cap, delta = database.execute(query, names[:1]).fetchone()
    (since,) = database.execute("SELECT time FROM exact_since").fetchone()
    runs, exact = _runs(database, names), _exact(database, names)
    return Statement(name, unit, cap, delta, runs, exact, since, tuple(names[1:]))


def _runs(database: sqlite3.Connection, names: list[str]) -> tuple[Run, ...]:
    runs = database.execute(
        f"SELECT run, min(time) FROM events WHERE dataset {among(names)} "
        "GROUP BY run ORDER BY min(id)",
        names,
    ).fetchall()
    return tuple(_run(database, names, run, started) for run, started in runs)


def _run(database: sqlite3.Connection, names: list[str], run: str, started: str) -> Run:
    events = []
    alike: dict[tuple[str, str, int | None, bool | None], list[GaussianEvent]] = {}
    for purpose, mode, colluders, has_ids, *release in database.execute(
        "SELECT purpose, mode, colluders, has_ids, noise_multiplier, sample_rate, steps "
        f"FROM events WHERE dataset {among(names)} AND run = ? ORDER BY id",
        (*names, run),
    ):
        events.append(event := GaussianEvent(*release))
        terms = (purpose, mode, colluders, None if has_ids is None else bool(has_ids))
        alike.setdefault(terms, []).append(event)
    spends = tuple(Spend(*terms, tuple(charged)) for terms, charged in alike.items())
    modes = tuple(dict.fromkeys(spend.mode for spend in spends))
    return Run(int(run), started, modes, tuple(events), spends)


def _exact(database: sqlite3.Connection, spellings: list[str]) -> tuple[ExactFigure, ...]:
    rows = database.execute(
        "SELECT run, kind, names, times, first_time, last_time FROM exact "
        f"WHERE dataset {among(spellings)} ORDER BY id",
        spellings,
    )
    return tuple(
        ExactFigure(int(run), kind, tuple(json.loads(names)), times, first, last)
        for run, kind, names, times, first, last in rows
    )
