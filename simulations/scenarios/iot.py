"""Many devices with a few generated readings each, and privacy for whole devices."""

from functools import partial

import numpy as np
from torch import nn

from flower_secure.simulations.models.network import TorchClassifier
from flower_secure.simulations.models.problem import Problem, Source
from flower_secure.simulations.models.recipe import Recipe
from flower_secure.tables.patients import Patients, pool

FEATURES, ACTIVITIES = 64, 4
READINGS_PER_DEVICE = 40
TEST_DEVICES = 100

RECIPE = Recipe(
    public_size=1000,
    sample_rate=1.0,
    clipping_norm=0.5,
    steps_per_round=5,
    learning_rates=(0.5, 0.5),
)


def load(source: Source) -> Problem:
    rng = np.random.default_rng(source.seed)
    signatures = rng.normal(scale=0.35, size=(ACTIVITIES, FEATURES))
    devices = [_generate_device(rng, signatures) for _ in range(TEST_DEVICES + source.sites)]
    return Problem(
        title="Activities from made-up wearable sensors",
        generated=True,
        sites=devices[TEST_DEVICES:],
        test=pool(devices[:TEST_DEVICES]),
        model=TorchClassifier(partial(nn.Linear, FEATURES, ACTIVITIES), pooled_learning_rate=0.01),
        recipe=RECIPE,
    )


def _generate_device(rng: np.random.Generator, signatures: np.ndarray) -> Patients:
    """Each device has its own mix of activities, and its own offset in every sensor."""
    habits = rng.dirichlet(np.full(ACTIVITIES, 2.0))
    labels = rng.choice(ACTIVITIES, READINGS_PER_DEVICE, p=habits)
    offset = rng.normal(scale=0.3, size=FEATURES)
    readings = signatures[labels] + offset + rng.normal(size=(READINGS_PER_DEVICE, FEATURES))
    return Patients(readings.astype(np.float32), labels.astype(np.float32))
