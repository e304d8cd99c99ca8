"""How to train on a table that nobody has tuned for. Only public facts go in."""

import math

import numpy as np

from flower_secure.simulations.app.settings import SUM_NOISES, Settings
from flower_secure.simulations.models.recipe import Recipe

# Where nobody states the size. Too low a guess costs speed, and too high a one adds noise.
ASSUMED_PATIENTS = 2000
# Every table is encoded to rows of the same length, so the longest stable step is the same too.
_LONGEST_STEP = {"logistic": 4.0}
_LONGEST_NETWORK_STEP = 1.0
_PATIENTS_PER_UNIT_STEP = 700
_PATIENTS_PER_UNIT_NORM = 350
# The upper norm is a little over a row's typical length. A lower one means less noise, but clips
# the rarer class most, so that its risk comes out too low.
_CLIPPING_NORMS = (1.0, 3.0)


def table_recipe(settings: Settings, public_size: int) -> Recipe:
    """Step as far and clip as little as the noise allows, which falls with ε and the size."""
    longest = _LONGEST_STEP.get(settings.model, _LONGEST_NETWORK_STEP)
    noise_draws = 1 if settings.noise in SUM_NOISES else settings.num_sites
    signal = public_size * settings.epsilon / math.sqrt(noise_draws)
    first = min(longest, signal / _PATIENTS_PER_UNIT_STEP)
    return Recipe(
        public_size=public_size,
        sample_rate=0.2,
        clipping_norm=float(np.clip(signal / _PATIENTS_PER_UNIT_NORM, *_CLIPPING_NORMS)),
        steps_per_round=5,
        learning_rates=(first, first / 4),
        unclipped_factor=longest / first,
    )
