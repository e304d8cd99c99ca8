"""Several analyses under one budget, whose independent asks share their sums."""

import hashlib
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import cache, cached_property
from typing import Annotated, Any

from pydantic import BaseModel, ConfigDict, Field, JsonValue, TypeAdapter, ValidationError

from flower_secure.analyses.analysis import HELD_OUT
from flower_secure.analyses.registry import KINDS
from flower_secure.analyses.statistics import STATISTICS, Question
from flower_secure.errors import AnalysisError, Refusal, SettingError
from flower_secure.files.parsing import explain
from flower_secure.setting_checks import require_choice
from flower_secure.sums.bounded.inquiry import Ask, Part, Protection, Respondent, Shape, Sum
from flower_secure.tables.lots import draw_lots
from flower_secure.tables.schema import Schema
from flower_secure.tables.table import Table

AddUp = Callable[[Sequence[Ask]], Sequence[Sum]]


class Item(BaseModel):
    """One analysis: its kind, that kind's options, and its share of the budget."""

    model_config = ConfigDict(frozen=True, extra="forbid")

    kind: str
    options: dict[str, JsonValue] = Field(default_factory=dict)
    share: Annotated[float, Field(gt=0, le=1)] = 1.0


class Agenda(BaseModel):
    """All that describes a programme, besides the schema. It is data, and can be sent."""

    model_config = ConfigDict(frozen=True, extra="forbid")

    name: str
    protection: Protection
    items: dict[str, Item]


class Programme:
    """The inquiry that an agenda stands for."""

    def __init__(self, agenda: Agenda, schema: Schema) -> None:
        self.agenda, self.schema = agenda, schema
        self.name, self.protection = agenda.name, agenda.protection
        self.analyses: Mapping[str, Any] = {
            name: self._build(name, item) for name, item in agenda.items.items()
        }

    @cached_property
    def digest(self) -> bytes:
        """A hash of the agenda and the schema."""
        return hashlib.sha256(self.schema.digest + self.agenda.model_dump_json().encode()).digest()

    def shape(self, ask: Ask) -> Shape:
        """Describe an ask's sum, with its share of the whole budget."""
        if ask.analysis not in self.analyses:
            raise Refusal("not-approved", "the ask is for an analysis that the plan does not have")
        shape = self.analyses[ask.analysis].shape(ask)
        return replace(shape, share=shape.share * self.agenda.items[ask.analysis].share)

    def respondent(self, table: Table) -> Respondent:
        """Make a site's table ready to answer."""
        lots = cache(lambda: draw_lots(table, HELD_OUT))

        def part(ask: Ask) -> Part:
            return Part(self.analyses[ask.analysis].contribute(ask, table), table.patients, lots)

        return Respondent(self, part, has_ids=table.schema.patient_column is not None)

    def run(self, add_up: AddUp) -> dict[str, Any]:
        """Take all the analyses a step at a time, one sum a step, and return their results.

        The result of one that raised `AnalysisError` is that error.
        """
        running = {name: analysis.coordinate() for name, analysis in self.analyses.items()}
        totals: dict[str, Any] = dict.fromkeys(running)
        results = {}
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

    def _build(self, name: str, item: Item) -> Any:
        require_choice("kind", item.kind, KINDS)
        kind = KINDS[item.kind]
        try:
            options = TypeAdapter(kind.options_type).validate_python(item.options)
        except ValidationError as error:
            if isinstance(cause := error.errors()[0].get("ctx", {}).get("error"), SettingError):
                raise cause from None
            reason = explain(error, kind.options_type, item.options)
            raise SettingError("analysis", name, f"valid, but {reason}") from None
        return kind(options, self.schema, self.protection)


def of_question(question: Question, schema: Schema) -> Programme:
    """Return the programme of joint statistics: one analysis, with local noise."""
    if question.exact != (question.epsilon is None):
        allowed = "a number, or else left out with --exact (in Python, exact=True) for no noise"
        raise SettingError("epsilon", question.epsilon, allowed)
    options: dict[str, JsonValue] = {
        "columns": list(question.columns),
        "by": question.by,
        "bins": int(question.bins),
        "min_cell": int(question.min_cell),
    }
    protection = Protection(epsilon=question.epsilon, delta=question.delta)
    items = {STATISTICS: Item(kind=STATISTICS, options=options)}
    return Programme(Agenda(name=STATISTICS, protection=protection, items=items), schema)
