"""A risk model and its validation, as figures, tables, charts and a paper's sentences."""

from typing import Any

import numpy as np
from scipy.special import expit, logit

from flower_secure.analyses.conditions import Condition
from flower_secure.analyses.prediction.examples import UNKNOWN, Fit
from flower_secure.analyses.prediction.model import RiskModel
from flower_secure.analyses.prediction.performance import (
    Histogram,
    Z,
    group_starts,
    printable_starts,
)
from flower_secure.analyses.prediction.validation import Validated
from flower_secure.report.findings import Curves, Findings, Line, Listing, show_count
from flower_secure.sums.bounded.rows import Floats

_GROUPS, _SUSPICIOUS_AUC = 10, 0.99
_NOT_VALIDATED = dict.fromkeys(("auc", "auc_low", "auc_high", "calibration_slope", "validation"))


def present(
    model: RiskModel,
    outcome: Condition,
    fit: Fit,
    validated: Validated | None,
    held_out: float,
    min_cell: int,
) -> Findings:
    """Put together all that is reported."""
    histogram = validated.histogram if validated else None
    weights = zip(model.features.terms, model.weights.tolist(), strict=True)
    terms = [
        {"term": term.name, "centre": term.centre, "spread": term.spread, "weight": weight}
        for term, weight in weights
    ]
    data: dict[str, Any] = {
        "n": round(fit.counts[:2].sum()),
        "events": round(fit.counts[1]),
        "covariates": [column.name for column in model.features.columns],
        **(_performance(histogram, min_cell) if histogram else _NOT_VALIDATED),
        "weights": terms,
    }
    unknown = round(fit.counts[UNKNOWN] + (validated.unknown if validated else 0), 4)
    noise = float(np.hypot(fit.deviation, validated.deviation if validated else 0))
    missing = show_count(unknown, min_cell, noise)
    return Findings(
        data,
        _listings(data, fit, histogram, min_cell),
        _charts(data["validation"]) if histogram else (),
        _methods(model, outcome, fit, held_out),
        [(f"{outcome.column.name} is missing", missing)] if unknown else [],
        _warnings(data, fit, held_out, min_cell),
        {".safetensors": model.to_bytes()},
    )


def weights_in(findings: Findings) -> Floats:
    """Read the model's weights back from its findings."""
    return np.array([term["weight"] for term in findings.data["weights"]])


def _performance(histogram: Histogram, min_cell: int) -> dict[str, Any]:
    auc, error = histogram.auc()
    auc, patients = min(max(auc, 0.0), 1.0), histogram.sizes.sum()
    low, high = _auc_interval(histogram, auc, error)
    slope, slope_error = histogram.slope() or (None, 0.0)
    groups = histogram
    if not histogram.deviation:
        groups = groups.merged(printable_starts(min_cell, groups))
    # Noise can make a count negative, and the curve must not turn back.
    false, true = (
        np.maximum.accumulate(np.append(0, side[::-1].cumsum()) / side.sum()).clip(0, 1).tolist()
        for side in (groups.without, groups.events)
    )
    if not histogram.deviation:
        groups = groups.merged(group_starts(0.7 * patients / _GROUPS, groups.sizes))
    return {
        "auc": auc,
        "auc_low": low,
        "auc_high": high,
        "calibration_slope": slope,
        "validation": {
            "n": round(patients),
            "events": round(histogram.events.sum()),
            "slope_low": None if slope is None else slope - Z * slope_error,
            "slope_high": None if slope is None else slope + Z * slope_error,
            "mean_risk": float(np.average(groups.risks, weights=groups.sizes.clip(0))),
            "observed": float(histogram.events.sum() / patients),
            "roc": {"false_positive_rate": false, "true_positive_rate": true},
            "calibration": _calibration(groups),
        },
    }


def _auc_interval(histogram: Histogram, auc: float, error: float) -> tuple[float, float]:
    """Near 0 and 1 the plain interval is too short on the inner side, so that side is widened."""
    without, events = histogram.without.sum(), histogram.events.sum()
    edge = 0.5 / min(without, events)
    inner = min(max(auc, edge + error), 1 - edge - error) if edge + error < 0.5 else 0.5
    half = Z * max(error, edge) / (inner * (1 - inner))
    low = min(auc - Z * error, expit(logit(inner) - half))
    high = max(auc + Z * error, expit(logit(inner) + half))
    # Pairs in one bin count as ties, of which the model may rank more than half rightly.
    tied = histogram.without.clip(0) @ histogram.events.clip(0) / (without * events)
    lost = tied * (auc - 0.5) / 3
    return float(max(low + min(lost, 0), 0)), float(min(high + max(lost, 0), 1))


def _calibration(groups: Histogram) -> list[dict[str, float]]:
    """Give Wilson's interval for each group, widened by the noise. One lost in it is left out."""
    shown = []
    for size, events, risk in zip(groups.sizes, groups.events, groups.risks, strict=True):
        if size <= 3 * groups.deviation:
            continue
        rate = min(max(events / size, 0), 1)
        middle = (rate * size + Z**2 / 2) / (size + Z**2)
        sampling = (rate * (1 - rate) * size + Z**2 / 4) / (size + Z**2) ** 2
        noise = (groups.deviation / size) ** 2 * (rate**2 + (1 - rate) ** 2)
        half = Z * (sampling + noise) ** 0.5
        figures = (risk, rate, max(middle - half, 0), min(middle + half, 1))
        names = ("predicted", "observed", "low", "high")
        shown.append({"n": round(size), **dict(zip(names, map(float, figures), strict=True))})
    return shown


def _listings(
    data: dict[str, Any], fit: Fit, histogram: Histogram | None, least: int
) -> list[Listing]:
    rows = [
        ("Training patients", show_count(data["n"], least, fit.deviation * 2**0.5), ""),
        (
            "Training patients with the outcome",
            show_count(data["events"], least, fit.deviation),
            "",
        ),
    ]
    groups = []
    if histogram is not None:
        held, noise = data["validation"], histogram.deviation * len(histogram.risks) ** 0.5
        rows += [
            ("Held-out patients", show_count(held["n"], least, noise * 2**0.5), ""),
            ("Held-out patients with the outcome", show_count(held["events"], least, noise), ""),
            ("AUC", f"{data['auc']:.3f}", f"{data['auc_low']:.3f} to {data['auc_high']:.3f}"),
            ("Mean predicted risk", f"{held['mean_risk']:.1%}", ""),
            ("Observed risk", f"{held['observed']:.1%}", ""),
        ]
        if (slope := data["calibration_slope"]) is not None:
            interval = f"{held['slope_low']:.2f} to {held['slope_high']:.2f}"
            rows.append(("Calibration slope", f"{slope:.2f}", interval))
        for group in held["calibration"]:
            size = show_count(group["n"], least, histogram.deviation * 2**0.5)
            interval = f"{group['low']:.1%} to {group['high']:.1%}"
            groups.append((size, f"{group['predicted']:.1%}", f"{group['observed']:.1%}", interval))
    listings = [Listing("", "The model's performance", ("Figure", "Value", "95% interval"), rows)]
    if groups:
        header = ("Patients", "Predicted risk", "Observed risk", "95% interval")
        listings.append(Listing("calibration", "Calibration, by group of risk", header, groups))
    keys = ("centre", "spread", "weight")
    terms = [(term["term"], *(f"{term[key]:.4g}" for key in keys)) for term in data["weights"]]
    note = (
        "The log odds are the sum of weight × (value − centre) / spread. A level's value is 1 or "
        "0, and a missing value adds nothing. The weights are shrunk, and are no odds ratios."
    )
    header = ("Term", "Centre", "Spread", "Weight")
    return [*listings, Listing("weights", "The model's weights", header, terms, note)]


def _charts(held: dict[str, Any]) -> list[Curves]:
    line = Line("Held-out patients", *held["roc"].values())
    charts = [Curves("ROC curve", "1 − specificity", "Sensitivity", [line], diagonal=True)]
    if groups := held["calibration"]:
        series = (
            [each[key] for each in groups] for key in ("predicted", "observed", "low", "high")
        )
        lines = [Line("Held-out patients", *series)]
        charts.append(
            Curves("Calibration", "Predicted risk", "Observed risk", lines, diagonal=True)
        )
    return charts


def _methods(model: RiskModel, outcome: Condition, fit: Fit, held_out: float) -> str:
    names = ", ".join(column.name for column in model.features.columns)
    sentences = [
        f"The risk that {outcome} was modelled by logistic regression on {names}.",
        "Each number had a piecewise linear curve." * model.features.curves,
        "Numbers were limited to the schema's range and to four spreads from its centre, and "
        "missing values were set to that centre. A patient's rows together had a weight of one.",
        "The model was fitted from eight differentially private sums over all sites, with a normal "
        "prior whose variance was estimated for each covariate."
        if fit.deviation
        else "The model was fitted with a ridge penalty, by Newton's method on the sites' sums.",
        f"A hash held out each patient with a chance of {held_out:.0%}. The AUC, ROC curve and "
        "the calibration come from one histogram of those patients by outcome and predicted risk, "
        f"with delta-method intervals{' that include the noise' * bool(fit.deviation)}."
        if held_out
        else "It was not validated.",
    ]
    return " ".join(filter(None, sentences))


def _warnings(data: dict[str, Any], fit: Fit, held_out: float, min_cell: int) -> list[str]:
    warnings = []
    if not held_out:
        warnings.append("The model is not validated, since held-out is 0.")
    elif data["auc"] is None:
        why = "to tell from the noise" if fit.deviation else f"(fewer than {min_cell})"
        warnings.append(
            f"Too few held-out patients have the outcome, or lack it, {why}. The model is not "
            "validated, and may be no better than chance."
        )
    elif data["auc_low"] <= 0.5:
        warnings.append(
            "As far as this study can show, the model is no better than chance: the interval of "
            "its AUC does not lie above 0.5."
        )
    elif data["auc"] > _SUSPICIOUS_AUC:
        warnings.append("The AUC is nearly 1: check that no covariate gives the outcome away.")
    if fit.folded:
        warnings.append(
            f"Levels and missing values that fewer than {min_cell} training patients have were "
            f"counted in training as their column's commonest ({fit.folded} in all)."
        )
    return warnings
