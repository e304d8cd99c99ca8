"""The model, and a hospital's data."""

import numpy as np

TRUE_WEIGHTS = np.array([1.5, -1.0, 0.5, 0.0])


def load_patients(hospital: int) -> tuple[np.ndarray, np.ndarray]:
    """Make up one hospital's features and outcomes. A real app reads its own files here."""
    random = np.random.default_rng(hospital)
    features = random.normal(size=(200 + 100 * hospital, len(TRUE_WEIGHTS)))
    return features, random.random(len(features)) < risk(TRUE_WEIGHTS, features)


def risk(weights: np.ndarray, features: np.ndarray) -> np.ndarray:
    return 1 / (1 + np.exp(-features @ weights))


def fit(weights: np.ndarray, features: np.ndarray, outcomes: np.ndarray) -> np.ndarray:
    for _ in range(50):
        weights = weights - features.T @ (risk(weights, features) - outcomes) / len(outcomes)
    return weights
