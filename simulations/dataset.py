"""Patients as arrays, and their split into a test set and virtual sites."""

from dataclasses import dataclass
from itertools import pairwise

import numpy as np
from numpy.typing import NDArray

from flower_secure.errors import SettingError

TEST_SHARE = 0.25
FIVE_SITE_SHARES = (0.40, 0.25, 0.20, 0.10, 0.05)


@dataclass(frozen=True, eq=False, repr=False)
class Patients:
    """One row for each patient: scaled features, and a label of 0 or 1."""

    features: NDArray[np.float32]
    labels: NDArray[np.float32]

    def __len__(self) -> int:
        return len(self.labels)

    def take(self, rows: NDArray[np.intp]) -> "Patients":
        return Patients(self.features[rows], self.labels[rows])


def hold_out(patients: Patients, seed: int) -> tuple[Patients, Patients]:
    """Return shuffled training rows and test rows, with the same prevalence in both."""
    order = np.random.default_rng(seed).permutation(len(patients))
    is_test = np.zeros(len(patients), dtype=bool)
    for label in np.unique(patients.labels):
        rows = order[patients.labels[order] == label]
        is_test[rows[: round(TEST_SHARE * len(rows))]] = True
    return patients.take(order[~is_test[order]]), patients.take(order[is_test[order]])


def split_among_sites(patients: Patients, sites: int) -> list[Patients]:
    """Deal the rows to sites of unequal size, the largest first.

    Five sites get `FIVE_SITE_SHARES`. Any other number follows the same cumulative curve.
    """
    curve = np.cumsum([0, *FIVE_SITE_SHARES])
    shares = np.interp(np.linspace(0, 1, sites + 1), np.linspace(0, 1, len(curve)), curve)
    bounds = np.rint(shares * len(patients)).astype(np.intp)
    if np.diff(bounds).min() < 1:
        raise SettingError("sites", sites, "small enough to give every site a patient")
    return [patients.take(np.arange(start, stop)) for start, stop in pairwise(bounds)]
