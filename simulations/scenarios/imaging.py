"""A CNN of five million parameters, on generated images or on the user's."""

import json
from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
from torch import nn

from flower_secure.errors import FileError
from flower_secure.simulations.models.network import TorchClassifier
from flower_secure.simulations.models.problem import NOT_COVERED, Problem, Source
from flower_secure.simulations.models.recipe import Recipe
from flower_secure.simulations.scenarios import public_size
from flower_secure.simulations.scenarios.dealing import split_among_sites
from flower_secure.simulations.scenarios.image_files import ImageFile, read_images
from flower_secure.tables.patients import Patients, count_classes, hold_out, pool

SIDE = 64
GENERATED_IMAGES = 8000
COUNTED_CLASSES = (
    "The number of classes was taken from the labels, and ε does not cover it: state it in an "
    "array named 'classes'."
)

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
    if source.files:
        return _from_files(source)
    training, test = hold_out(generate_scans(GENERATED_IMAGES, source.seed), source.seed)
    return Problem(
        title="Bright spots in made-up scans",
        generated=True,
        sites=split_among_sites(training, source.sites),
        test=test,
        model=TorchClassifier(build_cnn, pooled_epochs=2),
        recipe=RECIPE,
        metadata=_describe_input(channels=1),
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


def _from_files(source: Source) -> Problem:
    files = source.files
    hospitals = {path: read_images(path, SIDE) for path in files}
    channels = hospitals[files[0]].rows.features.shape[1]
    for path, file in hospitals.items():
        if file.rows.features.shape[1] != channels:
            raise FileError(f"{path} and {files[0]} must both be grey, or both in colour")
    sites, tests = zip(*(file.split(source.seed) for file in hospitals.values()), strict=True)
    if min(count_classes(sites), count_classes(tests)) < 2:
        raise FileError("'labels' must have two classes, with enough patients to hold some out")
    notes = [
        f"{path.name} has no 'patients' array, so ε takes each of its images for one patient."
        for path, file in hospitals.items()
        if file.rows.ids is None
    ]
    if (classes := _stated_classes(hospitals)) is None:
        classes = 1 + int(max(file.rows.labels.max() for file in hospitals.values()))
        notes.append(COUNTED_CLASSES)
    if source.public_size is None:
        notes.append(public_size.NOT_COVERED)
    size, warnings = public_size.choose(source.public_size, sites)
    return Problem(
        title="Your images",
        generated=False,
        sites=sites,
        test=pool(tests),
        model=TorchClassifier(partial(build_cnn, channels, 1 if classes == 2 else classes), 2),
        recipe=replace(RECIPE, public_size=size),
        names=[path.stem for path in files],
        site_tests=tests,
        notes=[*notes, NOT_COVERED],
        file_notes=warnings,
        metadata=_describe_input(channels),
    )


def _stated_classes(hospitals: Mapping[Path, ImageFile]) -> int | None:
    first, *others = hospitals
    for path in others:
        if hospitals[path].classes != hospitals[first].classes:
            raise FileError(f"{path} and {first} must have the same 'classes', or both have none")
    return hospitals[first].classes


def _describe_input(channels: int) -> dict[str, str]:
    return {"input": json.dumps({"shape": [channels, SIDE, SIDE], "black": -1, "white": 1})}
