"""Logistic regression, in NumPy, so that the coordinator needs no torch."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from flower_secure.simulations.models.problem import Weights
from flower_secure.tables.patients import Patients

if TYPE_CHECKING:
    from torch import nn

# The logit of a class that no training row has.
_NEVER = -30.0


@dataclass(frozen=True)
class Logistic:
    """The `Model` whose weights are those of `torch.nn.Linear(features, outputs)`."""

    features: int
    outputs: int = 1

    def build(self) -> "nn.Module":
        from torch import nn

        return nn.Linear(self.features, self.outputs)

    def initial_weights(self, seed: int) -> Weights:
        weight = np.random.default_rng(seed).normal(scale=0.01, size=(self.outputs, self.features))
        return {"weight": weight.astype(np.float32), "bias": np.zeros(self.outputs, np.float32)}

    def logits(self, weights: Weights, features: NDArray[Any]) -> NDArray[Any]:
        return np.asarray(features @ weights["weight"].T + weights["bias"])

    def pooled_weights(self, patients: Patients, seed: int) -> Weights:
        # Loading it takes a second, which no site and no round should wait for.
        from sklearn.linear_model import LogisticRegression

        fitted = LogisticRegression(max_iter=1000).fit(patients.features, patients.labels)
        if self.outputs == 1:
            return {"weight": fitted.coef_, "bias": fitted.intercept_}
        weight, bias = np.zeros((self.outputs, self.features)), np.full(self.outputs, _NEVER)
        seen = fitted.classes_.astype(int)
        bias[seen] = 0
        # For two classes, scikit-learn fits only the second against the first.
        rows = seen[-len(fitted.coef_) :]
        weight[rows], bias[rows] = fitted.coef_, fitted.intercept_
        return {"weight": weight, "bias": bias}
