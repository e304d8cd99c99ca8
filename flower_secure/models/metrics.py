"""How well risks rank and match outcomes: from a histogram of patients, or from rows at hand."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, Self

import numpy as np
from numpy.typing import NDArray
from scipy.special import expit, logit

from flower_secure.errors import AnalysisError
from flower_secure.models.design import Floats, Indices, Sample
from flower_secure.models.families import Logistic, log_likelihood
from flower_secure.models.newton import Derivatives, Ridge

Z = 1.959964
# Beside the 1 that counts them, a patient adds up to this for where their risk lies in its bin.
_POSITION = 0.3
# How far a bin's mean risk may lie from the usual one, in half widths of the bin.
_POSITION_SPREAD = 0.2
# The delta method needs totals well above their noise, and bins that tell most pairs apart.
_LEAST_DEVIATIONS, _MOST_TIED = 3, 0.5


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
    variances: Floats | None = None
    """Those of `without` and then of `events`, if they are weighted counts."""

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

    def brier(self) -> tuple[float, float]:
        """Return the mean of (outcome − risk)², and its standard error."""
        losses, size = np.append(self.risks, 1 - self.risks) ** 2, self.sizes.sum()
        score = losses @ np.append(self.without, self.events) / size
        return float(score), float((losses - score) ** 2 @ self._variances()) ** 0.5 / size

    def _variances(self) -> Floats:
        if self.variances is not None:
            return self.variances
        return np.asarray(np.append(self.without, self.events).clip(0) + self.deviation**2)


def auc_of_cells(cells: Sequence[float]) -> dict[str, float]:
    """Give the AUC and its 95% interval, from counts without and with the event and their variance.

    Give nothing if the noise could hide either outcome, or if most pairs lie in one bin.
    """
    (without, events), deviation = np.reshape(cells[:-1], (2, -1)), max(cells[-1], 0) ** 0.5
    if min(without.sum(), events.sum()) < max(
        1, _LEAST_DEVIATIONS * deviation * len(events) ** 0.5
    ):
        return {}
    if without @ events > _MOST_TIED * without.sum() * events.sum():
        return {}
    found = RiskHistogram(without, events, np.zeros(len(events)), deviation).auc_interval()
    return dict(zip(("auc", "auc-low", "auc-high"), map(float, found), strict=True))


@dataclass(frozen=True, eq=False)
class TimedHistogram:
    """A line for each bin of rising risk, with the variance of the noise in each of its counts.

    A line has the events in each of T times, and then the patients who were followed through 0 to
    T times without one. Standard errors are by the delta method.
    """

    counts: Floats
    noises: Floats
    risks: Floats

    @property
    def times(self) -> int:
        """T."""
        return int(self.counts.shape[1]) // 2

    @property
    def sizes(self) -> Floats:
        """The patients in each bin."""
        return np.asarray(self.counts.sum(axis=1))

    def counted(self) -> RiskHistogram:
        """Count the events that were seen, and all other patients."""
        events = self.counts[:, : self.times].sum(axis=1)
        return RiskHistogram(self.sizes - events, events, self.risks)

    def merged(self, starts: Indices) -> Self:
        """Join the bins from each start to the next."""
        counts, noises = (np.add.reduceat(each, starts) for each in (self.counts, self.noises))
        return type(self)(counts, noises, self.counted().merged(starts).risks)

    def weighed(self) -> RiskHistogram:
        """Weigh those whose outcome at the end is known by 1 / their chance of being uncensored."""
        line = self.counts.sum(axis=0)
        at_risk, survival = _kaplan_meier(line)
        weights = np.zeros((2, len(line)))
        weights[0, -1] = line.sum() * survival[-1] / line[-1]
        weights[1, : self.times] = line.sum() * survival[:-1] / at_risk
        without, events = weights @ self.counts.T
        variances = (weights**2 @ self._variances.T).ravel()
        return RiskHistogram(without, events, self.risks, variances=variances)

    def risk(self, start: int, end: int | None) -> tuple[float, float]:
        """Return the risk of an event by the end in some bins, and its standard error."""
        risk, pulls = _risk_and_pulls(self.counts[start:end].sum(axis=0))
        return risk, float(pulls**2 @ self._variances[start:end].sum(axis=0)) ** 0.5

    def net_benefit(self, start: int, threshold: float) -> tuple[float, float]:
        """Return that of treating from a bin on, share × (risk − t) / (1 − t), and its error."""
        risk, own = _risk_and_pulls(line := self.counts[start:].sum(axis=0))
        size, gain = self.sizes.sum(), (risk - threshold) / (1 - threshold)
        benefit = gain * line.sum() / size
        pulls = np.full(self.counts.shape, -benefit)
        pulls[start:] += gain + line.sum() * own / (1 - threshold)
        return float(benefit), float((pulls**2 * self._variances).sum()) ** 0.5 / size

    def concordance(self, ties: Floats) -> tuple[float, float, float]:
        """Return Harrell's C, how often the first of a pair to fail ranks higher, and its interval.

        Two events in one time are left out as far as it has `ties`. Otherwise either may be first.
        """
        times, bins = np.arange(self.times), np.arange(len(self.risks))
        later = (times[:, None] < times) + np.diag(1 - ties) / 2
        outlast = np.hstack([later, times[:, None] < np.arange(self.times + 1)])
        events = self.counts[:, : self.times]

        def pairs(ranks: Floats) -> Floats:
            """Give each cell's pairs. Half their sum over the patients is the pairs in all."""
            own = ranks.T @ events @ outlast
            own[:, : self.times] += ranks @ self.counts @ outlast.T
            return np.asarray(own)

        above = (np.sign(bins[:, None] - bins) + 1) / 2
        right, every = pairs(above), pairs(np.ones_like(above))
        total = max((every * self.counts).sum(), 1e-9)
        share = (right * self.counts).sum() / total
        pulls = 2 * (right - share * every) / total
        half = Z * (pulls**2 * self._variances).sum() ** 0.5
        # As for the AUC, the model may rank more than half of the pairs in one bin rightly.
        lost = (pairs(np.eye(len(bins))) * self.counts).sum() / total * (share - 0.5) / 3
        ends = np.clip([share, share - half + min(lost, 0), share + half + max(lost, 0)], 0, 1)
        return float(ends[0]), float(ends[1]), float(ends[2])

    @property
    def _variances(self) -> Floats:
        return np.asarray(self.counts.clip(0) + self.noises)


def _kaplan_meier(line: Floats) -> tuple[Floats, Floats]:
    """Give the patients at risk in each time of a line, and the survival after 0 to T times."""
    events, followed = np.split(line, [len(line) // 2])
    at_risk = np.maximum((events + followed[1:])[::-1].cumsum()[::-1], np.abs(events)).clip(0.5)
    return at_risk, np.append(1, np.cumprod(1 - events / at_risk))


def _risk_and_pulls(line: Floats) -> tuple[float, Floats]:
    """Give 1 − survival at the end, and how one patient more in each cell would move it."""
    (at_risk, survival), events = _kaplan_meier(line), line[: len(line) // 2]
    # The survival through all times but one, which stays defined where that one leaves nobody.
    others = survival[:-1] * np.append(np.cumprod((1 - events / at_risk)[::-1])[-2::-1], 1)
    surviving = -np.append(0, np.cumsum(others * events / at_risk**2))
    return float(1 - survival[-1]), np.append(surviving[1:] + others / at_risk, surviving)


@dataclass(frozen=True, eq=False)
class RiskBins:
    """Bins between inner `edges`. A sum counts each patient, and adds where in the bin they lie."""

    edges: Floats
    bound: ClassVar[float] = (1 + _POSITION**2) ** 0.5

    @property
    def halves(self) -> Floats:
        """Half of each bin's width."""
        return np.diff(self.edges, prepend=0, append=1) / 2

    def place(self, risks: Floats) -> tuple[Indices, Floats]:
        """Give each risk's bin, and what it adds for its position there."""
        bins, middles = np.searchsorted(self.edges, risks), np.append(0, self.edges) + self.halves
        return bins, _POSITION * (risks - middles[bins]) / self.halves[bins]

    def mean_risks(self, sizes: Floats, positions: Floats, noise: float, usual: Floats) -> Floats:
        """Give each bin's mean risk, drawn towards the `usual` one as far as noise hides it."""
        mass = _POSITION * sizes.clip(1e-9)
        trust = 1 / (1 + (noise / mass / _POSITION_SPREAD) ** 2)
        found = np.append(0, self.edges) + self.halves * (1 + (positions / mass).clip(-1, 1))
        return np.asarray(trust * found + (1 - trust) * usual)


def group_starts(least: float, sizes: Floats) -> Indices:
    """Join neighbouring bins until each group has at least so many patients."""
    totals, starts, least = np.append(0, sizes.cumsum()), [0], least - 1e-3  # Sums are rounded.
    while True:
        end = int(np.searchsorted(totals, totals[starts[-1]] + least))
        if end >= len(sizes) or totals[-1] - totals[end] < least:
            return np.array(starts)
        starts.append(end)
