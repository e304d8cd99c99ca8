"""Which of an exact regression's estimates would give away a count under `min-cell`."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from flower_secure.analyses.covariates import Coefficients, Level
from flower_secure.analyses.disclosure import is_small
from flower_secure.analyses.regression.model import Fit, Model
from flower_secure.models.design import INTERCEPT

# Numbers with a larger p, about five standard errors, barely move the fit of the categories alone.
_CLEAR_P = 1e-6


def without_small_cells(model: Model, fit: Fit) -> Coefficients:
    """Withhold estimates from which a small count of events, or of others, would follow.

    They would where categories alone decide the fit. If it has a term for each cell, any term
    helps to solve for the others.
    """
    found, least = fit.coefficients, model.options.min_cell
    if gives_cell(model, fit):
        found = replace(found, cells=_deciding_patients(model, fit))
    if not (model.is_exact and model.has_only_categories):
        return found
    cells = _smallest_cells(model, fit)
    is_withheld = np.array([is_small(size, least) for size in cells])
    if len(model.covariates.columns) <= 1 + bool(model.covariates.cells):
        is_withheld |= any(is_small(size, least) for size in fit.levels.ravel())
    values = np.where(is_withheld, np.nan, found.values)
    return replace(found, values=values, cells=found.cells or cells)


def gives_cell(model: Model, fit: Fit) -> bool:
    """Tell whether a fit's estimates and errors would give a small cell of its cross-tables."""
    if not fit.has_small_cell or model.is_solvable:
        return fit.has_small_cell
    factors = model.covariates.factors
    with_numbers = [name for name, own in factors.items() if any(code is None for _, code in own)]
    p = fit.coefficients.of(with_numbers).joint_p()
    return p is None or p > _CLEAR_P


def _smallest_cells(model: Model, fit: Fit) -> list[float]:
    """Give each term's fewest patients, events or others: in its levels, or in their references."""
    covariates = model.covariates

    def rests_on(term: str, group: Sequence[Level]) -> bool:
        own = covariates.factors.get(term, [])
        is_own = not own or any(column in covariates.columns_of(term) for column, _ in group)
        return is_own and all(level in own or covariates.is_reference(level) for level in group)

    pairs = [*zip(model.groups, fit.levels.min(axis=1).tolist(), strict=True)]
    return [
        min((size for group, size in pairs if size and rests_on(term, group)), default=fit.patients)
        for term in fit.coefficients.names
    ]


def _deciding_patients(model: Model, fit: Fit) -> list[float]:
    """Give as few patients for each term as make its rounding cover a move between cells."""
    found, covariates = fit.coefficients, model.covariates
    # Where two categories nearly agree, the few patients in whom they differ decide the fit.
    errors = np.sqrt(np.diag(fit.inverse))
    inflation = np.diag(np.linalg.pinv(fit.inverse / np.outer(errors, errors)))
    # A spline's term may rest on the few patients near its knot, so it is rounded as a level is.
    levels = [name for name in covariates.factors if not covariates.has_only_numbers(name)]
    is_level, is_cell = np.isin(found.names, levels), np.isin(found.names, [INTERCEPT, *levels])
    cells = _smallest_cells(model, fit) / np.where(is_cell, inflation, 1)
    # A move shifts a crude estimate from the adjusted one by another level's effect over the cell.
    effect = np.abs(found.values[is_level]).max(initial=1e-30)
    shifted = np.diag(found.covariance) * (cells / effect) ** 2
    cells = np.where(is_cell, np.minimum(cells, shifted), cells)
    return [max(float(size), model.options.min_cell) for size in cells]
