"""The kind `prediction`: its keys, and the course from training to validation."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Annotated, Any
from weakref import WeakKeyDictionary

from pydantic import Field

from flower_secure.analyses.analysis import Analysis, Coordination, Role, Size, StudyOptions
from flower_secure.analyses.conditions import Event, Values
from flower_secure.analyses.prediction.comparing import compare_models, expected, true_auc
from flower_secure.analyses.prediction.exact import ExactFit
from flower_secure.analyses.prediction.examples import Examples
from flower_secure.analyses.prediction.features import Features
from flower_secure.analyses.prediction.model import RiskModel
from flower_secure.analyses.prediction.performance import figures_of_rows
from flower_secure.analyses.prediction.presenting import present, weights_in
from flower_secure.analyses.prediction.private import PrivateFit
from flower_secure.analyses.prediction.validation import HISTOGRAM, SIZES, Validation
from flower_secure.analyses.query import require_ask
from flower_secure.errors import SettingError
from flower_secure.report.findings import Findings
from flower_secure.sums.bounded.inquiry import Ask, Protection, Shape
from flower_secure.sums.bounded.rows import Rows, symmetric_length
from flower_secure.tables.cells import name_key
from flower_secure.tables.schema import Column, Schema
from flower_secure.tables.table import Table


class PredictionOptions(StudyOptions):
    """docs/reference/prediction.md explains each key."""

    outcome: str
    positive: Values = ()
    covariates: Annotated[tuple[str, ...], Field(min_length=1)] | None = None
    held_out: Annotated[float, Field(ge=0, le=0.9, strict=True)] = 0.25
    curves: Annotated[bool, Field(strict=True)] = False

    def roles(self) -> Mapping[str, Role]:
        return dict.fromkeys((self.outcome, *(self.covariates or ())), "any")

    def follow_up(self) -> Sequence[str]:
        return (self.outcome,)


class Prediction(Analysis[PredictionOptions]):
    """A logistic risk model, trained on some patients and validated on the others."""

    options_type, draws_lots = PredictionOptions, True
    releases = (
        "counts of patients, sums of the covariates' products and of the model's errors, and a "
        "histogram of held-out patients by outcome and risk"
    )

    def __init__(self, options: PredictionOptions, schema: Schema, protection: Protection) -> None:
        super().__init__(options, schema, protection)
        self.outcome = Event(self.use("outcome", options.outcome), options.positive)
        self.features = Features(self._covariates(), options.curves)
        width, among = self.features.width, (options.held_out, 1.0)
        self.size = Size(symmetric_length(width + 1), terms=width)
        self.fit = (
            ExactFit(self.features, among, options.min_cell)
            if self.is_exact
            else PrivateFit(self.features, among)
        )
        self.validation = Validation(width, options.held_out, options.min_cell, self.is_exact)
        self.most_steps = self.fit.most_steps + self.validation.most_steps
        self._examples: WeakKeyDictionary[Table, Examples] = WeakKeyDictionary()

    def coordinate(self) -> Coordination[Findings]:
        """Train, then validate."""
        fit = yield from self.fit.coordinate()
        validated = (yield from self.validation.coordinate(fit)) if self.options.held_out else None
        model = RiskModel.of(self.schema, self.outcome.column, self.features, fit.weights)
        options = self.options
        return present(model, self.outcome, fit, validated, options.held_out, options.min_cell)

    def shape(self, ask: Ask) -> Shape:
        """Describe an ask's sum, or refuse it."""
        if ask.part not in (SIZES, HISTOGRAM):
            return self.fit.shape(ask)
        require_ask(ask.step > 0 if self.is_exact else ask.step == self.fit.most_steps)
        return self.validation.shape(ask)

    def contribute(self, ask: Ask, table: Table) -> Rows:
        """Give each row's part. The engine keeps the training or the held-out rows."""
        stage = self.validation if ask.part in (SIZES, HISTOGRAM) else self.fit
        return stage.contribute(ask, self.examples(table))

    def keep_at_site(self, ask: Ask, table: Table) -> Mapping[str, Any] | None:
        """Give the model's AUC and calibration on the site's own held-out patients."""
        if ask.part != HISTOGRAM:
            return None
        rows = self.examples(table)
        held = rows.is_tested(self.options.held_out)
        logits = rows.matrix @ ask.parameters[: self.features.width]
        return figures_of_rows(logits[held], rows.labels[held], rows.weights[held])

    def judge(self, findings: Findings, sites: Sequence[Table]) -> Findings:
        """Add the model's AUC as the rows give it, with no bins and no noise."""
        rows = [self.examples(site) for site in sites]
        auc = true_auc(weights_in(findings), rows, self.options.held_out)
        return replace(findings, data={**findings.data, "true_auc": auc})

    def forecast(self, exact: Findings, noised: Sequence[Findings]) -> list[str]:
        """Set the expected AUC beside the pooled one."""
        return expected(exact, noised, self.options.held_out)

    def compare(self, findings: Findings, sites: Sequence[Table]) -> Findings:
        """Add the pooled fit, each site alone, and each site left out."""
        rows = [self.examples(site) for site in sites]
        return compare_models(weights_in(findings), rows, self.options.held_out)

    def examples(self, table: Table) -> Examples:
        """Encode a table, once for all steps."""
        if table not in self._examples:
            self._examples[table] = Examples(table, self.features, self.outcome)
        return self._examples[table]

    def _covariates(self) -> list[Column]:
        """They are in the schema's order, as a saved model has them."""
        options, outcome = self.options, self.outcome.column
        later = {name_key(name) for name in (outcome.name, *options.outcomes)}
        every = [c.name for c in self.schema.feature_columns if name_key(c.name) not in later]
        chosen = [self.use("covariates", name) for name in options.covariates or every]
        if outcome in chosen:
            raise SettingError("covariates", outcome.name, "other columns than the outcome")
        if not chosen:
            raise SettingError("covariates", None, "given: the schema has no other usable column")
        names = {column.name for column in chosen}
        return [column for column in self.schema.columns if column.name in names]
