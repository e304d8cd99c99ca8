"""The demo: NHANES 2017–2018 from the CDC (see ../data/README.md), dealt to unequal sites."""

import json
from functools import cache
from importlib.resources import files
from itertools import pairwise

import numpy as np

from flower_secure.errors import SettingError
from flower_secure.tables.patients import Patients, hold_out
from flower_secure.training.problem import Problem
from flower_secure.training.settings import Settings
from flower_secure.training.table_recipe import table_recipe
from flower_secure.training.tables import LogisticModel

LABEL = "diabetes"

# (centre, spread) of each feature: round clinical figures. Statistics of the rows themselves
# would be a use of the data that ε does not cover.
SCALES = {
    "age": (50.0, 18.0),  # years
    "male": (0.5, 0.5),
    "bmi": (30.0, 7.0),  # kg/m²
    "waist": (100.0, 17.0),  # cm
    "systolic": (125.0, 20.0),  # mmHg
    "diastolic": (72.0, 13.0),  # mmHg
    "hdl": (53.0, 16.0),  # mg/dL
    "cholesterol": (190.0, 40.0),  # mg/dL
    "pulse": (72.0, 12.0),  # a minute
    "income_ratio": (2.5, 1.6),  # family income over the poverty line
    "smoked": (0.5, 0.5),  # 100 cigarettes or more in a lifetime
    "vigorous_recreation": (0.25, 0.5),
}

FIVE_SITE_SHARES = (0.40, 0.25, 0.20, 0.10, 0.05)


def load_diabetes(sites: int, seed: int) -> Problem:
    training, test = hold_out(load_nhanes(), seed)
    return Problem(
        title="Diabetes in NHANES 2017–2018",
        generated=False,
        sites=split_among_sites(training, sites),
        test=test,
        model=LogisticModel(len(SCALES)),
        recipe=table_recipe(Settings()),
        names=[f"site {number + 1}" for number in range(sites)],
        site_tests=deal(test, sites),
        columns_used=list(SCALES),
        metadata={"scales": json.dumps(SCALES)},
    )


@cache
def load_nhanes() -> Patients:
    """Return all 5,098 adults. A missing value becomes the feature's centre."""
    with (files("flower_secure.simulations") / "data" / "nhanes.csv").open() as csv:
        table = np.genfromtxt(csv, delimiter=",", names=True)
    scaled = [(table[name] - centre) / spread for name, (centre, spread) in SCALES.items()]
    features = np.nan_to_num(np.column_stack(scaled))
    return Patients(features.astype(np.float32), table[LABEL].astype(np.float32))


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
