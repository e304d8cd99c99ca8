"""What a ledger holds, summed up for its owner and put in plain words."""

import json
import sqlite3
from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path

from flower_secure.errors import FileError
from flower_secure.privacy import ledger_file
from flower_secure.privacy.accounting import GaussianEvent, spent_epsilon
from flower_secure.privacy.ledger_file import among, folded

_UNITS = {"patient": "one patient", "site": "this whole site"}
_PURPOSES = {"train": "Training", "evaluate": "Evaluation", "repair": "Assumed by a repair"}
_IDS = {
    True: "per patient id",
    False: "per row (no patient ids)",
    None: "per row or patient id (unknown)",
}
_DECLARED = "per patient (one row each, as the site declared)"
_EXACT = {
    "update": "an app's update without noise, in a secure sum",
    "answer": "an app's answer without noise, in a secure sum",
    "evaluation": "exact evaluation metrics",
    "changed-update": "tensors that the app changed after the noise",
    "analysis": "an exact sum",
    "clear": "records or messages in clear",
    "refusal": "a refusal that may depend on the rows",
    "lost": "perhaps some, whose record was lost before a repair",
}


@dataclass(frozen=True)
class Spend:
    """A run's charges that share a purpose and terms. See `Account.charge`. None is unknown."""

    purpose: str
    mode: str
    colluders: int | None
    has_ids: bool | None
    events: tuple[GaussianEvent, ...]


@dataclass(frozen=True)
class ApprovedJob:
    """What a consortium's site had approved when it charged a run, and what it had declared."""

    hash: str
    title: str
    columns: tuple[str, ...]
    one_row_per_patient: bool

    def key(self, run: str) -> str:
        """Write it as the key of a kept value, since the ledger's seal covers those keys."""
        return f"job/{run}/{json.dumps(asdict(self))}"

    @classmethod
    def from_key(cls, key: str) -> "ApprovedJob":
        """Undo `key`."""
        fields = json.loads(key.split("/", 2)[2])
        return cls(**fields | {"columns": tuple(fields["columns"])})


@dataclass(frozen=True)
class Run:
    """One run's spends on one data set. `sizes` of its training's sums only counted patients."""

    run_id: int
    started: str
    modes: tuple[str, ...]
    events: tuple[GaussianEvent, ...]
    spends: tuple[Spend, ...]
    jobs: tuple[ApprovedJob, ...] = ()
    sizes: int = 0

    @property
    def is_declared(self) -> bool:
        """Whether the site had declared that each patient has one row."""
        return bool(self.jobs) and all(job.one_row_per_patient for job in self.jobs)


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
    jobs = tuple(map(ApprovedJob.from_key, _kept_keys(database, f"job/{run}/*")))
    sizes = len(_kept_keys(database, f"size/{run}/*/sums"))
    return Run(int(run), started, modes, tuple(events), spends, jobs, sizes)


def _kept_keys(database: sqlite3.Connection, pattern: str) -> list[str]:
    query = "SELECT DISTINCT key FROM kept WHERE key GLOB ? ORDER BY key"
    return [key for (key,) in database.execute(query, [pattern])]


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


def describe(statement: Statement) -> Iterator[str]:
    """Give the lines that `flower-secure ledger` prints for one data set.

    Names are quoted, so that none can pass for a line of the statement.
    """
    spent = statement.epsilon
    yield f"Data set {statement.dataset!r}"
    if statement.other_spellings:
        yield f"  Also spelt {', '.join(map(ascii, statement.other_spellings))}"
    yield f"  Unit   {_UNITS[statement.unit]}"
    yield f"  Cap    {_budget(statement.cap, statement)}"
    yield f"  Spent  {_budget(spent, statement)}"
    yield f"  Left   {_budget(max(statement.cap - spent, 0), statement)}"
    if statement.runs:
        yield f"  In total, ε holds {_against(statement.spends)}."
    if statement.unit == "patient":
        yield from _missing_ids([s for r in statement.runs if not r.is_declared for s in r.spends])
    if statement.exact:
        yield "  Exact figures also left, and ε does not cover them. They are listed below."
    for run in statement.runs:
        yield from _run_lines(run, statement)
    if len(statement.runs) > 1:
        yield "  Runs are composed, not added: the total is usually less than their sum."
    yield from _exact_lines(statement)


def _run_lines(run: Run, statement: Statement) -> Iterator[str]:
    epsilon = spent_epsilon(run.events, statement.delta)
    yield f"  Run {run.run_id}, from {run.started}"
    for job in run.jobs:
        yield f"    Job {job.title!r} ({job.hash[:12]})"
        if job.columns:
            yield f"    It reads {', '.join(map(repr, job.columns))}."
    yield f"    {_budget(epsilon, statement)} by itself"
    yield f"    It holds {_against(run.spends)}."
    for spend in run.spends:
        purpose = _PURPOSES.get(spend.purpose, f"For {spend.purpose!r}")
        sums = _count(sum(event.steps for event in spend.events), "sum")
        per = _DECLARED if run.is_declared and not spend.has_ids else _IDS[spend.has_ids]
        ids = f", {per}" if statement.unit == "patient" else ""
        yield f"    {purpose}: {sums} with {spend.mode} noise{ids}"
        if run.sizes and (spend.purpose, spend.mode) == ("train", "local"):
            yield f"      Of these, {run.sizes} counted the site's patients before the first round."


def _against(spends: Sequence[Spend]) -> str:
    """Say whom all of these spends hold against: the weakest of them decides."""
    allowed = [spend.colluders for spend in spends if spend.mode == "distributed"]
    known = [colluders for colluders in allowed if colluders is not None]
    if len(known) < len(allowed):
        sites = "an unknown number of other sites, perhaps none"
    elif fewest := min(known, default=0):
        sites = f"at most {_count(fewest, 'other site')}"
    else:
        sites = "no other site"
    if any(spend.mode == "central" for spend in spends):
        among = f" (with the help of {sites})" if allowed else ""
        return f"only against those who get the model{among}, not against the coordinator"
    return f"against the coordinator together with {sites}" if allowed else "against everyone"


def _missing_ids(spends: Sequence[Spend]) -> Iterator[str]:
    if any(spend.has_ids is False for spend in spends):
        yield "  Some spends had no patient ids: a patient with several rows is protected less."
    if any(spend.has_ids is None for spend in spends):
        yield "  It is unknown whether some spends had patient ids: their ε may be per row."


def _exact_lines(statement: Statement) -> Iterator[str]:
    if statement.exact_since is None:
        yield "  Whether exact figures left is unknown: this ledger has not begun to record them."
        return
    since = f"since the ledger began to record them, at {statement.exact_since}"
    yield f"  Exact figures {since}:" if statement.exact else f"  No exact figure has left {since}."
    for figure in statement.exact:
        names = f": {', '.join(map(repr, figure.names))}" if figure.names else ""
        yield f"    In run {figure.run_id}, {_EXACT[figure.kind]}{names}"
        if figure.times == 1:
            yield f"      once, at {figure.first}"
        else:
            yield f"      {figure.times} times, from {figure.first} to {figure.last}"


def _budget(epsilon: float, statement: Statement) -> str:
    return f"ε = {epsilon:.3f} per {statement.unit}, δ = {statement.delta:g}"


def _count(number: int, noun: str) -> str:
    return f"{number} {noun}{'s' * (number != 1)}"
