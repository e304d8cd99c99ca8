"""How well a model does on the test rows, for two classes or more."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray
from scipy.special import expit, softmax
from sklearn.metrics import roc_auc_score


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
            auc=float(roc_auc_score(labels, margins)),
            accuracy=float(np.mean((margins > 0) == labels)),
            mean_risk=float(expit(margins).mean()),
            prevalence=float(labels.mean()),
        )
    chances = softmax(logits, axis=1)
    aucs = [roc_auc_score(labels == label, chances[:, int(label)]) for label in np.unique(labels)]
    return Score(float(np.mean(aucs)), float(np.mean(logits.argmax(axis=1) == labels)))
