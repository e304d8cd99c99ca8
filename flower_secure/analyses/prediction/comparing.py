"""What only a rehearsal can say of a risk model, since it holds all the rows. No ε covers it."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from flower_secure.analyses.prediction.examples import Examples
from flower_secure.analyses.prediction.newton import Newton, bends, losses_and_errors, penalties_of
from flower_secure.analyses.prediction.performance import auc_of_rows
from flower_secure.report.findings import Findings, Listing
from flower_secure.sums.bounded.rows import Floats

_MOST_SITES, _MOST_ITERATIONS, _TOLERANCE = 10, 60, 0.01
# The curvature costs far more than a gradient, and an old one still leads to the same weights.
_STEPS_A_CURVATURE = 3
_CHANCE = 0.55
_SITE_FIGURES = {
    "study_auc": "The study's model, at this site",
    "alone_auc": "Trained here alone, at all sites",
    "left_out_auc": "Trained at all others, at this site",
}


def true_auc(weights: Floats, sites: Sequence[Examples], held_out: float) -> float | None:
    """Return a model's AUC on the held-out patients, or on all if there are none."""
    parts = [(s.matrix @ weights, s.labels, s.weights * s.is_tested(held_out)) for s in sites]
    logits, labels, counted = map(np.concatenate, zip(*parts, strict=True))
    kept = counted > 0
    return auc_of_rows(logits[kept], labels[kept], counted[kept])


def expected(exact: Findings, noised: Sequence[Findings], held_out: float) -> list[str]:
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


def compare_models(weights: Floats, sites: Sequence[Examples], held_out: float) -> Findings:
    """Set the study's model beside the pooled fit, each site alone, and each site left out."""
    training = [site.weights * (site.lots >= held_out) for site in sites]
    pooled = _fit(sites, training, weights)
    largest = sorted(
        np.argsort([-site.weights.sum() for site in sites], kind="stable")[:_MOST_SITES]
    )
    start = weights if pooled is None else pooled
    curvatures = {at: _hessian(sites[at], training[at], start) for at in largest}
    whole = sum(
        curvatures[at] if at in curvatures else _hessian(site, training[at], start)
        for at, site in enumerate(sites)
    )

    def auc(model: Floats | None, where: Sequence[Examples], share: float) -> float | None:
        return None if model is None else true_auc(model, where, share)

    each: list[dict[str, Any]] = []
    for at in largest:
        site, others = sites[at], [other for other in range(len(sites)) if other != at]
        alone = _fit([site], [training[at]], start, curvatures[at])
        rest = [sites[other] for other in others], [training[other] for other in others]
        left_out = _fit(*rest, start, whole - curvatures[at])
        aucs = auc(weights, [site], held_out), auc(alone, sites, held_out), auc(left_out, [site], 0)
        figures = dict(zip(_SITE_FIGURES, aucs, strict=True))
        each.append({"site": site.table.name, "n": round(site.weights.sum()), **figures})
    data = {"study_auc": auc(weights, sites, held_out), "pooled_auc": auc(pooled, sites, held_out)}
    return Findings({**data, "sites": each}, _listings(data, each, len(sites), held_out))


def _listings(
    data: dict[str, float | None], each: list[dict[str, Any]], sites: int, held_out: float
) -> list[Listing]:
    def show(auc: float | None) -> str:
        return "none" if auc is None else f"{auc:.3f}"

    tested = "the held-out patients" if held_out else "the training patients, which flatters them"
    names = ("The study's model", "Pooled logistic regression, without noise")
    models = list(zip(names, map(show, data.values()), strict=True))
    rows = [(s["site"], f"{s['n']:,}", *(show(s[key]) for key in _SITE_FIGURES)) for s in each]
    note = (
        f"The first two AUCs are on {tested}. The last is on all the site's patients. The last two "
        "models have no noise. There is none where all patients have one outcome, or a fit failed."
    )
    if len(each) < sites:
        note += f" Only the {len(each)} largest of {sites:,} sites are shown."
    header = ("Site", "Patients", *_SITE_FIGURES.values())
    return [
        Listing("pooled", "AUC beside the pooled fit", ("Model", "AUC"), models, f"On {tested}."),
        Listing("sites", "AUC of each site alone, and left out", header, rows, note),
    ]


def _fit(
    sites: Sequence[Examples],
    counted: Sequence[Floats],
    start: Floats,
    hessian: Floats | None = None,
) -> Floats | None:
    """Fit as an exact study does, if both classes are there. `hessian` is that at the start."""
    pairs = list(zip(sites, counted, strict=True))
    if not all(sum(w @ (site.labels == label) for site, w in pairs) for label in (0, 1)):
        return None
    newton = Newton(start, penalties_of(sites[0].features), _TOLERANCE)
    for step in range(_MOST_ITERATIONS):
        if hessian is None or (step and step % _STEPS_A_CURVATURE == 0):
            hessian = np.asarray(sum(_hessian(site, w, newton.weights) for site, w in pairs))
        loss, gradient = 0.0, np.zeros(len(start))
        for site, weights in pairs:
            losses, errors = losses_and_errors(site.matrix @ newton.weights, site.labels)
            loss += float(weights @ losses)
            gradient += (weights * errors) @ site.matrix
        if newton.advance(loss, gradient, hessian):
            return newton.weights
    return None


def _hessian(site: Examples, counted: Floats, weights: Floats) -> Floats:
    rooted = site.matrix * np.sqrt(counted * bends(site.matrix @ weights))[:, None]
    return np.asarray(rooted.T @ rooted)
