"""The CNN of `imaging`, trained from nothing on the user's images."""

from dataclasses import replace
from functools import partial

import numpy as np
import torch
from numpy.typing import NDArray

from flower_secure.errors import FileError
from flower_secure.simulations.app.settings import Settings
from flower_secure.simulations.images.collection import Images
from flower_secure.simulations.models.network import TorchClassifier
from flower_secure.simulations.models.problem import Problem
from flower_secure.simulations.scenarios.imaging import RECIPE, SIDE, build_cnn, describe_input
from flower_secure.simulations.scenarios.own_images import ImageSites
from flower_secure.tables.patients import NOBODY

FROM_NOTHING = "A network that starts from nothing learns little under noise: try --backbone."


def load(settings: Settings) -> Problem:
    sites = ImageSites(settings)
    first, classes = sites.files[0], len(sites.classes)
    for file in sites.files:
        if file.channels != first.channels:
            raise FileError(f"{file.path} and {first.path} must both be grey, or both in colour")
    network = partial(build_cnn, first.channels, 1 if classes == 2 else classes)
    problem = Problem(
        title="Your images",
        generated=False,
        sites=[],
        test=NOBODY,
        model=TorchClassifier(network, 2),
        recipe=replace(RECIPE, public_size=settings.public_size),
        notes=[FROM_NOTHING],
        metadata=describe_input(first.channels),
    )
    return sites.fill(problem, pixels)


def pixels(images: Images, side: int = SIDE) -> NDArray[np.float32]:
    """Give the shape (rows, channels, side, side), and values from −1 to 1."""
    images.check()
    resized = np.empty((len(images), images.channels, side, side), np.float32)
    for at in range(len(images)):
        planes = torch.from_numpy(images.picture(at)).permute(2, 0, 1)
        resized[at] = 2 * torch.nn.functional.adaptive_avg_pool2d(planes, side) - 1
    return resized
