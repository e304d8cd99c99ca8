"""The kind `prediction`: training, validation at the sites, and what a rehearsal adds."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from itertools import count
from typing import Any

import numpy as np
from scipy.special import expit, ndtri

from flower_secure.analyses.analysis import (
    HELD_OUT,
    Analysis,
    Coordination,
    Size,
)
from flower_secure.analyses.conditions import Event
from flower_secure.analyses.derive import Derived, lineage
from flower_secure.analyses.disclosure import is_small
from flower_secure.analyses.overlap import Basis
from flower_secure.analyses.prediction import report
from flower_secure.analyses.prediction.fitting import (
    COUNTS_SHARE,
    UNKNOWN,
    ExactTraining,
    Examples,
    Fit,
    NoisedTraining,
    PredictionOptions,
    fewest_patients,
    giveaway,
    has_spreads,
)
from flower_secure.analyses.prediction.model import RiskModel
from flower_secure.analyses.query import Parameter, Query
from flower_secure.errors import SettingError
from flower_secure.models.design import Floats, Marks
from flower_secure.models.families import Logistic
from flower_secure.models.metrics import RiskBins, RiskHistogram, auc, binned_auc, group_starts
from flower_secure.models.newton import Derivatives, Ridge
from flower_secure.models.noised import row_products
from flower_secure.report.findings import Findings
from flower_secure.sums.bounded.inquiry import Ask, Protection
from flower_secure.sums.bounded.rows import Bins, Rows, symmetric_length
from flower_secure.tables.cells import name_key
from flower_secure.tables.lots import draw_lots
from flower_secure.tables.outcomes import names_follow_up
from flower_secure.tables.schema import Column, Schema
from flower_secure.tables.table import Table

_FEWEST_BINS, _MOST_NOISED_BINS, _MOST_BINS = 5, 20, 50
_NEARLY_PERFECT, _NEARLY_PERFECT_IF_SHRUNK = 0.99, 0.97
_MOST_COMPARED_SITES = 10


class Prediction(Analysis[PredictionOptions]):
    """A logistic risk model, trained on some patients and validated on the others."""

    options_type, draws_lots = PredictionOptions, True
    releases = (
        "counts of patients, sums of the covariates' products and of the model's errors, and a "
        "histogram of held-out patients by outcome and risk"
    )

    def __init__(self, options: PredictionOptions, schema: Schema, protection: Protection) -> None:
        super().__init__(options, schema, protection)
        outcome = Event(self.use("outcome", options.outcome), options.positive)
        training = ExactTraining if self.is_exact else NoisedTraining
        self.training = training(options, schema, outcome, self._covariates(outcome.column))
        self.bases = [
            Basis(
                lambda table: ~np.isnan(outcome.of(table)),
                f"risks of {outcome.column.name}",
                [outcome.column],
                self._is_held_out if options.held_out else None,
            )
        ]
        width = len(self.training.design)
        self.size = Size(symmetric_length(width + 1), terms=width)
        fitting = list(self.training.queries[-1].steps)
        binned = partial(
            Query,
            bound=RiskBins.bound,
            parameters={
                **self.training.parameters,
                "cuts": Parameter(0, _MOST_BINS - 1, is_whole=True),
                "edges": Parameter(0, 1, ("cuts",)),
            },
            among=(0.0, options.held_out),
            check=lambda edges, **given: (
                has_spreads(**given) and (RiskBins(edges).halves > 0).all()
            ),
        )
        self._sizes = binned(
            "sizes", [step + 1 for step in fitting], self._bins, lambda cuts, **_: cuts + 1
        )
        # It reads no training patient, so it has the whole budget.
        steps = [step + 2 for step in fitting] if self.is_exact else {fitting[0] + 1: 1.0}
        self._histogram = binned("validation", steps, self._cells, lambda cuts, **_: 3 * cuts + 4)
        validation = [self._sizes] * self.is_exact + [self._histogram]
        self.queries = [*self.training.queries, *validation * (options.held_out > 0)]

    def coordinate(self) -> Coordination[Findings]:
        """Train, then validate."""
        training, options = self.training, self.options
        fit = yield from training.coordinate()
        validated = (yield from self._validate(fit)) if options.held_out else report.Validated()
        if options.covariates is None and _is_nearly_perfect(validated.histogram):
            raise giveaway("the AUC is nearly 1, so some column may give")
        outcome, columns = training.outcome, training.scaled(fit.scales)
        model = RiskModel.of(self.schema, outcome.column, columns, options.curves, fit.weights)
        return report.present(model, outcome, fit, validated, options.held_out, self.disclosure)

    def _validate(self, fit: Fit) -> Coordination[report.Validated]:
        """Sum the held-out patients by outcome and risk. An exact study first joins small bins."""
        step, held_out, least = fit.steps, self.options.held_out, self.options.min_cell
        model: dict[str, Any] = {"weights": fit.weights, "scales": fit.scales}
        if fit.held_counts is None:
            rarer = min(fit.counts[:2]) * held_out / (1 - held_out)
            # More bins lose less of the ranking, and gather more noise.
            bins = round(1.4 * (rarer / (fit.deviation * COUNTS_SHARE**0.5)) ** 0.5)
            edges, usual = _normal_bins(fit, min(max(bins, _FEWEST_BINS), _MOST_NOISED_BINS))
        elif not (fewer := fewest_patients(min(fit.held_counts[:2]))) or is_small(fewer, least):
            return report.Validated(None, fit.held_counts[UNKNOWN])
        else:
            edges, _ = _normal_bins(fit, _MOST_BINS)
            (sizes,) = yield [self._sizes.ask(step, **model, cuts=len(edges), edges=edges)]
            edges = edges[group_starts(least, sizes.values.round(4).clip(0))[1:] - 1]
            usual, step = np.zeros(len(edges) + 1), step + 1
        (total,) = yield [self._histogram.ask(step, **model, cuts=len(edges), edges=edges)]
        without, events, positions = total.values[:-1].reshape(3, -1)
        if self.is_exact:
            without, events = without.round(4), events.round(4)
        risks = RiskBins(edges).mean_risks(without + events, positions, total.deviation, usual)
        histogram = RiskHistogram(without, events, risks, total.deviation)
        is_lost = min(without.sum(), events.sum()) <= 2 * total.deviation * len(risks) ** 0.5
        return report.Validated(None if is_lost else histogram, total.values[-1], total.deviation)

    def _bins(
        self, table: Table, weights: Floats, cuts: int, edges: Floats, scales: Floats
    ) -> Rows:
        rows = self.training.examples(table, scales)
        bins = np.searchsorted(edges, expit(rows.matrix @ weights))
        return Bins(bins[:, None], rows.weights[:, None])

    def _cells(
        self, table: Table, weights: Floats, cuts: int, edges: Floats, scales: Floats | None = None
    ) -> Rows:
        """Count a row by outcome and bin, and add where its risk lies in that bin."""
        rows, width = self.training.examples(table, scales), cuts + 1
        risks = expit((np.matmul if self.is_exact else row_products)(rows.matrix, weights))
        bins, positions = RiskBins(edges).place(risks)
        cells = np.where(rows.classes == UNKNOWN, 3 * width, rows.classes * width + bins)
        places = np.column_stack([cells, 2 * width + bins])
        return Bins(places, np.column_stack([rows.amounts, rows.weights * positions]))

    def keep_at_site(self, ask: Ask, table: Table) -> Mapping[str, Any] | None:
        """Give the model's AUC and calibration on the site's own held-out patients."""
        if ask.part != self._histogram.name:
            return None
        model = self._histogram.read(ask)
        rows = self.training.examples(table, model.get("scales")).take(self._is_held_out(table))
        logits = rows.matrix @ model["weights"]
        return report.figures_of_rows(logits, rows.outcome, rows.weights)

    def judge(self, findings: Findings, sites: Sequence[Table]) -> Findings:
        """Add the model's AUC as the rows give it, with no bins and no noise."""
        area = _auc(report.weights_in(findings), [self._split(site, findings)[1] for site in sites])
        return replace(findings, data={**findings.data, "true_auc": area})

    def forecast(self, exact: Findings, noised: Sequence[Findings]) -> list[str]:
        """Set the expected AUC beside the pooled one."""
        return report.forecast(exact, noised, self.options.held_out)

    def compare(self, findings: Findings, sites: Sequence[Table]) -> Findings:
        """Set the study's model beside the pooled fit, each site alone, and each site left out."""
        weights, penalties = report.weights_in(findings), self.training.penalties
        training, tested = zip(*(self._split(site, findings) for site in sites), strict=True)
        whole = [self.examples(site, findings) for site in sites]
        pooled = _refit(training, penalties, weights)
        start = weights if pooled is None else pooled
        sizes = np.array([rows.weights.sum() for rows in whole])
        everyone, each = _information(training, start), []
        for at in sorted(np.argsort(-sizes, kind="stable")[:_MOST_COMPARED_SITES]):
            own = _information([training[at]], start)
            alone = _refit([training[at]], penalties, start, own)
            left_out = _refit(training[:at] + training[at + 1 :], penalties, start, everyone - own)
            aucs = _auc(weights, [tested[at]]), _auc(alone, tested), _auc(left_out, [whole[at]])
            figures = dict(zip(report.SITE_FIGURES, aucs, strict=True))
            each.append({"site": sites[at].name, "n": round(sizes[at]), **figures})
        data = {"study_auc": _auc(weights, tested), "pooled_auc": _auc(pooled, tested)}
        return report.comparison(data, each, len(sites), self.options.held_out)

    def examples(self, table: Table, findings: Findings) -> Examples:
        """Encode a table for the model of a result."""
        terms = {term["term"]: term for term in findings.data["weights"]}
        scales = [[terms[c.name][k] for k in ("centre", "spread")] for c in self.training.unscaled]
        return self.training.examples(table, np.array(scales))

    def _is_held_out(self, table: Table) -> Marks:
        return draw_lots(table, HELD_OUT) < self.options.held_out

    def _split(self, table: Table, findings: Findings) -> tuple[Examples, Examples]:
        """Give the rows for training and for testing, which are the same if nobody is held out.

        The others weigh 0, so that no matrix is copied.
        """
        rows, is_held = self.examples(table, findings), self._is_held_out(table)
        training, held = (
            replace(rows, weights=rows.weights * kept) for kept in (~is_held, is_held)
        )
        return training, held if self.options.held_out else training

    def _covariates(self, outcome: Column) -> list[Column]:
        """List the covariates in the schema's order, as a saved model has them."""
        options = self.options
        later = {name_key(name) for name in (outcome.name, *options.outcomes)}
        given = [c for c in self.schema.feature_columns if not isinstance(c, Derived)]
        later |= {name_key(c.name) for c in given if c.range and names_follow_up(c.name)}
        every = [c.name for c in given if name_key(c.name) not in later]
        chosen = [self.use("covariates", name) for name in options.covariates or every]
        if outcome in lineage(chosen):
            raise SettingError("covariates", outcome.name, "other columns than the outcome")
        if not chosen:
            raise SettingError("covariates", None, "given: the schema has no other usable column")
        names = {column.name for column in chosen}
        return [column for column in self.schema.columns if column.name in names]


def _is_nearly_perfect(histogram: RiskHistogram | None) -> bool:
    """Tell whether the AUC is nearly 1. Noise blurs it, but hardly the one that the risks imply."""
    if histogram is None:
        return False
    (area, _, high), sizes = histogram.auc_interval(), histogram.sizes.clip(0)
    if not histogram.deviation:
        return area > _NEARLY_PERFECT
    implied = binned_auc(sizes * (1 - histogram.risks), sizes * histogram.risks) or 0
    return high > _NEARLY_PERFECT and implied > _NEARLY_PERFECT_IF_SHRUNK


def _normal_bins(fit: Fit, bins: int) -> tuple[Floats, Floats]:
    """Return the inner edges and mean risks of bins that normal log odds would fill evenly."""
    mean = fit.moments[0] @ fit.weights
    spread = max(fit.weights @ fit.moments @ fit.weights - mean**2, 1e-4) ** 0.5
    # Wider than this, the outer edges would round to risks of 0 and 1.
    mean, spread = np.clip(mean, -12, 12), min(spread, 8)
    edges = expit(mean + spread * ndtri(np.arange(1, bins) / bins))
    within = expit(mean + spread * ndtri((np.arange(20 * bins) + 0.5) / (20 * bins)))
    return edges, within.reshape(bins, -1).mean(axis=1)


def _auc(weights: Floats | None, sites: Sequence[Examples]) -> float | None:
    if weights is None:
        return None
    parts = [(rows.matrix @ weights, rows.outcome, rows.weights) for rows in sites]
    return auc(*map(np.concatenate, zip(*parts, strict=True)))


def _refit(
    sites: Sequence[Examples], penalties: Floats, start: Floats, information: Floats | None = None
) -> Floats | None:
    """Fit rows at hand by ridge regression, if they can be. `information` is that at the start."""
    if not all(sum(rows.weights @ (rows.outcome == label) for rows in sites) for label in (0, 1)):
        return None
    steps = count()

    def derivatives(point: Floats) -> Derivatives:
        nonlocal information
        # It costs far more than the score, and an old one still leads to the same weights.
        if ((step := next(steps)) and step % 3 == 0) or information is None:
            information = _information(sites, point)
        likelihood, score = 0.0, np.zeros(len(point))
        for rows in sites:
            likelihoods, residuals, _ = Logistic().derivatives(rows.outcome, rows.matrix @ point)
            likelihood += float(rows.weights @ likelihoods)
            score += (rows.weights * residuals) @ rows.matrix
        return Derivatives(likelihood, score, information)

    fit = Ridge(penalties, 0.01, most_sums=60).solve(derivatives, start)
    return None if fit is None else fit.coefficients


def _information(sites: Sequence[Examples], weights: Floats) -> Floats:
    total = np.zeros((len(weights), len(weights)))
    for rows in sites:
        variances = Logistic().derivatives(rows.outcome, rows.matrix @ weights)[2]
        rooted = rows.matrix * np.sqrt(rows.weights * variances)[:, None]
        total += rooted.T @ rooted
    return total
