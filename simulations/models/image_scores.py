"""Score new images with a saved head, and the backbone that it was trained on."""

import json
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from numpy.typing import NDArray

from flower_secure.errors import FileError, SettingError
from flower_secure.simulations.images.backbone import Backbone, fetch_backbone
from flower_secure.simulations.images.reading import read_images
from flower_secure.simulations.models.head import Head
from flower_secure.simulations.models.problem import IMAGES_KEY, Weights, require_fit


def score_images(
    saved: Path,
    metadata: Mapping[str, str],
    weights: Weights,
    data: Path,
    name: str | None,
    show: Callable[[str], object],
) -> tuple[list[str], NDArray[Any], list[str]]:
    """Return each image's caption and logits, and the classes. The file names nothing to fetch."""
    if name is None:
        raise SettingError("backbone", None, f"given: the one that {saved} was trained on")
    try:
        described = json.loads(metadata[IMAGES_KEY])
        digest, side, classes = (described[key] for key in ("backbone", "side", "classes"))
    except (ValueError, LookupError, TypeError):
        raise FileError(f"{saved} is damaged: it does not describe its backbone") from None
    images = read_images(data, labelled=False)
    backbone = Backbone(fetch_backbone(name, show), side)
    if backbone.digest != digest:
        raise SettingError("backbone", name, f"the one that {saved} was trained on")
    head = Head.for_classes(backbone.width, len(classes))
    require_fit(saved, weights, head)
    return list(images.captions), head.logits(weights, backbone.features(images)), classes
