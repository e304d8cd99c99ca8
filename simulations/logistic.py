"""The model as the coordinator sees it: logistic regression in NumPy, so it needs no torch."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray
from scipy.special import expit
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import roc_auc_score

from flower_secure.simulations.dataset import Patients

# The state dict of torch.nn.Linear(features, 1).
Weights = Mapping[str, NDArray[Any]]


@dataclass(frozen=True)
class Score:
    auc: float
    mean_risk: float


def initial_weights(features: int, seed: int) -> Weights:
    weight = np.random.default_rng(seed).normal(scale=0.01, size=(1, features))
    return {"weight": weight.astype(np.float32), "bias": np.zeros(1, np.float32)}


def pooled_weights(patients: Patients) -> Weights:
    """Fit to convergence on all rows at once, with no privacy: the mark to compare with."""
    fitted = LogisticRegression().fit(patients.features, patients.labels)
    return {"weight": fitted.coef_, "bias": fitted.intercept_}


def score(weights: Weights, patients: Patients) -> Score:
    risks = expit(patients.features @ weights["weight"][0] + weights["bias"][0])
    return Score(float(roc_auc_score(patients.labels, risks)), float(risks.mean()))
