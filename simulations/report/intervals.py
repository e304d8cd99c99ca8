"""Bootstrap intervals for AUCs, and for differences between models on the same rows."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray
from scipy.special import softmax

CONFIDENCE = 0.95
RESAMPLES = 500


@dataclass(frozen=True)
class Estimate:
    """A figure with its percentile interval."""

    value: float
    low: float
    high: float

    def side_of(self, mark: float) -> int:
        """1 or -1 if the whole interval is above or below the mark, and otherwise 0."""
        return (self.low > mark) - (self.high < mark)


def estimate(draws: NDArray[np.float64]) -> Estimate:
    """Summarise a row of `resample_aucs`, or the difference of two rows."""
    tail = (1 - CONFIDENCE) / 2
    low, high = np.nanquantile(draws, [tail, 1 - tail])
    return Estimate(float(draws[0]), float(low), float(high))


def resample_aucs(
    logits: Sequence[NDArray[Any]], labels: NDArray[Any], ids: NDArray[Any] | None = None
) -> NDArray[np.float64]:
    """Give a row for each model: its AUC as `scoring` defines it, then that of each resample.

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
            if aucs := [auc for each in classes if (auc := _auc(each, counts)) is not None]:
                draws[model, draw] = sum(aucs) / len(aucs)
        drawn = np.bincount(rng.integers(patients, size=patients), minlength=patients)
        counts = drawn[owners].astype(np.float64)
    return draws


def _rankings(logits: NDArray[Any], labels: NDArray[Any]) -> list[NDArray[np.intp]]:
    """Sort once for all resamples: twice a row's rank, plus 1 if it is of the class."""
    logits = logits.astype(np.float64)
    if logits.shape[1] == 1:
        scores = {1: logits[:, 0]}
    else:
        chances = softmax(logits, axis=1)
        scores = {int(label): chances[:, int(label)] for label in np.unique(labels)}
    return [
        2 * np.unique(values, return_inverse=True)[1] + (labels == label)
        for label, values in scores.items()
    ]


def _auc(ranking: NDArray[np.intp], counts: NDArray[np.float64]) -> float | None:
    negatives, positives = np.bincount(ranking, counts, 2 * len(ranking)).reshape(-1, 2).T
    pairs = negatives.sum() * positives.sum()
    ordered = (positives * (negatives.cumsum() - negatives / 2)).sum()
    return float(ordered / pairs) if pairs else None
