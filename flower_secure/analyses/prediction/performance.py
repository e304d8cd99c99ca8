"""How well risks rank and match outcomes: from a histogram of patients, or from rows at hand."""

from dataclasses import dataclass
from typing import Any, Self

import numpy as np
from scipy.special import expit, logit

from flower_secure.analyses.prediction.newton import Newton, bends, losses_and_errors
from flower_secure.sums.bounded.rows import Floats, Indices

Z = 1.959964
_OWN_GROUPS, _ROUNDING = 10, 1e-3


@dataclass(frozen=True, eq=False)
class Histogram:
    """Patients without and with the event in bins of rising risk, and each bin's mean risk.

    `deviation` is the noise in each count. Counts below 0 are kept, since dropping them biases.
    """

    without: Floats
    events: Floats
    risks: Floats
    deviation: float = 0.0

    @classmethod
    def of_rows(cls, logits: Floats, labels: Floats, weights: Floats) -> Self:
        """Give each distinct risk a bin."""
        scores, bins = np.unique(logits, return_inverse=True)
        without, events = (np.bincount(bins, weights * side) for side in (1 - labels, labels))
        return cls(without.astype(float), events.astype(float), expit(scores))

    @property
    def sizes(self) -> Floats:
        """The patients in each bin."""
        return self.without + self.events

    def merged(self, starts: Indices) -> Self:
        """Join the bins from each start to the next."""
        mass = self.sizes.clip(1e-9)
        parts = (self.without, self.events, self.risks * mass, mass)
        without, events, risks, mass = (np.add.reduceat(part, starts) for part in parts)
        return type(self)(without, events, risks / mass)

    def auc(self) -> tuple[float, float]:
        """Return the AUC, with ties as half, and its standard error from sampling and noise."""
        without, events = self.without.sum(), self.events.sum()
        beaten = (self.without.cumsum() - self.without / 2) / without
        beating = 1 - (self.events.cumsum() - self.events / 2) / events
        auc = float(self.events @ beaten / events)
        pulls = np.concatenate([(beating - auc) / without, (beaten - auc) / events])
        return auc, float(pulls**2 @ np.concatenate(self._variances())) ** 0.5

    def slope(self) -> tuple[float, float] | None:
        """Return the slope of the outcome's log odds on the predicted, and its standard error."""
        scores = logit(self.risks.clip(1e-9, 1 - 1e-9))
        if np.count_nonzero(self.sizes > 0) < 2 or np.ptp(scores[self.sizes > 0]) < 1e-3:
            return None
        terms = np.column_stack([np.ones(len(scores)), scores - scores.mean()])
        newton = Newton(np.zeros(2), np.zeros(2), 1e-6)
        for _ in range(40):
            logits = terms @ newton.weights
            losses, errors = losses_and_errors(logits, np.zeros(len(logits)))
            hessian = (terms.T * self.sizes * bends(logits)) @ terms
            if np.linalg.eigvalsh(hessian)[0] < 1e-6:
                return None
            gradient = (self.events + self.sizes * errors) @ terms
            if newton.advance(float(self.sizes @ losses - self.events @ logits), gradient, hessian):
                without, events = self._variances()
                scatter = without * errors**2 + events * (1 + errors) ** 2
                pulls = np.linalg.solve(hessian, terms.T)[1]
                return float(newton.weights[1]), float(pulls**2 @ scatter) ** 0.5
        return None

    def _variances(self) -> tuple[Floats, Floats]:
        return self.without.clip(0) + self.deviation**2, self.events.clip(0) + self.deviation**2


def group_starts(least: float, sizes: Floats) -> Indices:
    """Join neighbouring bins until each group has at least so many patients."""
    totals, starts = np.append(0, sizes.cumsum()), [0]
    while True:
        end = int(np.searchsorted(totals, totals[starts[-1]] + least - _ROUNDING))
        if end >= len(sizes) or totals[-1] - totals[end] < least - _ROUNDING:
            return np.array(starts)
        starts.append(end)


def printable_starts(least: int, histogram: Histogram) -> Indices:
    """Join neighbouring bins until each group has none, or at least so many, of each outcome."""
    cells, starts = np.column_stack([histogram.without, histogram.events]), [0]
    for end in range(1, len(cells)):
        sides = np.array([cells[starts[-1] : end].sum(axis=0), cells[end:].sum(axis=0)])
        if ((sides == 0) | (sides >= least - _ROUNDING)).all():
            starts.append(end)
    return np.array(starts)


def auc_of_rows(logits: Floats, labels: Floats, weights: Floats) -> float | None:
    """Return the AUC, if both classes are there."""
    if not weights @ labels > 0 < weights @ (1 - labels):
        return None
    return Histogram.of_rows(logits, labels, weights).auc()[0]


def figures_of_rows(logits: Floats, labels: Floats, weights: Floats) -> dict[str, Any]:
    """Describe a model on rows at hand. A figure that they cannot give is None."""
    patients = float(weights.sum())
    figures: dict[str, Any] = {"n": round(patients), "events": round(float(weights @ labels))}
    figures |= dict.fromkeys(("auc", "calibration_slope", "mean_risk", "observed"))
    if not patients:
        return figures | {"calibration": []}
    histogram = Histogram.of_rows(logits, labels, weights)
    if histogram.events.any() and histogram.without.any():
        slope = histogram.slope()
        figures |= {"auc": histogram.auc()[0], "calibration_slope": slope and slope[0]}
    groups = histogram.merged(group_starts(patients // _OWN_GROUPS or 1, histogram.sizes))
    return figures | {
        "mean_risk": float(weights @ expit(logits)) / patients,
        "observed": float(weights @ labels) / patients,
        "calibration": [
            {"n": round(size), "predicted": float(risk), "observed": float(events / size)}
            for size, risk, events in zip(groups.sizes, groups.risks, groups.events, strict=True)
        ],
    }
