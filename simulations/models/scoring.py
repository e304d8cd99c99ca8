"""How well a model does on the test rows, for two classes or more."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray
from scipy.special import expit, softmax


@dataclass(frozen=True)
class Score:
    """With more than two classes there is no risk, and `auc` is the mean of one against rest."""

    auc: float
    accuracy: float
    mean_risk: float | None = None
    prevalence: float | None = None


def score(logits: NDArray[Any], labels: NDArray[Any]) -> Score:
    """The labels must hold two classes or more. Classes that they lack are left out of the AUC."""
    logits = logits.astype(np.float64)
    if logits.shape[1] == 1:
        margins = logits[:, 0]
        return Score(
            auc=_auc(labels == 1, margins),
            accuracy=float(np.mean((margins > 0) == labels)),
            mean_risk=float(expit(margins).mean()),
            prevalence=float(labels.mean()),
        )
    chances = softmax(logits, axis=1)
    aucs = [_auc(labels == label, chances[:, int(label)]) for label in np.unique(labels)]
    return Score(float(np.mean(aucs)), float(np.mean(logits.argmax(axis=1) == labels)))


def _auc(is_case: NDArray[np.bool_], scores: NDArray[Any]) -> float:
    """scikit-learn's would hold the first round up for a second, to be loaded."""
    others, cases = np.sort(scores[~is_case]), scores[is_case]
    below = np.searchsorted(others, cases, "left") + np.searchsorted(others, cases, "right")
    return float(below.mean() / 2 / len(others))
