"""Differences between sites: what a fit needs of them, I², and how they are written up."""

from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
from scipy.special import chdtrc

from flower_secure.analyses.disclosure import (
    ESTIMATES,
    PATIENTS_A_TERM,
    Disclosure,
    coarse_p,
)
from flower_secure.analyses.estimates import show_p
from flower_secure.analyses.regression.model import Fit, Model
from flower_secure.errors import AnalysisError
from flower_secure.models.design import Floats, Sample
from flower_secure.models.mixed import Stepwise
from flower_secure.models.newton import symmetric
from flower_secure.report.findings import Listing

FEWEST = 5
"""A spread among fewer sites says little, and comes too close to each one's own figure."""
FEWEST_CLUSTERS = 10
RANDOM = "totals of the site's own likelihood, which show how much the sites differ"
CLUSTERED = "the squares of those totals, which show how far the sites depart from the common fit"
HETEROGENEITY = (
    "the site's own estimate of the first covariate's effect, its square and its precision, which "
    "are added to the other sites'"
)


def require_sites(sites: int, of_levels: Floats, is_random: bool, is_clustered: bool) -> None:
    """Stop a fit with too few sites. `of_levels` counts the sites that have each level."""
    if is_clustered and (sites < FEWEST_CLUSTERS or of_levels.min(initial=FEWEST) < FEWEST):
        raise AnalysisError(
            f"errors clustered by site are withheld, since they need {FEWEST_CLUSTERS} sites with "
            f"patients in the model, and each level at {FEWEST}. Robust errors of random site "
            "effects are such errors too. Use site-effects = true, without cluster"
        )
    if is_random and sites < FEWEST:
        raise AnalysisError(
            f"random site effects need {FEWEST} sites with patients in the model: use "
            "site-effects = true"
        )


def own_effect(model: Model, sample: Sample, start: Floats, is_robust: bool) -> Floats:
    """Fit a site's own rows, and give 1, w, wβ and wβ² for the first term, where w is 1 / se².

    β is taken from the common estimate. A site that has no estimate gives zeros.
    """
    family, first, patients = model.family, 1 + len(model.family.further), sample.count_patients()
    if patients < max(model.options.min_cell, PATIENTS_A_TERM * len(start)):
        return np.zeros(4)
    # A site may lack a level of another covariate.
    is_kept = np.append([True, True], np.ptp(sample.matrix[:, 2:], axis=0) > 0)
    sample = replace(sample, matrix=sample.matrix[:, is_kept])
    start = start[np.insert(is_kept, 1, [True] * (first - 1))]
    derivatives = partial(family.likelihood, sample, is_robust=is_robust)
    if (at := Stepwise(model.names[: len(start)], len(sample)).solve(derivatives, start)) is None:
        return np.zeros(4)
    covariance, freedom = at.covariance, len(sample) - len(start)
    if is_robust:
        products = symmetric(at.found.extra[1:], len(start)) * len(sample) / freedom
        covariance = covariance @ products @ covariance
    elif family.has_dispersion:
        covariance = covariance * at.found.extra[0] / freedom
    variance, effect = covariance[first, first], at.coefficients[first] - start[first]
    return np.append(1, effect ** np.arange(3) / variance) if variance > 1e-14 else np.zeros(4)


def between_sites(
    model: Model, fit: Fit, disclosure: Disclosure
) -> tuple[dict[str, Any], list[Listing]]:
    """Give the spread and I². No total of the sites' own estimates is given, as all else is."""
    data: dict[str, Any] = {"count": fit.sites}
    rows, is_coarse = [], ESTIMATES in disclosure.gives_way
    note = f"Among {fit.sites} sites."
    if fit.spread is not None:
        spread = [float(f"{each:.2g}") if is_coarse else each for each in fit.spread.ends()]
        data["spread"] = dict(zip(("estimate", "low", "high"), spread, strict=True))
        unit = f" (log {model.family.measure.lower()})" * model.family.is_ratio
        text = "{:.3g} ({:.3g} to {:.3g})".format(*spread)
        rows.append((f"Standard deviation of the intercepts{unit}, with 95% CI", text))
    if fit.effects is not None:
        term, (sites, weight, total, squares) = model.covariates.design.names[0], fit.effects
        data["heterogeneity"], count = None, round(sites) if sites > 0 else 0
        if count < FEWEST:
            note += f" There is no I², since fewer than {FEWEST} can fit the model by themselves."
        else:
            q = max(squares - total**2 / weight, 1e-12)
            share = round(max(0.0, 1 - (count - 1) / q), 1 if is_coarse else 2)
            p = float(chdtrc(count - 1, q))
            p = (coarse_p(p) or 0.001) if is_coarse else float(f"{p:.2g}")
            data["heterogeneity"] = {"term": term, "sites": count, "i_squared": share, "p": p}
            rows += [(f"I² of {term}", f"{share:.0%}"), ("p of Cochran's Q", show_p(p))]
            note += f" I² is that of the {count} that can fit the model by themselves."
    rows.insert(0, ("Sites", str(fit.sites)))
    return data, [Listing("sites", "Differences between sites", ("Figure", "Value"), rows, note)]
