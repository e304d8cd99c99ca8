"""Patients as arrays, and their split into training rows and a test set."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

TEST_SHARE = 0.25


@dataclass(frozen=True, eq=False, repr=False)
class Patients:
    """Rows of scaled features, each with its class, counted from 0.

    `ids` has each row's patient. Without it, every row is a patient of its own.
    """

    features: NDArray[np.float32]
    labels: NDArray[np.float32]
    ids: NDArray[np.str_] | None = None

    def __len__(self) -> int:
        return len(self.labels)

    def count_patients(self) -> int:
        return len(self if self.ids is None else np.unique(self.ids))

    def take(self, rows: NDArray[np.intp]) -> "Patients":
        ids = None if self.ids is None else self.ids[rows]
        return Patients(self.features[rows], self.labels[rows], ids)


NOBODY = Patients(np.empty((0, 0), np.float32), np.empty(0, np.float32))


def pool(parts: Sequence[Patients]) -> Patients:
    """Join the rows of several sites. Ids are left out, since each site has its own."""
    features = np.concatenate([part.features for part in parts])
    return Patients(features, np.concatenate([part.labels for part in parts]))


def count_classes(parts: Sequence[Patients]) -> int:
    return len(np.unique(np.concatenate([part.labels for part in parts])))


def hold_out_by_lot(patients: Patients, lots: NDArray[np.float64]) -> tuple[Patients, Patients]:
    """Return training rows and test rows, each in the order of their lots."""
    order = np.argsort(lots, kind="stable")
    held = lots[order] < TEST_SHARE
    return patients.take(order[~held]), patients.take(order[held])


def hold_out(patients: Patients, seed: int) -> tuple[Patients, Patients]:
    """Return shuffled training rows and test rows, with the same prevalence in both.

    A patient's rows stay together, and count as the class of the first. Only for public or
    generated data: one patient's removal moves many others, which no ε allows.
    """
    ids = np.arange(len(patients)) if patients.ids is None else patients.ids
    _, first_rows, owners = np.unique(ids, return_index=True, return_inverse=True)
    classes = patients.labels[first_rows]
    shuffled = np.random.default_rng(seed).permutation(len(classes))
    is_test = np.zeros(len(classes), dtype=bool)
    for label in np.unique(classes):
        members = shuffled[classes[shuffled] == label]
        is_test[members[: round(TEST_SHARE * len(members))]] = True
    order = np.argsort(np.argsort(shuffled)[owners], kind="stable")
    held = is_test[owners[order]]
    return patients.take(order[~held]), patients.take(order[held])
