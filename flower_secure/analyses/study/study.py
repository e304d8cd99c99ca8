"""A plan and a schema together: the inquiry that the coordinator and every site build alike."""

import hashlib
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import cache, cached_property, partial
from pathlib import Path
from typing import Any, cast

from pydantic_core import to_json

from flower_secure.analyses.analysis import HELD_OUT, Analysis, Coordination, Role
from flower_secure.analyses.cohort import Cohort, LeftOut, Selection
from flower_secure.analyses.derive import Derived, derive, lineage, with_derived
from flower_secure.analyses.disclosure import ESTIMATES
from flower_secure.analyses.overlap import Overlap
from flower_secure.analyses.query import require_ask
from flower_secure.analyses.registry import COHORT, KINDS
from flower_secure.analyses.study.labels import Labels
from flower_secure.analyses.study.plan import EXACT, StudyPlan, hashed_keys
from flower_secure.errors import AnalysisError, RoundError, SettingError
from flower_secure.report.findings import Findings
from flower_secure.setting_checks import require_within
from flower_secure.sums.bounded.inquiry import Ask, Part, Protection, Respondent, Shape, Sum
from flower_secure.sums.bounded.layout import MOST_ASKS
from flower_secure.tables import limits
from flower_secure.tables.cells import name_key
from flower_secure.tables.lots import draw_lots
from flower_secure.tables.schema import Column, Schema, build_schema
from flower_secure.tables.table import Reading, Table

STUDY = "study"
RULES = 2
"""The version of what a plan's sums ask and let out. Raise it whenever either changes.

An approval is for one version, and so is an execution. Release 0.1.0 had version 1.
"""
OVERLAP, LEFT_OUT = "(overlap)", "(left out)"
_COHORT_SHARE = 0.02
# An exact value takes about 300 bytes on its way through a sum.
MOST_VALUES = 5_000_000

AddUp = Callable[[Sequence[Ask]], Sequence[Sum]]
OwnFigures = Mapping[str, Mapping[str, Any]]
"""By analysis, the figures that a site keeps on its own disk."""


class Study:
    """A plan's analyses under one budget, checked against a schema. Their asks share their sums.

    Parameters
    ----------
    protection
        In place of the plan's, as for a forecast's exact twin, which no site would answer.
    name
        What a site's rules and its ledger call it.
    settings
        Further arguments of each analysis, which no plan can set.
    """

    def __init__(
        self,
        plan: StudyPlan,
        schema: Schema,
        protection: Protection | None = None,
        name: str = STUDY,
        **settings: int,
    ) -> None:
        self.plan, self.given_schema, self.schema = plan, schema, _with_roles(schema, plan)
        self.name, self.protection = name, protection or plan.protection
        options, shares = plan.options(), plan.shares()
        # Files are read by `schema`, and analyses see this one.
        self._derived_schema = full = with_derived(self.schema, plan.derive)
        later = [name for each in options.values() for name in each.follow_up()]
        later += [schema.label] if schema.label else []
        keys_of_later = {*map(name_key, later)}
        made = [c for c in full.columns[len(schema.columns) :] if name_key(c.name) in keys_of_later]
        later += [column.name for column in lineage(made)]
        shared: dict[str, Any] = {"min-cell": plan.min_cell, "outcomes": later}
        shared["include"] = {name: list(values) for name, values in plan.include.items()}
        kinds = {COHORT: COHORT} | {each.name: each.kind for each in plan.analysis}
        self.analyses: dict[str, Analysis[Any]] = {}
        self.selections: dict[str, Selection] = {}
        for name, each in options.items():
            try:
                own = self.selections[name] = Selection(
                    full, {} if name == COHORT else each.include
                )
                joined = shared | {"include": own.joined(plan.include, full)}
                keys = each.model_validate(each.model_dump(mode="json", by_alias=True) | joined)
                built = KINDS[kinds[name]](keys, full, self.protection, **settings)
            except SettingError as error:
                key, *detail = error.args
                is_named = self.name == STUDY and name != COHORT
                raise SettingError(f"{name}: {key}" if is_named else key, *detail) from None
            built.is_published = protection is None
            self.analyses[name] = built
        self.left_out = LeftOut(self.selections, self._used)
        rest = 1 - _COHORT_SHARE * ((COHORT in options) + bool(self.left_out))
        self._shares = {COHORT: _COHORT_SHARE} | {n: min(1.0, rest * shares[n]) for n in shares}
        self._hashed = {
            name: {
                "kind": kinds[name],
                "options": shared | hashed_keys(kinds[name], each) | settings,
                "share": self._shares[name],
            }
            for name, each in options.items()
        }
        self.labels = Labels(self._derived_schema.columns, plan.labels, plan.units)
        self.overlap: Overlap | None = None
        # Even within one analysis, a derived column less its source can give a small count.
        is_detailed = bool(len(plan.analysis) > 1 or self.derived or self.left_out)
        figures = [basis.figures for each in self.analyses.values() for basis in each.bases]
        is_detailed |= figures.count(ESTIMATES) > 1
        if plan.epsilon == EXACT and (is_detailed or len(self.analyses) > 1):
            bases = {
                name: [*map(self.selections[name].widened, each.bases)]
                for name, each in self.analyses.items()
            }
            bases[LEFT_OUT], has_ids = self.left_out.bases, self.schema.patient_column is not None
            self.overlap = Overlap(bases, plan.min_cell, has_ids, is_detailed)
        # The analyses share each sum.
        sizes, remedy = (
            [each.size for each in self.analyses.values()],
            "use fewer terms or groups, or split the plan",
        )
        require_within("values in one sum", sum(s.values for s in sizes), MOST_VALUES, remedy)
        require_within("parts of one sum", sum(s.asks for s in sizes), MOST_ASKS, remedy)

    @cached_property
    def job(self) -> bytes:
        """A hash of the plan and the schema, which is the same in every release."""
        about = {"name": self.name, "protection": self.protection, "items": self._hashed}
        return hashlib.sha256(self.plan.digest + self.schema.digest + to_json(about)).digest()

    @property
    def digest(self) -> bytes:
        """A hash of the job and of `RULES`, on which the parties to a sum must agree."""
        derived = b"".join(column.model_dump_json().encode() for column in self.derived)
        return hashlib.sha256(self.job + RULES.to_bytes(4) + derived).digest()

    @cached_property
    def _used(self) -> list[Column]:
        named = [column for each in self.analyses.values() for column in each.columns]
        return lineage(named + [r.column for own in self.selections.values() for r in own.rules])

    @property
    def derived(self) -> list[Derived]:
        """The derived columns that are used, each after its sources."""
        return [column for column in self._used if isinstance(column, Derived)]

    @property
    def columns(self) -> list[str]:
        """The columns of a site's file that any analysis reads, in the schema's order."""
        used = {column.name for column in self._used}
        return [column.name for column in self.schema.columns if column.name in used]

    @property
    def most_sums(self) -> int:
        """The most sums that it takes."""
        return max(analysis.most_steps for analysis in self.analyses.values())

    @property
    def reading(self) -> Reading:
        """How a site reads its file for this study."""
        dates = [name for name, role in column_roles(self.plan).items() if role == "date"]
        return Reading(self.columns, dates, self.plan.date_format)

    def shape(self, ask: Ask) -> Shape:
        """Describe an ask's sum, with its share of the whole budget, or raise Refusal."""
        if self.overlap and (ask.analysis, ask.part) == (OVERLAP, ""):
            return self.overlap.query.shape(ask)
        if self.left_out and (ask.analysis, ask.part) == (LEFT_OUT, ""):
            return replace(self.left_out.query.shape(ask), share=_COHORT_SHARE)
        require_ask(ask.analysis in self.analyses)
        require_ask(ask.step < self.analyses[ask.analysis].most_steps)
        shape = self.analyses[ask.analysis].shape(ask)
        return replace(shape, share=shape.share * self._shares[ask.analysis])

    def require_room(self, table: Table) -> None:
        """Refuse a table whose rows' terms, which each analysis keeps, would not fit in memory."""
        # An analysis with its own include keeps a copy of its rows.
        copies = sum(bool(own.rules) for own in self.selections.values()) * len(self._used)
        terms = sum(analysis.size.terms for analysis in self.analyses.values())
        values = len(table) * (terms + len(self.derived) + copies)
        limits.check(table.path, values, limits.FEATURE_VALUES, "values in the plan's models")

    def included(self, table: Table) -> Table:
        """Keep the rows that the plan includes, with their derived columns."""
        cohort, table = self.analyses.get(COHORT), self._whole(table)
        return table if cohort is None else cast(Cohort, cohort).included(table)

    def _whole(self, table: Table) -> Table:
        return derive(table, self._derived_schema, self.derived)

    def respondent(self, table: Table) -> Respondent:
        """Make a site's table ready to answer."""
        return self.lazy_respondent(lambda: table)

    def lazy_respondent(
        self, load: Callable[[], Table], keep: Callable[[Ask], object] | None = None
    ) -> Respondent:
        """Call `load` only once a part is asked for. `keep` gets each ask, for `own_figures`."""
        tables = cache(lambda is_whole: (self._whole if is_whole else self.included)(load()))
        lots = cache(lambda table: draw_lots(table, HELD_OUT))

        def part(ask: Ask) -> Part:
            table = tables(ask.analysis == COHORT)
            if self.overlap and ask.analysis == OVERLAP:
                rows = self.overlap.query.rows(table)
            elif ask.analysis == LEFT_OUT:
                rows = self.left_out.query.rows(table)
            else:
                if keep is not None:
                    keep(ask)
                table = self.selections[ask.analysis].of(table)
                rows = self.analyses[ask.analysis].contribute(ask, table)
            return Part(rows, table.patients, partial(lots, table))

        has_ids = self.schema.patient_column is not None
        return Respondent(self, part, has_ids, about=(self.plan.title, *self.columns))

    def own_figures(self, table: Table, asks: Sequence[Ask]) -> OwnFigures:
        """Work out the figures that stay at a site. No reply may wait for this, as ε omits it."""
        rows = self.included(table)
        found = (
            (name, self.analyses[name].keep_at_site(ask, self.selections[name].of(rows)))
            for ask in asks
            if (name := ask.analysis) in self.analyses
        )
        return {name: figures for name, figures in found if figures}

    def run(self, add_up: AddUp) -> dict[str, Any]:
        """Take all the analyses a step at a time, one sum a step, and return their results.

        The result of one that raised `AnalysisError` is that error.
        """
        counts: list[Sum] = []
        running = {name: self._printed(name, counts) for name in self.analyses}
        if self.left_out:
            running = {LEFT_OUT: self._count(counts), **running}
        if self.overlap:
            # It comes first, so that it is settled before any analysis has a total.
            running = {OVERLAP: self._compare(self.overlap), **running}
        totals: dict[str, Any] = dict.fromkeys(running)
        results: dict[str, Findings | AnalysisError] = {}
        while totals:
            asked = {}
            for name, sums in totals.items():
                try:
                    asked[name] = [replace(ask, analysis=name) for ask in running[name].send(sums)]
                except StopIteration as done:
                    results[name] = done.value
                except AnalysisError as error:
                    results[name] = error
            opened = iter(add_up([ask for asks in asked.values() for ask in asks]) if asked else ())
            totals = {name: [next(opened) for _ in asks] for name, asks in asked.items()}
        return {name: results[name] for name in self.analyses}

    def _compare(self, overlap: Overlap) -> Coordination[Findings]:
        (total,) = yield [overlap.query.ask()]
        overlap.settle(total.values, {n: each.disclosure for n, each in self.analyses.items()})
        return Findings()

    def _count(self, counts: list[Sum]) -> Coordination[Findings]:
        counts += yield [self.left_out.query.ask()]
        return Findings()

    def _printed(self, name: str, counts: Sequence[Sum]) -> Coordination[Findings]:
        """Run an analysis, and add what the study has made, counted and compared for it."""
        analysis = self.analyses[name]
        (disclosure := analysis.disclosure).reset()
        found = yield from analysis.coordinate()
        if disclosure.error:
            raise disclosure.error
        if counts and name != COHORT:
            found = self.left_out.noted(name, analysis, found, counts[0])
        used = lineage([*analysis.columns, *(rule.column for rule in self.selections[name].rules)])
        methods = [found.methods, *(c.definition for c in used if isinstance(c, Derived))]
        warnings = [*found.warnings, *disclosure.warnings]
        return replace(found, methods=" ".join(methods), warnings=warnings)


def conduct(
    study: Study, add_up: AddUp, show: Callable[[str], object]
) -> tuple[dict[str, Findings], int]:
    """Have every site admit the whole plan, then run it. Return the findings, and the sums taken.

    The asks follow from the earlier totals alone, and sites repeat what they have sent. So a study
    that was interrupted resumes by starting again under the same execution.
    """
    try:
        add_up([])
    except RoundError as error:
        detail = f"{error.args[1]}. The study did not start, so nothing was spent"
        raise RoundError("not-admitted", detail) from None
    sums = 0

    def counted(asks: Sequence[Ask]) -> Sequence[Sum]:
        nonlocal sums
        totals = add_up(asks)
        sums += 1
        names = ", ".join(
            dict.fromkeys(ask.analysis for ask in asks if ask.analysis in study.analyses)
        )
        show(f"Sum {sums} of at most {study.most_sums}: {names}")
        return totals

    return as_findings(study.run(counted)), sums


def as_findings(results: Mapping[str, Findings | AnalysisError]) -> dict[str, Findings]:
    """Put each failure into the form of a result."""
    return {
        name: Findings({"error": str(r)}, error=str(r)) if isinstance(r, AnalysisError) else r
        for name, r in results.items()
    }


def column_roles(plan: StudyPlan) -> dict[str, Role]:
    """Say what each column of a file that the plan names must be."""
    roles: dict[str, Role] = {}
    options, derived = plan.options().values(), {*map(name_key, plan.derive)}
    named = [each.roles() for each in options] + [rule.roles() for rule in plan.derive.values()]
    for wanted in named + [dict.fromkeys(each.include, "any") for each in options]:
        for name, role in wanted.items():
            if roles.get(name, "any") == "any" and name_key(name) not in derived:
                roles[name] = role
    return roles


def _with_roles(schema: Schema, plan: StudyPlan) -> Schema:
    """A study has outcomes of its own, so the schema's label is a column like any other."""
    fields: dict[str, Any] = schema.model_dump() | {"label": None, "positive": ()}
    fields["encoding"] = plan.encoding or schema.encoding
    for role in ("site_column", "patient_column"):
        if (given := getattr(plan, role)) is None:
            continue
        key = role.replace("_", "-")
        if fields[role] is not None and name_key(fields[role]) != name_key(given):
            raise SettingError(key, given, f"left out, or the schema's {fields[role]!r}")
        named = [each for each in fields["columns"] if name_key(each["name"]) == name_key(given)]
        if not named:
            raise SettingError(key, given, "one of the schema's columns")
        fields[role] = named[0]["name"]
        if role == "patient_column":
            named[0]["tier"] = "identifier"
    return build_schema(fields, Path(plan.schema_file or "the schema"))
