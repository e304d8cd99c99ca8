"""A plan and a schema together: the inquiry that the coordinator and every site build alike."""

import hashlib
from collections.abc import Callable, Mapping, Sequence
from functools import cache, cached_property
from pathlib import Path
from typing import Any, cast

from pydantic_core import to_json

from flower_secure.analyses.analysis import Analysis, Role
from flower_secure.analyses.cohort import Cohort
from flower_secure.analyses.programme import AddUp, Agenda, Item, Programme
from flower_secure.analyses.query import require_ask
from flower_secure.analyses.registry import COHORT
from flower_secure.analyses.study.plan import StudyPlan, hashed_keys
from flower_secure.errors import AnalysisError, SettingError
from flower_secure.report.findings import Findings
from flower_secure.setting_checks import require_within
from flower_secure.sums.bounded.inquiry import Ask, Part, Protection, Respondent, Shape
from flower_secure.sums.bounded.layout import MOST_ASKS
from flower_secure.tables import limits
from flower_secure.tables.cells import name_key
from flower_secure.tables.drafting import draft_schema
from flower_secure.tables.schema import Schema, build_schema
from flower_secure.tables.table import Reading, Table

STUDY = "study"
RULES = 2
"""The version of what a plan's sums ask and let out. Raise it whenever either changes.

An approval is for one version, and so is an execution. Release 0.1.0 had version 1.
"""
_COHORT_SHARE = 0.02
# An exact value takes about 300 bytes on its way through a sum.
MOST_VALUES = 5_000_000

OwnFigures = Mapping[str, Mapping[str, Any]]
"""By analysis, the figures that a site keeps on its own disk."""


class Study(Programme):
    """A plan's analyses, checked against a schema.

    With `protection`, it is a forecast's twin of the plan, which no site would answer.
    """

    analyses: Mapping[str, Analysis[Any]]

    def __init__(
        self, plan: StudyPlan, schema: Schema, protection: Protection | None = None
    ) -> None:
        self.plan, self.given_schema = plan, schema
        options, shares = plan.options(), plan.shares()
        later = [name for each in options.values() for name in each.follow_up()]
        later += [schema.label] if schema.label else []
        shared: dict[str, Any] = {"min-cell": plan.min_cell, "outcomes": later}
        shared["include"] = {name: list(values) for name, values in plan.include.items()}
        kinds = {COHORT: COHORT} | {each.name: each.kind for each in plan.analysis}
        rest = 1 - _COHORT_SHARE * (COHORT in options)
        items = {
            name: Item(
                kind=kinds[name],
                options=each.model_dump(mode="json", by_alias=True) | shared,
                share=_COHORT_SHARE if name == COHORT else min(1, rest * shares[name]),
            )
            for name, each in options.items()
        }
        self._hashed = {
            name: items[name].model_dump() | {"options": shared | hashed_keys(kinds[name], each)}
            for name, each in options.items()
        }
        agenda = Agenda(name=STUDY, protection=protection or plan.protection, items=items)
        super().__init__(agenda, _with_roles(schema, plan))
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
        return hashlib.sha256(self.job + RULES.to_bytes(4)).digest()

    @property
    def columns(self) -> list[str]:
        """The columns that any analysis reads, in the schema's order."""
        used = {column.name for each in self.analyses.values() for column in each.columns}
        return [column.name for column in self.schema.columns if column.name in used]

    @property
    def most_sums(self) -> int:
        """The most sums that it takes."""
        return max(analysis.most_steps for analysis in self.analyses.values())

    @property
    def reading(self) -> Reading:
        """How a site reads its file for this study."""
        dates = [name for name, role in _roles(self.plan).items() if role == "date"]
        return Reading(self.columns, dates, self.plan.date_format)

    def shape(self, ask: Ask) -> Shape:
        """Describe an ask's sum, or refuse one that the plan does not have."""
        require_ask(ask.analysis in self.analyses)
        require_ask(ask.step < self.analyses[ask.analysis].most_steps)
        return super().shape(ask)

    def require_room(self, table: Table) -> None:
        """Refuse a table whose rows' terms, which each analysis keeps, would not fit in memory."""
        values = len(table) * sum(analysis.size.terms for analysis in self.analyses.values())
        limits.check(table.path, values, limits.FEATURE_VALUES, "values in the plan's models")

    def included(self, table: Table) -> Table:
        """Keep the rows that the plan includes."""
        cohort = self.analyses.get(COHORT)
        return table if cohort is None else cast(Cohort, cohort).included(table)

    def respondent(self, table: Table) -> Respondent:
        """Make a site's table ready to answer."""
        return self.lazy_respondent(lambda: table)

    def lazy_respondent(
        self, load: Callable[[], Table], keep: Callable[[Ask], object] | None = None
    ) -> Respondent:
        """Call `load` only once a part is asked for. `keep` gets each ask, for `own_figures`."""
        whole = cache(lambda: Programme.respondent(self, load()))
        included = cache(lambda: Programme.respondent(self, self.included(load())))

        def part(ask: Ask) -> Part:
            if keep is not None:
                keep(ask)
            return (whole if ask.analysis == COHORT else included)().part(ask)

        has_ids = self.schema.patient_column is not None
        return Respondent(self, part, has_ids, about=(self.plan.title, *self.columns))

    def own_figures(self, table: Table, asks: Sequence[Ask]) -> OwnFigures:
        """Work out the figures that stay at a site. No reply may wait for this, as ε omits it."""
        rows = self.included(table)
        found = ((a.analysis, self.analyses[a.analysis].keep_at_site(a, rows)) for a in asks)
        return {name: figures for name, figures in found if figures}

    def findings(self, add_up: AddUp) -> dict[str, Findings]:
        """Run every analysis. One that can have no result does not stop the others."""
        return as_findings(self.run(add_up))

    def _build(self, name: str, item: Item) -> Analysis[Any]:
        try:
            return cast(Analysis[Any], super()._build(name, item))
        except SettingError as error:
            key, *rest = error.args
            raise SettingError(key if name == COHORT else f"{name}: {key}", *rest) from None


def as_findings(results: Mapping[str, Findings | AnalysisError]) -> dict[str, Findings]:
    """Put each failure into the form of a result."""
    return {
        name: Findings({"error": str(r)}, error=str(r)) if isinstance(r, AnalysisError) else r
        for name, r in results.items()
    }


def draft_for(plan: StudyPlan, files: Sequence[Path]) -> Schema:
    """Draft a schema in which each column that the plan names has the type that it needs."""
    roles = _roles(plan)
    return draft_schema(
        files,
        patient_column=plan.patient_column,
        site_column=plan.site_column,
        encoding=plan.encoding,
        drop=[name for name, role in roles.items() if role == "date"],
        wanted={name: role for name, role in roles.items() if role != "date"},
    )


def _roles(plan: StudyPlan) -> dict[str, Role]:
    roles: dict[str, Role] = {}
    for options in plan.options().values():
        for name, role in options.roles().items():
            if roles.get(name, "any") == "any":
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
