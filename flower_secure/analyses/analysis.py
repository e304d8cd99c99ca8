"""What an analysis is. A new one is a subclass of `Analysis`, listed in `registry.py`."""

import difflib
from abc import ABC, abstractmethod
from collections.abc import Generator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, ClassVar, Generic, Literal, TypeVar

from pydantic import BaseModel, ConfigDict, Field

from flower_secure.analyses.conditions import Values
from flower_secure.analyses.disclosure import Disclosure
from flower_secure.analyses.overlap import Basis
from flower_secure.analyses.query import Query, require_ask
from flower_secure.errors import AnalysisError, SettingError
from flower_secure.report.findings import Findings
from flower_secure.sums.bounded.inquiry import Ask, Protection, Shape, Sum
from flower_secure.sums.bounded.rows import Rows
from flower_secure.tables.cells import name_key
from flower_secure.tables.schema import Column, Schema
from flower_secure.tables.table import Table

HELD_OUT = "held out"
"""The key of the lots that `Shape.among` goes by."""

Result = TypeVar("Result")
Coordination = Generator[Sequence[Ask], Sequence[Sum], Result]
"""Yields the asks that can share a sum, and is sent their totals."""
Role = Literal["number", "category", "date", "any"]

# A sum holds a value for each pair of terms, and a comparison one for each pair of groups.
MOST_TERMS, MOST_GROUPS = 500, 1000
# Of these keys' columns, findings name only the values that the plan does.
_UNPRINTED = ("outcome", "event", "include", "strata", "model")


class StudyOptions(BaseModel):
    """The keys of an `[[analysis]]` table, in kebab case.

    Attributes
    ----------
    min_cell
        The plan's: no exact figure may rest on fewer patients.
    outcomes
        Set by the study: columns that tell what happened later, and are no default predictors.
    include
        Its own, to which the study adds the plan's. A model knows by it the levels that nobody has.
    """

    model_config = ConfigDict(
        frozen=True,
        extra="forbid",
        allow_inf_nan=False,
        coerce_numbers_to_str=True,
        alias_generator=lambda name: name.replace("_", "-"),
    )

    min_cell: int = 10
    outcomes: tuple[str, ...] = ()
    include: dict[str, Values] = Field(default_factory=dict)

    @abstractmethod
    def roles(self) -> Mapping[str, Role]:
        """Say what each named column must be, so that a drafted schema makes it that."""

    def follow_up(self) -> Sequence[str]:
        """Name the columns that are known only afterwards, such as a survival time."""
        return ()


@dataclass(frozen=True)
class Size:
    """The most that an analysis takes: values and asks in one sum, and values kept for each row."""

    values: int = 0
    asks: int = 10
    terms: int = 0


Options = TypeVar("Options", bound=StudyOptions)


class Analysis(ABC, Generic[Options]):
    """Built alike at the coordinator and at each site, from public settings alone.

    It declares its sums as `queries`. Their table has the included rows, with numbers as they are.
    The engine groups rows by patient, clips, charges and adds the noise. That leaves one duty under
    DP: a row's part depends only on that patient and on the ask, never on another patient's row.
    """

    options_type: ClassVar[type[Any]]
    releases: str
    """What its sums hold, in a plain phrase for the site that approves it."""
    draws_lots: ClassVar[bool] = False
    """Whether it divides the patients by lot. A site keeps hashes of their ids only then."""
    queries: Sequence[Query]
    bases: Sequence[Basis]
    """The patients that its figures rest on. An exact study prints them through `disclosure`."""
    is_published = True
    """False in a forecast's exact twin, whose figures stay private and so keep their digits."""
    size = Size()
    """What the study checks against its limits before any row is read."""

    def __init__(self, options: Options, schema: Schema, protection: Protection) -> None:
        self.options, self.schema, self.protection = options, schema, protection
        self.is_exact = protection.epsilon is None
        self.disclosure = Disclosure(options.min_cell)
        self._used: dict[str, Column] = {}
        self.printed: set[Column] = set()
        """Those of its `columns` whose levels its findings may name."""

    @abstractmethod
    def coordinate(self) -> Coordination[Findings]:
        """Ask for sums and work out the result, or raise `AnalysisError`. It does no I/O."""

    @cached_property
    def most_steps(self) -> int:
        """The most sums that it takes."""
        return 1 + max(step for query in self.queries for step in query.steps)

    def shape(self, ask: Ask) -> Shape:
        """Describe an ask's sum, with its share of this analysis's budget, or raise Refusal."""
        require_ask(ask.part in self._parts)
        return self._parts[ask.part].shape(ask)

    def contribute(self, ask: Ask, table: Table) -> Rows:
        """Give each row's part in an ask's sum."""
        query = self._parts[ask.part]
        return query.rows(table, **query.read(ask))

    @cached_property
    def _parts(self) -> dict[str, Query]:
        return {query.part(copy): query for query in self.queries for copy in range(query.copies)}

    @property
    def columns(self) -> list[Column]:
        """All that it reads. `use` adds to them."""
        return list(self._used.values())

    def use(self, key: str, name: str, role: Role = "any") -> Column:
        """Find the column that a key names, and note it as read, or raise SettingError."""
        column = find_column(self.schema, key, name, role)
        if key not in _UNPRINTED:
            self.printed.add(column)
        return self._used.setdefault(column.name, column)

    def keep_at_site(self, ask: Ask, table: Table) -> Mapping[str, Any] | None:
        """Give figures of the site's own, which it writes to its own disk and sends nowhere."""
        return None

    def judge(self, findings: Findings, sites: Sequence[Table]) -> Findings:
        """Add to a result what `forecast` needs and only the included rows can tell."""
        return findings

    def forecast(self, exact: Findings, noised: Sequence[Findings]) -> list[str]:
        """Say what ε will do, from the pooled result and from trials with the real noise."""
        return []

    def compare(self, findings: Findings, sites: Sequence[Table]) -> Findings | None:
        """In a rehearsal, give what only one who holds all the rows can know. It is outside ε."""
        return None


def find_column(schema: Schema, key: str, name: str, role: Role = "any") -> Column:
    """Find a column that a study may read in this role, or raise SettingError."""
    try:
        column = schema.column(name)
    except SettingError:
        known = {name_key(each.name): each.name for each in schema.columns}
        close = difflib.get_close_matches(name_key(name), known, 1)
        hint = f", such as {known[close[0]]!r}" if close else ""
        raise SettingError(key, name, f"one of the schema's columns{hint}") from None
    if name_key(name) == name_key(schema.site_column or ""):
        raise SettingError(key, name, "another column than the site's, which would undo the sum")
    if name_key(name) == name_key(schema.patient_column or ""):
        raise SettingError(key, name, "another column than the patient's id")
    if role != "date" and not column.is_read:
        why = f" ({column.note.rstrip('.')})" if column.note else ""
        raise SettingError(
            key, name, f"a number or a category in the schema, and no identifier{why}"
        )
    if role in ("number", "category") and column.type != role:
        raise SettingError(key, name, f"a {role}, and the schema has it as a {column.type}")
    return column


def together(
    *courses: Coordination[Result], vital: int = 1
) -> Coordination[list[Result | AnalysisError]]:
    """Run parts of an analysis in the same sums. If one of the first `vital` fails, so does it.

    The asks of a sum are all of one step, so a part that is ahead waits for the others.
    """
    results: dict[int, Result | AnalysisError] = {}
    totals: dict[int, Any] = dict.fromkeys(range(len(courses)))
    waiting: dict[int, Sequence[Ask]] = {}
    while True:
        for at, sums in totals.items():
            try:
                waiting[at] = courses[at].send(sums)
            except StopIteration as done:
                results[at] = done.value
            except AnalysisError as error:
                if at < vital:
                    raise
                results[at] = error
        if not waiting:
            return [results[at] for at in range(len(courses))]
        step = min(asks[0].step for asks in waiting.values())
        due = {at: waiting.pop(at) for at in sorted(waiting) if waiting[at][0].step == step}
        opened = iter((yield [ask for asks in due.values() for ask in asks]))
        totals = {at: [next(opened) for _ in asks] for at, asks in due.items()}
