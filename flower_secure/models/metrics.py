"""How well risks rank and match outcomes."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from flower_secure.models.design import Floats


def binned_auc(without: Floats, events: Floats) -> float | None:
    """Give the AUC of patients without and with the event in bins of rising risk, if it has one.

    It is the share of pairs, one of each, in which the event has the higher bin. A tie counts half.
    """
    pairs = without.sum() * events.sum()
    return float(events @ (without.cumsum() - without / 2) / pairs) if pairs else None


def auc(scores: NDArray[Any], labels: NDArray[Any], weights: Floats | float = 1.0) -> float | None:
    """Give the AUC of rows whose labels are 0 or 1, if both are there."""
    bins = np.unique(scores, return_inverse=True)[1]
    without, events = (np.bincount(bins, weights * (labels == side)) for side in (0, 1))
    return binned_auc(without.astype(float), events.astype(float))
