"""Deal one set of patients to virtual hospitals."""

from itertools import pairwise

import numpy as np

from flower_secure.errors import SettingError
from flower_secure.tables.patients import Patients

FIVE_SITE_SHARES = (0.40, 0.25, 0.20, 0.10, 0.05)


def split_among_sites(patients: Patients, sites: int) -> list[Patients]:
    """`deal`, with a patient for every site."""
    parts = deal(patients, sites)
    if not all(parts):
        raise SettingError("sites", sites, "small enough to give every site a patient")
    return parts


def deal(patients: Patients, sites: int) -> list[Patients]:
    """Deal rows, one for each patient, to sites of unequal size, the largest first.

    Five sites get `FIVE_SITE_SHARES`. Any other number follows the same cumulative curve.
    """
    curve = np.cumsum([0, *FIVE_SITE_SHARES])
    shares = np.interp(np.linspace(0, 1, sites + 1), np.linspace(0, 1, len(curve)), curve)
    bounds = np.rint(shares * len(patients)).astype(np.intp)
    return [patients.take(np.arange(start, stop)) for start, stop in pairwise(bounds)]
