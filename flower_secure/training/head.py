"""A linear head on a backbone's features, and how to train it. Only public facts go in.

Features of images are much alike, and their common part would use up the clipping bound. So the
first round finds that direction, as a noised sum, and the later ones train on what is left.
"""

import hashlib
import json
import math
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from flower_secure.errors import SettingError
from flower_secure.privacy.accounting import calibrate_noise
from flower_secure.tables.patients import NOBODY, Patients
from flower_secure.training.choices import SUM_NOISES
from flower_secure.training.images.backbone import Backbone
from flower_secure.training.problem import (
    BIAS_INPUT,
    ENCODING_KEY,
    HEAD_CLIPPING_NORM,
    IMAGES_FORMAT,
    IMAGES_KEY,
    Problem,
    Recipe,
    Weights,
)
from flower_secure.training.settings import Settings
from flower_secure.training.tables import LogisticModel

if TYPE_CHECKING:
    from torch import nn

CENTRE, HEAD = "centre.weight", "head.weight"
# A step's noise is then the same for any ε and size, until the gradient itself limits the step.
_STEP_PER_SIGNAL, _LONGEST_STEP, _UNCLIPPED_STEP = 2.67, 400.0, 16.0
_POOLED_SCALE = 3.0

PUBLIC_BACKBONE = "ε does not cover the data that the backbone was trained on."


@dataclass(frozen=True)
class Head:
    """The `Classifier` for rows of length 1."""

    features: int
    outputs: int

    @classmethod
    def for_classes(cls, features: int, classes: int) -> "Head":
        return cls(features, 1 if classes == 2 else classes)

    def build(self) -> "nn.Module":
        from flower_secure.training.networks import HeadModule

        return HeadModule(self.features, self.outputs)

    def initial_weights(self, seed: int) -> Weights:
        shapes = {CENTRE: (1, self.features), HEAD: (self.outputs, self.features + 1)}
        return {name: np.zeros(shape, np.float32) for name, shape in shapes.items()}

    def logits(self, weights: Weights, features: NDArray[Any]) -> NDArray[Any]:
        head = weights[HEAD]
        rest = _without(weights[CENTRE], features)
        return np.asarray(rest @ head[:, :-1].T + BIAS_INPUT * head[:, -1])

    def pooled_weights(self, patients: Patients, seed: int) -> Weights:
        centre = patients.features.mean(0, keepdims=True)
        rows = Patients(_POOLED_SCALE * _without(centre, patients.features), patients.labels)
        fit = LogisticModel(self.features, self.outputs).pooled_weights(rows, seed)
        head = np.hstack([_POOLED_SCALE * fit["weight"], fit["bias"][:, None] / BIAS_INPUT])
        return {CENTRE: centre, HEAD: head}


def head_recipe(settings: Settings) -> Recipe:
    """Take few steps on all patients, with momentum.

    A sum is divided by the size from which the gradient limits the step, and not by the patients.
    So a step's noise is the same for fewer, and a noised count takes over for many more.
    """
    multiplier = calibrate_noise(settings.epsilon, settings.delta, 1.0, settings.num_rounds)
    draws = 1 if settings.noise in SUM_NOISES else settings.num_sites
    size = _LONGEST_STEP * multiplier * math.sqrt(draws) / _STEP_PER_SIGNAL
    return Recipe(
        public_size=math.ceil(size),
        # `DPClient` takes a size of more digits for a count.
        site_size=math.ceil(float(f"{size / settings.num_sites:.1e}")),
        sample_rate=1.0,
        clipping_norm=HEAD_CLIPPING_NORM,
        steps_per_round=1,
        learning_rates=(_LONGEST_STEP, _LONGEST_STEP),
        momentum=0.8,
        unclipped_factor=_UNCLIPPED_STEP / _LONGEST_STEP,
        unclipped_steps=10,
    )


def _without(direction: NDArray[Any], rows: NDArray[Any]) -> NDArray[Any]:
    direction = _unit(direction)
    return _unit(rows - (rows @ direction.T) * direction)


def _unit(rows: NDArray[Any]) -> NDArray[Any]:
    return np.asarray(rows / np.maximum(np.linalg.norm(rows, axis=1, keepdims=True), 1e-12))


def feature_digest(backbone: Backbone, classes: Sequence[str]) -> str:
    """Give what two parties share if their features and labels mean the same."""
    return hashlib.sha256(json.dumps([backbone.digest, *classes]).encode()).hexdigest()


def open_backbone(settings: Settings) -> Backbone:
    """Return the backbone that a run config names."""
    if not Path(str(settings.backbone)).is_absolute():
        raise SettingError("backbone", settings.backbone, "an absolute path in a run config")
    return Backbone(Path(str(settings.backbone)), settings.image_side)


def head_problem(
    settings: Settings, backbone: Backbone, classes: Sequence[str], width: int
) -> Problem:
    """Return all of the problem but its rows, which a deployment's coordinator never has."""
    described = {"backbone": backbone.digest, "side": backbone.side, "classes": classes}
    risk = [f"The risk is that of the class {classes[1]!r}."] * (len(classes) == 2)
    return Problem(
        title="Your images, with a pretrained backbone",
        generated=False,
        sites=[],
        test=NOBODY,
        model=Head.for_classes(width, len(classes)),
        recipe=head_recipe(settings),
        classes=classes,
        notes=[*risk, PUBLIC_BACKBONE],
        metadata={
            IMAGES_KEY: json.dumps({"format": IMAGES_FORMAT, **described}),
            ENCODING_KEY: feature_digest(backbone, classes),
        },
    )
