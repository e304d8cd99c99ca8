"""The 784-128-10 MLP, on generated seven-segment digits."""

import numpy as np
from torch import nn

from flower_secure.simulations.models.network import TorchClassifier
from flower_secure.simulations.models.problem import Problem, Source
from flower_secure.simulations.models.recipe import Recipe
from flower_secure.simulations.scenarios.dealing import split_among_sites
from flower_secure.tables.patients import Patients, hold_out

SIDE = 28
GENERATED_IMAGES = 16_000
MOST_SHIFT = 2

# The rows and columns of each segment, and the segments that each digit lights.
SEGMENTS = {
    "a": np.s_[4:7, 8:20],
    "b": np.s_[4:15, 17:20],
    "c": np.s_[13:24, 17:20],
    "d": np.s_[21:24, 8:20],
    "e": np.s_[13:24, 8:11],
    "f": np.s_[4:15, 8:11],
    "g": np.s_[13:16, 8:20],
}
DIGITS = ("abcdef", "bc", "abdeg", "abcdg", "bcfg", "acdfg", "acdefg", "abc", "abcdefg", "abcdfg")

RECIPE = Recipe(
    public_size=12_000,
    sample_rate=0.2,
    clipping_norm=1.0,
    steps_per_round=5,
    learning_rates=(3.0, 1.0),
    unclipped_factor=0.1,
)


def build_mlp() -> nn.Module:
    return nn.Sequential(nn.Linear(SIDE * SIDE, 128), nn.ReLU(), nn.Linear(128, len(DIGITS)))


def load(source: Source) -> Problem:
    training, test = hold_out(generate_digits(GENERATED_IMAGES, source.seed), source.seed)
    return Problem(
        title="Made-up seven-segment digits",
        generated=True,
        sites=split_among_sites(training, source.sites),
        test=test,
        model=TorchClassifier(build_mlp),
        recipe=RECIPE,
    )


def generate_digits(count: int, seed: int) -> Patients:
    """Draw digits that are shifted, dimmed and grainy, as flat rows."""
    rng = np.random.default_rng(seed)
    clean = np.zeros((len(DIGITS), SIDE, SIDE), np.float32)
    for digit, segments in enumerate(DIGITS):
        for segment in segments:
            clean[digit][SEGMENTS[segment]] = 1
    steps = range(-MOST_SHIFT, MOST_SHIFT + 1)
    shifted = np.stack([np.roll(clean, (down, right), (1, 2)) for down in steps for right in steps])
    labels = rng.integers(len(DIGITS), size=count)
    images = shifted[rng.integers(len(shifted), size=count), labels].reshape(count, -1)
    images *= rng.uniform(0.5, 1, (count, 1)).astype(np.float32)
    images += 0.3 * rng.standard_normal(images.shape, np.float32)
    return Patients(images, labels.astype(np.float32))
