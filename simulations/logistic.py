"""Logistic regression for two classes, in NumPy, so that the coordinator needs no torch."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray
from sklearn.linear_model import LogisticRegression

from flower_secure.simulations.dataset import Patients
from flower_secure.simulations.task import Weights

if TYPE_CHECKING:
    from torch import nn


@dataclass(frozen=True)
class Logistic:
    """The `Model` whose weights are those of `torch.nn.Linear(features, 1)`."""

    features: int

    def build(self) -> "nn.Module":
        from torch import nn

        return nn.Linear(self.features, 1)

    def initial_weights(self, seed: int) -> Weights:
        weight = np.random.default_rng(seed).normal(scale=0.01, size=(1, self.features))
        return {"weight": weight.astype(np.float32), "bias": np.zeros(1, np.float32)}

    def logits(self, weights: Weights, features: NDArray[Any]) -> NDArray[Any]:
        return np.asarray(features @ weights["weight"].T + weights["bias"])

    def pooled_weights(self, patients: Patients, seed: int) -> Weights:
        fitted = LogisticRegression().fit(patients.features, patients.labels)
        return {"weight": fitted.coef_, "bias": fitted.intercept_}
