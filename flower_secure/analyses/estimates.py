"""A model's coefficients, with their intervals, as a paper prints them."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass
from typing import Any, Self

import numpy as np
from scipy.special import ndtr, ndtri, stdtr, stdtrit

from flower_secure.models.design import INTERCEPT
from flower_secure.report.findings import Forest, Listing

SWAMPED = (
    "the noise swamps the information. Use fewer covariates or analyses, or a larger ε. A rare or "
    "empty level, collinear covariates or separation can also be the cause."
)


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
    terms: Sequence[Estimate], measure: str, is_ratio: bool, name: str = "", note: str = ""
) -> tuple[Listing, Forest]:
    """Lay out the terms but the intercept. `measure` is a name such as "Odds ratio"."""
    shown = [term for term in terms if term.term != INTERCEPT]
    figures = np.array([(term.estimate, term.low, term.high) for term in shown]).reshape(-1, 3)
    figures = np.exp(figures.clip(-700, 700)) if is_ratio else figures
    rows: list[Any] = [
        (term.term, *values) for term, values in zip(shown, figures.tolist(), strict=True)
    ]
    texts = [
        (label, *(_show(value, is_ratio) for value in values), show_p(term.p))
        if not term.is_withheld
        else (label, "no estimate", "", "", "")
        for term, (label, *values) in zip(shown, rows, strict=True)
    ]
    rows = [row for row, term in zip(rows, shown, strict=True) if not term.is_withheld]
    header = ("Term", measure, "95% interval from", "to", "p")
    title = f"{measure}s"
    return Listing(name, title, header, texts, note), Forest(title, measure, rows, is_ratio)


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


def _show(value: float, is_ratio: bool) -> str:
    """A ratio per unit of a wide column differs from 1 only in its later digits."""
    if is_ratio and 0 < abs(value - 1) < 0.1:
        return f"{value:.{min(8, 1 - int(np.floor(np.log10(abs(value - 1)))))}f}"
    return f"{value:#.3g}".rstrip(".") if abs(value) < 1000 else f"{value:.3g}"
