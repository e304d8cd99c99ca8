"""ROC, calibration and confusion matrix. Curves are coarse, so that no point is one patient."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray
from scipy.special import expit, softmax
from sklearn.calibration import calibration_curve
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import confusion_matrix, roc_curve

FALSE_POSITIVE_RATES = np.linspace(0, 1, 51)
MOST_BINS, ROWS_IN_A_BIN = 10, 30


@dataclass(frozen=True, eq=False)
class Quality:
    """One model on the test rows.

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
