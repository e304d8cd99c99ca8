"""A CNN of five million parameters, on generated images."""

import json

import numpy as np
from torch import nn

from flower_secure.simulations.models.network import TorchClassifier
from flower_secure.simulations.models.problem import Problem, Source
from flower_secure.simulations.models.recipe import Recipe
from flower_secure.simulations.scenarios.dealing import split_among_sites
from flower_secure.tables.patients import Patients, hold_out

SIDE = 64
GENERATED_IMAGES = 8000

RECIPE = Recipe(
    public_size=6000,
    sample_rate=0.2,
    clipping_norm=3.0,
    steps_per_round=2,
    learning_rates=(0.1, 0.05),
)


def build_cnn(channels: int = 1, outputs: int = 1) -> nn.Module:
    return nn.Sequential(
        *(nn.Conv2d(channels, 16, 5, stride=2, padding=2), nn.ReLU(), nn.MaxPool2d(2)),
        *(nn.Conv2d(16, 32, 3, padding=1), nn.ReLU(), nn.MaxPool2d(2)),
        *(nn.Flatten(), nn.Linear(32 * 8 * 8, 2440), nn.ReLU(), nn.Linear(2440, outputs)),
    )


def load(source: Source) -> Problem:
    training, test = hold_out(generate_scans(GENERATED_IMAGES, source.seed), source.seed)
    return Problem(
        title="Bright spots in made-up scans",
        generated=True,
        sites=split_among_sites(training, source.sites),
        test=test,
        model=TorchClassifier(build_cnn, pooled_epochs=2),
        recipe=RECIPE,
        metadata=describe_input(channels=1),
    )


def generate_scans(count: int, seed: int) -> Patients:
    """Draw a grainy disc for each patient. Three in ten also have a bright spot in it."""
    rng = np.random.default_rng(seed)
    axis = np.linspace(-1, 1, SIDE, dtype=np.float32)

    def uniform(low: float, high: float) -> np.ndarray:
        return rng.uniform(low, high, (count, 1, 1)).astype(np.float32)

    labels = (rng.random(count) < 0.3).astype(np.float32)
    disc = axis**2 + axis[:, None] ** 2 < uniform(0.7, 0.9) ** 2
    from_spot = (axis - uniform(-0.4, 0.4)) ** 2 + (axis[:, None] - uniform(-0.4, 0.4)) ** 2
    spot = labels[:, None, None] * uniform(0.2, 0.6) * np.exp(-from_spot / uniform(0.02, 0.08))
    grain = 0.1 * rng.standard_normal((count, SIDE, SIDE), np.float32)
    brightness = np.clip(0.2 + disc * uniform(0.25, 0.35) + spot + grain, 0, 1)
    return Patients((2 * brightness - 1)[:, None], labels)


def describe_input(channels: int) -> dict[str, str]:
    return {"input": json.dumps({"shape": [channels, SIDE, SIDE], "black": -1, "white": 1})}
