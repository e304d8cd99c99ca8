"""A model's coefficients, with their intervals, as a paper prints them."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass
from typing import Any, Self

import numpy as np
from scipy.special import ndtr, ndtri, stdtr, stdtrit

from flower_secure.models.design import INTERCEPT
from flower_secure.report.findings import INTERVAL, Forest, Listing, show_intervals

SWAMPED = (
    "the noise swamps the information. Use fewer covariates or analyses, or a larger ε. A rare or "
    "empty level, collinear covariates or separation can also be the cause."
)
# The logarithm of a ratio under which two decimals show next to nothing.
_FAINTEST = 0.02


@dataclass(frozen=True)
class Estimate:
    """An estimate per unit of its column, on the log scale for a ratio, with its 95% interval."""

    term: str
    estimate: float
    se: float
    low: float
    high: float
    p: float

    @classmethod
    def wald(cls, term: str, estimate: float, se: float, freedom: float | None = None) -> Self:
        """Use the normal distribution, or Student's with these degrees of freedom."""
        score = -abs(estimate / se)
        half = se * (ndtri(0.975) if freedom is None else stdtrit(freedom, 0.975))
        p = 2 * (ndtr(score) if freedom is None else stdtr(freedom, score))
        return cls(term, *map(float, (estimate, se, estimate - half, estimate + half, p)))

    @classmethod
    def withheld(cls, term: str) -> Self:
        """Stand for a term that has no estimate. Its figures are NaN."""
        return cls(term, *[math.nan] * 5)

    @property
    def is_withheld(self) -> bool:
        """Whether it has no estimate."""
        return math.isnan(self.estimate)

    def as_data(self) -> dict[str, Any]:
        """Give its entry in results.json, with None for what is withheld."""
        fields = asdict(self)
        return dict.fromkeys(fields) | {"term": self.term} if self.is_withheld else fields


def show_p(p: float) -> str:
    """Write a p-value."""
    return "<0.001" if p < 0.001 else f"{p:.3f}"


def show_terms(
    terms: Sequence[Estimate],
    measure: str,
    is_ratio: bool,
    name: str = "",
    note: str = "",
    *,
    per: Mapping[str, float | None] | None = None,
    order: Sequence[str] = (),
    beside: Mapping[str, Mapping[str, str]] | None = None,
    crude: Sequence[Estimate] = (),
) -> tuple[Listing, Forest]:
    """Lay out the terms but the intercept. `measure` is a name such as "Odds ratio".

    Parameters
    ----------
    per
        By term, how many units its printed estimate is for. With None, enough to read it.
    order
        That of the rows, if `beside` has reference levels.
    beside
        Further columns of text, by header and term. A term with no estimate is a reference level.
    crude
        Each term's estimate without the other covariates.
    """
    beside = beside or {}
    adjusted = {term.term: term for term in terms if term.term != INTERCEPT}
    units = {key: _units(term, per or {}, is_ratio) for key, term in adjusted.items()}
    labels = {key: key if n == 1 else f"{key} (per {n:,.10g})" for key, n in units.items()}

    def figures(fit: Sequence[Estimate]) -> dict[str, list[float]]:
        shown = [term for term in fit if term.term in units and not term.is_withheld]
        ends = {t.term: np.multiply((t.estimate, t.low, t.high), units[t.term]) for t in shown}
        return {k: (np.exp(v.clip(-700, 700)) if is_ratio else v).tolist() for k, v in ends.items()}

    listed = {*adjusted}.union(*beside.values())
    keys = [key for key in order or adjusted if key in listed]
    columns = [("Term", [labels.get(key, key) for key in keys])]
    columns += [(header, [texts.get(key, "") for key in keys]) for header, texts in beside.items()]
    lower = measure[:1].lower() + measure[1:]
    fits = {f"Crude {lower}": crude, f"Adjusted {lower}": terms} if crude else {measure: terms}
    for header, fit in fits.items():
        cells: dict[str, Sequence[str]] = dict.fromkeys(keys, ("Reference", "", ""))
        cells |= dict.fromkeys(adjusted, ("", "", ""))
        cells |= {term.term: ("no estimate", "", "") for term in fit}
        known = figures(fit)
        cells |= dict(zip(known, show_intervals([*known.values()], is_ratio), strict=True))
        for place, title in enumerate((header, *INTERVAL)):
            columns.append((title, [cells[key][place] for key in keys]))
    tests = {key: show_p(term.p) for key, term in adjusted.items() if not term.is_withheld}
    columns.append(("p", [tests.get(key, "") for key in keys]))
    headers, texts = zip(*columns, strict=True)
    rows: list[Any] = [(labels[key], *values) for key, values in figures(terms).items()]
    title = f"{measure}s"
    listing = Listing(name, title, headers, list(zip(*texts, strict=True)), note)
    return listing, Forest(title, measure, rows, is_ratio)


def forecast_terms(
    exact: Sequence[Mapping[str, Any]],
    trials: Sequence[Sequence[Mapping[str, Any]]],
    subject: str = "the estimates",
) -> list[str]:
    """Say what the noise does to the terms, given as data: the pooled fit's, and each trial's."""
    pooled = {term["term"]: term for term in exact if term["term"] != INTERCEPT}
    tried = [term for trial in trials for term in trial if term["term"] in pooled]
    widths = [term["se"] / pooled[term["term"]]["se"] for term in tried if term["se"]]
    lines = []
    if widths:
        lines.append(
            f"{subject}' intervals will be about {np.median(widths):.1f} times as wide as "
            "without noise"
        )
    if lost := dict.fromkeys(repr(term["term"]) for term in tried if not term["se"]):
        lines.append(f"the noise may leave no estimate for {', '.join(lost)}")
    if clear := {name for name, term in pooled.items() if term["p"] < 0.05}:
        kept = [bool(t["se"]) and t["p"] < 0.05 for t in tried if t["term"] in clear]
        lines.append(
            f"p is under 0.05 for {len(clear)} of {len(pooled)} terms without noise, and will be "
            f"for about {np.mean(kept) * len(clear):.0f} of those"
        )
        if np.mean(kept) <= 0.2:
            lines.append(f"warning: {subject} will be little or no better than chance")
    return lines


def _units(term: Estimate, per: Mapping[str, float | None], is_ratio: bool) -> float:
    """Give the units that a term is printed for. A ratio too near 1 to read gets a power of ten."""
    if given := per.get(term.term, 1):
        return given
    reach = max(abs(term.low), abs(term.high))
    is_faint = is_ratio and 0 < reach < _FAINTEST
    return 10.0 ** math.ceil(math.log10(_FAINTEST / reach)) if is_faint else 1
