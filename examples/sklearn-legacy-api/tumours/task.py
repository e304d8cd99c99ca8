"""The model, and a site's data."""

from typing import NamedTuple

import numpy as np
from flwr.common import NDArrays
from sklearn.datasets import load_breast_cancer
from sklearn.linear_model import SGDClassifier
from sklearn.model_selection import train_test_split
from sklearn.preprocessing import StandardScaler

FEATURES = 30


class Table(NamedTuple):
    features: np.ndarray
    labels: np.ndarray


def initial_weights() -> NDArrays:
    return [np.zeros((1, FEATURES)), np.zeros(1)]


def make_model(weights: NDArrays) -> SGDClassifier:
    """Return a logistic regression that starts from the weights."""
    model = SGDClassifier(
        loss="log_loss",
        learning_rate="constant",
        eta0=0.01,
        max_iter=1,
        tol=None,
        warm_start=True,
        random_state=0,
    )
    model.classes_ = np.array([0, 1])
    model.coef_, model.intercept_ = (part.copy() for part in weights)
    return model


def load_site(site: int, sites: int) -> tuple[Table, Table]:
    """Return one site's training and test rows, scaled by its own training rows."""
    features, labels = (column[site::sites] for column in load_breast_cancer(return_X_y=True))
    training, test = train_test_split(range(len(labels)), test_size=0.2, random_state=0)
    scaled = StandardScaler().fit(features[training]).transform(features)
    return Table(scaled[training], labels[training]), Table(scaled[test], labels[test])
