"""Score new images with a saved head, and the backbone that it was trained on."""

from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Annotated, Any

from numpy.typing import NDArray
from pydantic import BaseModel, Field, ValidationError

from flower_secure.errors import FileError, SettingError
from flower_secure.files import check_format
from flower_secure.simulations.app.settings import MOST_IMAGE_SIDE
from flower_secure.simulations.images.backbone import Backbone, BackboneOf01, fetch_backbone
from flower_secure.simulations.images.reading import read_images
from flower_secure.simulations.models.head import Head
from flower_secure.simulations.models.problem import IMAGES_FORMAT, IMAGES_KEY, Weights, require_fit


class _Described(BaseModel, strict=True):
    format: int = 1
    backbone: str
    side: Annotated[int, Field(ge=1, le=MOST_IMAGE_SIDE)] | None
    classes: Annotated[list[str], Field(min_length=2)]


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
        described = _Described.model_validate_json(metadata[IMAGES_KEY])
    except ValidationError:
        raise FileError(f"{saved} is damaged: it does not describe its backbone") from None
    check_format(saved, "model for images", described.format, IMAGES_FORMAT)
    is_of_0_1, classes = described.format == 1, described.classes
    images = read_images(data, labelled=False, as_in_0_1=is_of_0_1)
    backbone = (BackboneOf01 if is_of_0_1 else Backbone)(fetch_backbone(name, show), described.side)
    if backbone.digest != described.backbone:
        raise SettingError("backbone", name, f"the one that {saved} was trained on")
    head = Head.for_classes(backbone.width, len(classes))
    require_fit(saved, weights, head)
    return list(images.captions), head.logits(weights, backbone.features(images)), classes
