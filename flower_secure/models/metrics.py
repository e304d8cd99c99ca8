"""How well risks rank and match outcomes: from a histogram of patients, or from rows at hand."""

from dataclasses import dataclass
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray
from scipy.special import expit, logit

from flower_secure.errors import AnalysisError
from flower_secure.models.design import Floats, Indices, Sample
from flower_secure.models.families import Logistic, log_likelihood
from flower_secure.models.newton import Derivatives, Ridge

Z = 1.959964


def binned_auc(without: Floats, events: Floats) -> float | None:
    """Give the AUC of patients without and with the event in bins of rising risk, if it has one.

    It is the share of pairs, one of each, in which the event has the higher bin. A tie counts half.
    """
    pairs = without.sum() * events.sum()
    return float(events @ (without.cumsum() - without / 2) / pairs) if pairs else None


def auc(scores: NDArray[Any], labels: NDArray[Any], weights: Floats | float = 1.0) -> float | None:
    """Give the AUC of rows whose labels are 0 or 1, if both are there."""
    bins = np.unique(scores, return_inverse=True)[1]
    without, events = (np.bincount(bins, weights * (labels == side)) for side in (0, 1))
    return binned_auc(without.astype(float), events.astype(float))


@dataclass(frozen=True, eq=False)
class RiskHistogram:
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
        """Return the AUC of both outcomes, and its standard error from sampling and noise."""
        without, events = self.without.sum(), self.events.sum()
        area = binned_auc(self.without, self.events)
        assert area is not None
        # By the delta method: how one patient more in each cell would move it.
        beaten = (self.without.cumsum() - self.without / 2) / without
        beating = 1 - (self.events.cumsum() - self.events / 2) / events
        pulls = np.concatenate([(beating - area) / without, (beaten - area) / events])
        return area, float(pulls**2 @ self._variances()) ** 0.5

    def auc_interval(self) -> tuple[float, float, float]:
        """Return the AUC and its 95% interval, whose inner side is widened near 0 and 1."""
        auc, error = self.auc()
        auc, without, events = min(max(auc, 0.0), 1.0), self.without.sum(), self.events.sum()
        edge = 0.5 / min(without, events)
        inner = min(max(auc, edge + error), 1 - edge - error) if edge + error < 0.5 else 0.5
        half = Z * max(error, edge) / (inner * (1 - inner))
        low = min(auc - Z * error, expit(logit(inner) - half))
        high = max(auc + Z * error, expit(logit(inner) + half))
        # Pairs in one bin count as ties, of which the model may rank more than half rightly.
        tied = self.without.clip(0) @ self.events.clip(0) / (without * events)
        lost = tied * (auc - 0.5) / 3
        return auc, float(max(low + min(lost, 0), 0)), float(min(high + max(lost, 0), 1))

    def slope(self) -> tuple[float, float] | None:
        """Return the slope of the outcome's log odds on the predicted, and its standard error."""
        scores = logit(self.risks.clip(1e-9, 1 - 1e-9))
        if np.count_nonzero(self.sizes > 0) < 2 or np.ptp(scores[self.sizes > 0]) < 1e-3:
            return None
        terms = np.tile(np.column_stack([np.ones(len(scores)), scores - scores.mean()]), (2, 1))
        labels, counts = np.repeat([0.0, 1.0], len(scores)), np.append(self.without, self.events)
        cells = Sample.of(terms, labels, np.arange(len(labels)), weights=counts)

        def derivatives(point: Floats) -> Derivatives:
            found = log_likelihood(Logistic(), cells, point)
            if np.linalg.eigvalsh(found.information)[0] < 1e-6:
                raise AnalysisError("the outcome is separated, or the noise swamps the counts")
            return found

        if (fit := Ridge(np.zeros(2), 1e-6, most_sums=40).solve(derivatives, np.zeros(2))) is None:
            return None
        pulls = terms @ fit.covariance[1] * (labels - expit(terms @ fit.point))
        return float(fit.coefficients[1]), float(pulls**2 @ self._variances()) ** 0.5

    def _variances(self) -> Floats:
        return np.asarray(np.append(self.without, self.events).clip(0) + self.deviation**2)


def group_starts(least: float, sizes: Floats) -> Indices:
    """Join neighbouring bins until each group has at least so many patients."""
    totals, starts, least = np.append(0, sizes.cumsum()), [0], least - 1e-3  # Sums are rounded.
    while True:
        end = int(np.searchsorted(totals, totals[starts[-1]] + least))
        if end >= len(sizes) or totals[-1] - totals[end] < least:
            return np.array(starts)
        starts.append(end)
