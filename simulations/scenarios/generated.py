"""The scenarios on generated data: scans for a CNN, digits for an MLP, and devices' readings."""

import json
from functools import partial

import numpy as np
import torch
from numpy.typing import NDArray
from torch import nn

from flower_secure.simulations.scenarios.nhanes import split_among_sites
from flower_secure.tables.patients import Patients, hold_out, pool
from flower_secure.training.images.collection import Images
from flower_secure.training.networks import TorchClassifier
from flower_secure.training.problem import Problem, Recipe

SCAN_SIDE = 64
SCANS = 8000

CNN_RECIPE = Recipe(
    public_size=6000,
    sample_rate=0.2,
    clipping_norm=3.0,
    steps_per_round=2,
    learning_rates=(0.1, 0.05),
)

DIGIT_SIDE = 28
DIGIT_IMAGES = 16_000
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

MLP_RECIPE = Recipe(
    public_size=12_000,
    sample_rate=0.2,
    clipping_norm=1.0,
    steps_per_round=5,
    learning_rates=(3.0, 1.0),
    unclipped_factor=0.1,
)

FEATURES, ACTIVITIES = 64, 4
READINGS_PER_DEVICE = 40
TEST_DEVICES = 100

DEVICE_RECIPE = Recipe(
    public_size=1000,
    sample_rate=1.0,
    clipping_norm=0.5,
    steps_per_round=5,
    learning_rates=(0.5, 0.5),
)


def build_cnn(channels: int = 1, outputs: int = 1) -> nn.Module:
    return nn.Sequential(
        *(nn.Conv2d(channels, 16, 5, stride=2, padding=2), nn.ReLU(), nn.MaxPool2d(2)),
        *(nn.Conv2d(16, 32, 3, padding=1), nn.ReLU(), nn.MaxPool2d(2)),
        *(nn.Flatten(), nn.Linear(32 * 8 * 8, 2440), nn.ReLU(), nn.Linear(2440, outputs)),
    )


def load_scans(sites: int, seed: int) -> Problem:
    training, test = hold_out(generate_scans(SCANS, seed), seed)
    return Problem(
        title="Bright spots in made-up scans",
        generated=True,
        sites=split_among_sites(training, sites),
        test=test,
        model=TorchClassifier(build_cnn, pooled_epochs=2),
        recipe=CNN_RECIPE,
        metadata=describe_input(channels=1),
    )


def generate_scans(count: int, seed: int) -> Patients:
    """Draw a grainy disc for each patient. Three in ten also have a bright spot in it."""
    rng = np.random.default_rng(seed)
    axis = np.linspace(-1, 1, SCAN_SIDE, dtype=np.float32)

    def uniform(low: float, high: float) -> np.ndarray:
        return rng.uniform(low, high, (count, 1, 1)).astype(np.float32)

    labels = (rng.random(count) < 0.3).astype(np.float32)
    disc = axis**2 + axis[:, None] ** 2 < uniform(0.7, 0.9) ** 2
    from_spot = (axis - uniform(-0.4, 0.4)) ** 2 + (axis[:, None] - uniform(-0.4, 0.4)) ** 2
    spot = labels[:, None, None] * uniform(0.2, 0.6) * np.exp(-from_spot / uniform(0.02, 0.08))
    grain = 0.1 * rng.standard_normal((count, SCAN_SIDE, SCAN_SIDE), np.float32)
    brightness = np.clip(0.2 + disc * uniform(0.25, 0.35) + spot + grain, 0, 1)
    return Patients((2 * brightness - 1)[:, None], labels)


def describe_input(channels: int) -> dict[str, str]:
    return {
        "input": json.dumps({"shape": [channels, SCAN_SIDE, SCAN_SIDE], "black": -1, "white": 1})
    }


def build_mlp() -> nn.Module:
    return nn.Sequential(
        nn.Linear(DIGIT_SIDE * DIGIT_SIDE, 128), nn.ReLU(), nn.Linear(128, len(DIGITS))
    )


def load_digits(sites: int, seed: int) -> Problem:
    training, test = hold_out(generate_digits(DIGIT_IMAGES, seed), seed)
    return Problem(
        title="Made-up seven-segment digits",
        generated=True,
        sites=split_among_sites(training, sites),
        test=test,
        model=TorchClassifier(build_mlp),
        recipe=MLP_RECIPE,
    )


def generate_digits(count: int, seed: int) -> Patients:
    """Draw digits that are shifted, dimmed and grainy, as flat rows."""
    rng = np.random.default_rng(seed)
    clean = np.zeros((len(DIGITS), DIGIT_SIDE, DIGIT_SIDE), np.float32)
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


def load_devices(sites: int, seed: int) -> Problem:
    rng = np.random.default_rng(seed)
    signatures = rng.normal(scale=0.35, size=(ACTIVITIES, FEATURES))
    devices = [_generate_device(rng, signatures) for _ in range(TEST_DEVICES + sites)]
    return Problem(
        title="Activities from made-up wearable sensors",
        generated=True,
        sites=devices[TEST_DEVICES:],
        test=pool(devices[:TEST_DEVICES]),
        model=TorchClassifier(partial(nn.Linear, FEATURES, ACTIVITIES), pooled_learning_rate=0.01),
        recipe=DEVICE_RECIPE,
    )


def _generate_device(rng: np.random.Generator, signatures: np.ndarray) -> Patients:
    """Each device has its own mix of activities, and its own offset in every sensor."""
    habits = rng.dirichlet(np.full(ACTIVITIES, 2.0))
    labels = rng.choice(ACTIVITIES, READINGS_PER_DEVICE, p=habits)
    offset = rng.normal(scale=0.3, size=FEATURES)
    readings = signatures[labels] + offset + rng.normal(size=(READINGS_PER_DEVICE, FEATURES))
    return Patients(readings.astype(np.float32), labels.astype(np.float32))


def pixels(images: Images, side: int = SCAN_SIDE) -> NDArray[np.float32]:
    """Give the shape (rows, channels, side, side), and values from −1 to 1."""
    images.check()
    resized = np.empty((len(images), images.channels, side, side), np.float32)
    for at in range(len(images)):
        planes = torch.from_numpy(images.picture(at)).permute(2, 0, 1)
        resized[at] = 2 * torch.nn.functional.adaptive_avg_pool2d(planes, side) - 1
    return resized
