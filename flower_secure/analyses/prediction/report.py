"""A risk model and its validation, as figures, tables, charts and a paper's sentences."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from scipy.special import expit

from flower_secure.analyses.conditions import Condition
from flower_secure.analyses.disclosure import Disclosure, is_small
from flower_secure.analyses.prediction.fitting import UNKNOWN, Fit, fewest_patients
from flower_secure.analyses.prediction.model import RiskModel
from flower_secure.models.design import Floats, Indices
from flower_secure.models.metrics import RiskHistogram, Z, group_starts
from flower_secure.report.findings import Curves, Findings, Line, Listing, show_count

_GROUPS, _CHANCE = 10, 0.55
# The AUC, the slope and their errors are four equations in the bins that the curves join. With
# fewer such bins than this they could be solved, so they come from the groups if that loses little.
_HIDDEN_BINS, _MOST_AUC_LOST = 5, 0.01
_NOT_VALIDATED = dict.fromkeys(("auc", "auc_low", "auc_high", "calibration_slope", "validation"))
SITE_FIGURES = {
    "study_auc": "The study's model, at this site",
    "alone_auc": "Trained here alone, at all sites",
    "left_out_auc": "Trained at all others, at this site",
}


@dataclass(frozen=True, eq=False)
class Validated:
    """The held-out patients: a histogram unless they are too few, and those with no outcome."""

    histogram: RiskHistogram | None = None
    unknown: float = 0.0
    deviation: float = 0.0


def present(
    model: RiskModel,
    outcome: Condition,
    fit: Fit,
    validated: Validated,
    held_out: float,
    disclosure: Disclosure,
) -> Findings:
    """Put together all that is reported."""
    histogram, design, min_cell = validated.histogram, model.design, disclosure.least
    performance = histogram and _performance(histogram, min_cell)
    histogram = histogram if performance else None
    columns = design.names, design.centres.tolist(), design.spreads.tolist(), model.weights.tolist()
    keys = ("term", "centre", "spread", "weight")
    terms = [dict(zip(keys, row, strict=True)) for row in zip(*columns, strict=True)]
    data: dict[str, Any] = {
        "n": round(fit.counts[:2].sum()),
        "events": round(fit.counts[1]),
        "covariates": [column.name for column in model.covariates],
        **(performance or _NOT_VALIDATED),
        "weights": terms,
    }
    held = data["validation"] or {}
    for counts in (data, held, *held.get("calibration", ())):
        counts |= {key: disclosure.count(counts[key]) for key in ("n", "events") if key in counts}
    unknown = round(fit.counts[UNKNOWN] + validated.unknown, 4)
    noise = float(np.hypot(fit.deviation, validated.deviation))
    missing = show_count(disclosure.count(unknown), min_cell, noise)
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


def _performance(histogram: RiskHistogram, min_cell: int) -> dict[str, Any] | None:
    """Give the validation's figures, unless they would give away a small count."""
    groups, noise = histogram, histogram.deviation
    if not noise:
        groups = groups.merged(printable_starts(groups, min_cell))
        if 0 < len(histogram.risks) - len(groups.risks) < _HIDDEN_BINS:
            if abs(groups.auc()[0] - histogram.auc()[0]) > _MOST_AUC_LOST:
                return None
            histogram = groups
    (auc, low, high), patients = histogram.auc_interval(), histogram.sizes.sum()
    slope, slope_error = histogram.slope() or (None, 0.0)
    # Noise can make a count negative, and the curve must not turn back.
    false, true = (
        np.maximum.accumulate(np.append(0, side[::-1].cumsum()) / side.sum()).clip(0, 1).tolist()
        for side in (groups.without, groups.events)
    )
    if not noise:
        groups = groups.merged(group_starts(0.7 * patients / _GROUPS, groups.sizes))
    observed = observed_rate(patients, groups.events.sum(), noise * len(groups.risks) ** 0.5)
    each = zip(groups.sizes, groups.events, groups.risks, strict=True)
    figures = {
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
            **dict(
                zip(("observed", "observed_low", "observed_high"), observed.values(), strict=True)
            ),
            "roc": {"false_positive_rate": false, "true_positive_rate": true},
            "calibration": [
                {"n": round(size), "predicted": float(risk), **observed_rate(size, events, noise)}
                for size, events, risk in each
                if size > 3 * noise
            ],
        },
    }
    return figures if noise else {key: as_printed(key, value) for key, value in figures.items()}


def as_printed(key: str, value: Any) -> Any:
    """Round exact figures as the report does. Further digits could be solved for small counts."""
    if isinstance(value, dict):
        return {name: as_printed(key + name, each) for name, each in value.items()}
    if isinstance(value, list):
        return [as_printed(key, each) for each in value]
    return round(value, 2 if "slope" in key else 3) if isinstance(value, float) else value


def printable_starts(histogram: RiskHistogram, least: int) -> Indices:
    """Join neighbouring bins until no count of an outcome is small."""
    cells, starts = np.column_stack([histogram.without, histogram.events]), [0]
    for end in range(1, len(cells)):
        sides = np.append(cells[starts[-1] : end].sum(axis=0), cells[end:].sum(axis=0))
        if not any(is_small(fewest_patients(count), least) for count in sides):
            starts.append(end)
    return np.array(starts)


def observed_rate(size: float, events: float, deviation: float) -> dict[str, float]:
    """Give a group's rate of events, with Wilson's interval widened by the noise."""
    rate = min(max(events / size, 0), 1)
    middle = (rate * size + Z**2 / 2) / (size + Z**2)
    sampling = (rate * (1 - rate) * size + Z**2 / 4) / (size + Z**2) ** 2
    half = Z * (sampling + (deviation / size) ** 2 * (rate**2 + (1 - rate) ** 2)) ** 0.5
    low, high = max(middle - half, 0), min(middle + half, 1)
    return {"observed": float(rate), "low": float(low), "high": float(high)}


def _listings(
    data: dict[str, Any], fit: Fit, histogram: RiskHistogram | None, least: int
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
            (
                "Observed risk",
                f"{held['observed']:.1%}",
                f"{held['observed_low']:.1%} to {held['observed_high']:.1%}",
            ),
        ]
        if (slope := data["calibration_slope"]) is not None:
            interval = f"{held['slope_low']:.2f} to {held['slope_high']:.2f}"
            rows.append(("Calibration slope", f"{slope:.2f}", interval))
        for group in held["calibration"]:
            size = show_count(group["n"], least, histogram.deviation * 2**0.5)
            interval = f"{group['low']:.1%} to {group['high']:.1%}"
            groups.append((size, f"{group['predicted']:.1%}", f"{group['observed']:.1%}", interval))
    note = "A patient with several rows counts once, by the share of them with the outcome."
    listings = [
        Listing("", "The model's performance", ("Figure", "Value", "95% interval"), rows, note)
    ]
    if groups:
        header = ("Patients", "Predicted risk", "Observed risk", "95% interval")
        listings.append(Listing("calibration", "Calibration, by group of risk", header, groups))
    forms = {"centre": ".4g", "spread": ".4g", "weight": "z.4f" if fit.deviation else "z.2f"}
    terms = [(t["term"], *(format(t[key], forms[key]) for key in forms)) for t in data["weights"]]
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
    names = ", ".join(column.name for column in model.covariates)
    sentences = [
        f"The risk that {outcome} was modelled by logistic regression on {names}.",
        "Each number had a piecewise linear curve." * model.curves,
        "Numbers were limited to the schema's range and to four spreads from its centre, and "
        "missing values were set to that centre. A patient's rows together had a weight of one.",
        "The model was fitted from eight differentially private sums over all sites, with a normal "
        "prior whose variance was estimated for each covariate."
        if fit.deviation
        else "The model was fitted with a ridge penalty, by Newton's method on the sites' sums, "
        "and its weights were rounded to two decimals.",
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
        why = (
            "to tell from the noise" if fit.deviation else f"at some risks (fewer than {min_cell})"
        )
        warnings.append(
            f"Too few held-out patients have the outcome, or lack it, {why}. The model is not "
            "validated, and may be no better than chance."
        )
    elif data["auc_low"] <= 0.5:
        warnings.append(
            "As far as this study can show, the model is no better than chance: the interval of "
            "its AUC does not lie above 0.5."
        )
    if fit.merged:
        warnings.append(
            f"Values that fewer than {min_cell} training patients have were counted in training "
            f"as their column's commonest, or on a curve as the nearest: {', '.join(fit.merged)}."
        )
    if fit.pooled:
        warnings.append(
            f"Levels in which fewer than {min_cell} training patients have the outcome, or lack "
            f"it, were fitted to a pooled rate: {', '.join(fit.pooled)}."
        )
    return warnings


def figures_of_rows(logits: Floats, labels: Floats, weights: Floats) -> dict[str, Any]:
    """Describe a model on rows at hand. A figure that they cannot give is None."""
    patients = float(weights.sum())
    figures: dict[str, Any] = {"n": round(patients), "events": round(float(weights @ labels))}
    figures |= dict.fromkeys(("auc", "calibration_slope", "mean_risk", "observed"))
    if not patients:
        return figures | {"calibration": []}
    histogram = RiskHistogram.of_rows(logits, labels, weights)
    if histogram.events.any() and histogram.without.any():
        slope = histogram.slope()
        figures |= {"auc": histogram.auc()[0], "calibration_slope": slope and slope[0]}
    groups = histogram.merged(group_starts(patients // _GROUPS or 1, histogram.sizes))
    return figures | {
        "mean_risk": float(weights @ expit(logits)) / patients,
        "observed": float(weights @ labels) / patients,
        "calibration": [
            {"n": round(size), "predicted": float(risk), "observed": float(events / size)}
            for size, risk, events in zip(groups.sizes, groups.risks, groups.events, strict=True)
        ],
    }


def forecast(exact: Findings, noised: Sequence[Findings], held_out: float) -> list[str]:
    """Say what the noise does to the model and to its validation."""
    pooled, aucs = exact.data["true_auc"], [trial.data["true_auc"] for trial in noised]
    if pooled is None:
        return ["the held-out patients all have one outcome, so there will be no AUC."]
    trials = (
        f"{min(aucs):.3f} to {max(aucs):.3f} in {len(aucs)} trials" if aucs[1:] else "one trial"
    )
    rows = "" if held_out else " Both are on the training patients, which flatters them."
    lines = [f"expect an AUC of {np.mean(aucs):.3f} ({trials}), against {pooled:.3f} pooled.{rows}"]
    intervals = np.array([(t.data["auc_low"] or 0, t.data["auc_high"] or 1) for t in noised])
    if held_out:
        width = np.median(np.diff(intervals))
        lines.append(f"the 95% interval of the reported AUC will be about {width:.2f} wide.")
    fix = "Add patients, raise ε or this analysis's share, or run an exact study."
    if pooled < _CHANCE:
        lines.append("warning: even without noise, the model is little or no better than chance.")
    elif np.mean(aucs) < _CHANCE:
        lines.append(f"warning: the model will be little or no better than chance. {fix}")
    elif held_out and (unshown := int((intervals[:, 0] <= 0.5).sum())):
        lines.append(
            f"warning: in {unshown} of {len(noised)} trials, the validation would have called "
            f"the model no better than chance. {fix}"
        )
    return lines


def comparison(
    data: dict[str, float | None], each: list[dict[str, Any]], sites: int, held_out: float
) -> Findings:
    """Present a rehearsal's AUCs: the pooled fit's, and those of `each` of the largest sites."""

    def show(auc: float | None) -> str:
        return "none" if auc is None else f"{auc:.3f}"

    tested = "the held-out patients" if held_out else "the training patients, which flatters them"
    names = ("The study's model", "Pooled logistic regression, without noise")
    models = list(zip(names, map(show, data.values()), strict=True))
    rows = [(s["site"], f"{s['n']:,}", *(show(s[key]) for key in SITE_FIGURES)) for s in each]
    note = (
        f"The first two AUCs are on {tested}. The last is on all the site's patients. The last two "
        "models have no noise. There is none where all patients have one outcome, or a fit failed."
    )
    if len(each) < sites:
        note += f" Only the {len(each)} largest of {sites:,} sites are shown."
    header = ("Site", "Patients", *SITE_FIGURES.values())
    listings = [
        Listing("pooled", "AUC beside the pooled fit", ("Model", "AUC"), models, f"On {tested}."),
        Listing("sites", "AUC of each site alone, and left out", header, rows, note),
    ]
    return Findings({**data, "sites": each}, listings)
