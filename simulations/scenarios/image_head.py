"""A private head on a frozen backbone. A deployment's coordinator has no images."""

import hashlib
import json
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from flower_secure.errors import SettingError
from flower_secure.simulations.app.settings import Settings, split_values
from flower_secure.simulations.images.backbone import Backbone
from flower_secure.simulations.images.stored import features_of
from flower_secure.simulations.models.head import Head, head_recipe
from flower_secure.simulations.models.problem import (
    ENCODING_KEY,
    IMAGES_FORMAT,
    IMAGES_KEY,
    Problem,
)
from flower_secure.simulations.scenarios.own_images import ImageSites
from flower_secure.tables.patients import NOBODY

PUBLIC_BACKBONE = "ε does not cover the data that the backbone was trained on."


def load(settings: Settings) -> Problem:
    if not Path(str(settings.backbone)).is_absolute():
        raise SettingError("backbone", settings.backbone, "an absolute path in a run config")
    backbone = Backbone(Path(str(settings.backbone)), settings.image_side)
    if not settings.files:
        return _without_rows(settings, backbone, split_values(settings.classes), backbone.width)
    sites = ImageSites(settings)
    folder = None if settings.features is None else Path(settings.features)
    features = {file: features_of(file, backbone, folder) for file in sites.files}
    settings, width = replace(settings, sites=len(sites.names)), features[sites.files[0]].shape[1]
    problem = _without_rows(settings, backbone, sites.classes, width)
    return sites.fill(problem, features.__getitem__)


def encoding_digest(backbone: Backbone, classes: Sequence[str]) -> str:
    """Give what two parties share if their features and labels mean the same."""
    return hashlib.sha256(json.dumps([backbone.digest, *classes]).encode()).hexdigest()


def _without_rows(
    settings: Settings, backbone: Backbone, classes: Sequence[str], width: int
) -> Problem:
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
            ENCODING_KEY: encoding_digest(backbone, classes),
        },
    )
