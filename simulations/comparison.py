"""The run's model beside its baselines on the same test rows: AUCs with intervals, and curves."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray
from scipy.special import expit, softmax
from sklearn.calibration import calibration_curve
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import confusion_matrix, roc_curve

from flower_secure.models.metrics import binned_auc
from flower_secure.simulations.baselines import Baselines
from flower_secure.tables.patients import Patients, pool
from flower_secure.training.problem import Problem, Weights, class_scores

CONFIDENCE = 0.95
RESAMPLES = 500

# With fewer rows in its second largest class, a site's own interval would say nothing.
LEAST_ROWS_IN_A_CLASS = 5

FALSE_POSITIVE_RATES = np.linspace(0, 1, 51)
MOST_BINS, ROWS_IN_A_BIN = 10, 30


@dataclass(frozen=True)
class Resampled:
    """A figure with its percentile interval."""

    value: float
    low: float
    high: float

    def side_of(self, mark: float) -> int:
        """1 or -1 if the whole interval is above or below the mark, and otherwise 0."""
        return (self.low > mark) - (self.high < mark)


def estimate(draws: NDArray[np.float64]) -> Resampled:
    """Summarise a row of `resample_aucs`, or the difference of two rows."""
    tail = (1 - CONFIDENCE) / 2
    low, high = np.nanquantile(draws, [tail, 1 - tail])
    return Resampled(float(draws[0]), float(low), float(high))


def resample_aucs(
    logits: Sequence[NDArray[Any]], labels: NDArray[Any], ids: NDArray[Any] | None = None
) -> NDArray[np.float64]:
    """Give a row for each model: its AUC as `score` defines it, then that of each resample.

    All models meet the same resamples, so differences are paired. A patient's rows are drawn
    together. A resample with one class gives NaN.
    """
    owners = np.arange(len(labels)) if ids is None else np.unique(ids, return_inverse=True)[1]
    patients = int(owners.max()) + 1
    rankings = [_rankings(each, labels) for each in logits]
    rng, counts = np.random.default_rng(0), np.ones(len(labels))
    draws = np.full((len(logits), 1 + RESAMPLES), np.nan)
    for draw in range(1 + RESAMPLES):
        for model, classes in enumerate(rankings):
            bins = (np.bincount(each, counts, 2 * len(each)).reshape(-1, 2) for each in classes)
            if aucs := [auc for each in bins if (auc := binned_auc(*each.T)) is not None]:
                draws[model, draw] = sum(aucs) / len(aucs)
        drawn = np.bincount(rng.integers(patients, size=patients), minlength=patients)
        counts = drawn[owners].astype(np.float64)
    return draws


def _rankings(logits: NDArray[Any], labels: NDArray[Any]) -> list[NDArray[np.intp]]:
    """Sort once for all resamples: twice a row's rank, plus 1 if it is of the class."""
    return [
        2 * np.unique(values, return_inverse=True)[1] + (labels == label)
        for label, values in class_scores(logits, labels).items()
    ]


@dataclass(frozen=True)
class Rival:
    """A baseline's AUC, and the paired `gain` of the run's model over it."""

    auc: Resampled
    gain: Resampled


@dataclass(frozen=True)
class SiteAlone:
    """A site's own model on all test rows, and on the site's own if there are enough.

    `share` is the site's of all patients, and `private` its model at the run's ε.
    """

    name: str
    rows: int
    overall: Rival
    at_home: Rival | None
    share: float
    private: Rival | None = None


@dataclass(frozen=True)
class Comparison:
    auc: Resampled
    pooled: Rival | None
    fedavg: Rival | None
    sites: Sequence[SiteAlone]
    left_out: Sequence[str]
    training_rows: int
    test_rows: int
    all_sites: int


def compare(problem: Problem, weights: Weights, baselines: Baselines) -> Comparison:
    others = [baselines.pooled, baselines.fedavg, *baselines.alone.values()]
    others += baselines.private_alone.values()
    auc, rivals = _race(problem, _test_rows(problem), weights, [each for each in others if each])
    pooled = None if baselines.pooled is None else rivals.pop(0)
    fedavg = None if baselines.fedavg is None else rivals.pop(0)
    private = dict(zip(baselines.private_alone, rivals[len(baselines.alone) :], strict=True))
    patients = [site.count_patients() for site in problem.sites]
    sites = [
        SiteAlone(
            problem.names[place] if problem.names else f"site {place + 1}",
            len(problem.sites[place]),
            overall,
            _at_home(problem, place, weights, own),
            patients[place] / sum(patients),
            private.get(place),
        )
        for (place, own), overall in zip(baselines.alone.items(), rivals, strict=False)
    ]
    rows = sum(map(len, problem.sites))
    return Comparison(
        auc, pooled, fedavg, sites, baselines.left_out, rows, len(problem.test), len(patients)
    )


def _test_rows(problem: Problem) -> Patients:
    """Give the test rows their patients back, whose ids mean something only within a site."""
    parts = enumerate(problem.site_tests)
    ids = [np.char.add(f"{place}:", part.ids) for place, part in parts if part.ids is not None]
    if not ids or len(ids) < len(problem.site_tests):
        return problem.test
    return replace(pool(problem.site_tests), ids=np.concatenate(ids))


def _at_home(problem: Problem, place: int, weights: Weights, own: Weights) -> Rival | None:
    if not problem.site_tests:
        return None
    test = problem.site_tests[place]
    if (np.unique(test.labels, return_counts=True)[1] >= LEAST_ROWS_IN_A_CLASS).sum() < 2:
        return None
    return _race(problem, test, weights, [own])[1][0]


def _race(
    problem: Problem, test: Patients, weights: Weights, others: Sequence[Weights]
) -> tuple[Resampled, list[Rival]]:
    logits = [problem.model.logits(each, test.features) for each in (weights, *others)]
    ours, *theirs = resample_aucs(logits, test.labels, test.ids)
    return estimate(ours), [Rival(estimate(each), estimate(ours - each)) for each in theirs]


@dataclass(frozen=True, eq=False)
class Quality:
    """One model's ROC, calibration and confusion matrix, so coarse that no point is one patient.

    Attributes
    ----------
    true_positive_rates
        At each of `FALSE_POSITIVE_RATES`. With more than two classes, the mean of one against rest.
    predicted, observed
        By bin: the risk and the outcome, or the likeliest class's chance and how often it is right.
    confusion
        Counts, with a row for each true class.
    threshold
        The risk above which a row is called positive. None with more than two classes.
    slope
        That of a logistic fit of the outcome on the logit. None with more classes, or equal logits.
    """

    true_positive_rates: NDArray[Any]
    predicted: NDArray[Any]
    observed: NDArray[Any]
    confusion: list[list[int]]
    threshold: float | None
    slope: float | None


def assess(logits: NDArray[Any], labels: NDArray[Any]) -> Quality:
    logits, labels = logits.astype(np.float64), labels.astype(np.intp)
    if logits.shape[1] == 1:
        # A cut at one half would flag almost nobody for a rare outcome.
        threshold = float(labels.mean())
        chance, happened = expit(logits[:, 0]), labels
        called, curves = chance > threshold, [_roc(labels, logits[:, 0])]
    else:
        threshold, chances = None, softmax(logits, axis=1)
        called, chance = chances.argmax(axis=1), chances.max(axis=1)
        happened = called == labels
        curves = [_roc(labels == label, chances[:, label]) for label in np.unique(labels)]
    bins = int(np.clip(len(labels) // ROWS_IN_A_BIN, 1, MOST_BINS))
    observed, predicted = calibration_curve(
        happened.astype(np.intp), chance, pos_label=1, n_bins=bins, strategy="quantile"
    )
    classes = np.arange(max(2, logits.shape[1]))
    confusion = confusion_matrix(labels, called.astype(np.intp), labels=classes)
    return Quality(
        np.mean(curves, axis=0),
        predicted,
        observed,
        confusion.tolist(),
        threshold,
        _slope(logits, labels),
    )


def _slope(logits: NDArray[Any], labels: NDArray[Any]) -> float | None:
    if logits.shape[1] > 1 or not (spread := logits.std()):
        return None
    return float(LogisticRegression(C=1e6).fit(logits / spread, labels).coef_[0, 0] / spread)


def _roc(positive: NDArray[Any], scores: NDArray[Any]) -> NDArray[Any]:
    false_rates, true_rates, _ = roc_curve(positive, scores)
    return np.asarray(np.interp(FALSE_POSITIVE_RATES, false_rates, true_rates))
