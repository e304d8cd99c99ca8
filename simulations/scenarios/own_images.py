"""The user's images, divided among sites. A patient's site and side depend on no other patient."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from flower_secure.errors import FileError, SettingError
from flower_secure.simulations.scenarios.own_tables import NAMED_SITES, NOT_COVERED
from flower_secure.tables.identifiers import require_separate_patients
from flower_secure.tables.lots import lots_of
from flower_secure.tables.patients import NOBODY, Patients, count_classes, hold_out_by_lot, pool
from flower_secure.training.choices import split_values
from flower_secure.training.head import head_problem, open_backbone
from flower_secure.training.images.backbone import features_of
from flower_secure.training.images.collection import NAMING_PATIENTS, Images, find_classes
from flower_secure.training.images.reading import read_images
from flower_secure.training.problem import Problem
from flower_secure.training.settings import Settings

COUNTED_CLASSES = (
    "The classes were taken from the labels, and ε does not cover it: state them with --classes, "
    "or in an array named 'classes'."
)

FROM_NOTHING = "A network that starts from nothing learns little under noise: try --backbone."


class ImageSites:
    """Each image's site and side, checked before any pixel is read, which may take an hour."""

    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self.files = [read_images(path) for path in settings.files]
        for file in () if settings.one_row_per_patient else self.files:
            require_separate_patients(file.path, file.repeated_id, NAMING_PATIENTS)
        stated = split_values(settings.classes)
        self.classes, self._are_stated = (stated, True) if stated else find_classes(self.files)
        self.names, training, tests = self._split(lambda file: np.zeros((len(file), 0)))
        if min(count_classes(training), count_classes(tests)) < 2:
            raise FileError(
                f"{self.files[0].path}: the labels must have two classes, with enough patients to "
                "hold some out"
            )
        if len(self.names) < 2 or settings.sites not in (None, len(self.names)):
            allowed = f"2 or more, and the number in the data, {len(self.names)}"
            raise SettingError("sites", settings.sites, allowed)

    def fill(self, problem: Problem, describe: Callable[[Images], NDArray[Any]]) -> Problem:
        """Give a problem its rows: for each image, what `describe` makes of it."""
        _, training, tests = self._split(describe)
        by_image = [file.path.name for file in self.files if file.patients is None]
        units = [f"{name} names no patients, so each image counts as one." for name in by_image]
        uncovered = list(self._not_covered())
        return replace(
            problem,
            sites=training,
            test=pool(tests),
            names=self.names,
            classes=self.classes,
            site_tests=tests,
            notes=[*problem.notes, *units, *uncovered, NOT_COVERED],
            is_covered=not uncovered,
            unit_name="image at one site" if by_image else None,
        )

    def _split(
        self, describe: Callable[[Images], NDArray[Any]]
    ) -> tuple[list[str], Sequence[Patients], Sequence[Patients]]:
        names, sides = [], []
        for file in self.files:
            labels = file.classes_of(self.classes)
            rows = Patients(describe(file), labels, file.patients)
            lots = lots_of(file.names, f"side {self._settings.seed}")
            for name, members in self._sites_in(file):
                names.append(name)
                sides.append(hold_out_by_lot(rows.take(np.flatnonzero(members)), lots[members]))
        training, tests = zip(*sides, strict=True)
        return names, training, tests

    def _sites_in(self, file: Images) -> Iterator[tuple[str, NDArray[np.bool_]]]:
        if file.sites is not None:
            yield from ((str(name), file.sites == name) for name in np.unique(file.sites))
        elif len(self.files) > 1:
            yield file.path.stem, np.ones(len(file), bool)
        else:
            count = self._settings.num_sites
            places = (lots_of(file.names, f"site {self._settings.seed}") * count).astype(np.intp)
            yield from ((f"site {place + 1}", places == place) for place in range(count))

    def _not_covered(self) -> Iterator[str]:
        if not self._are_stated:
            yield COUNTED_CLASSES
        if any(file.sites is not None for file in self.files):
            yield NAMED_SITES


def load_for_head(settings: Settings) -> Problem:
    """Return the problem of a private head on a frozen backbone."""
    backbone, sites = open_backbone(settings), ImageSites(settings)
    folder = None if settings.features is None else Path(settings.features)
    features = {file: features_of(file, backbone, folder) for file in sites.files}
    settings, width = replace(settings, sites=len(sites.names)), features[sites.files[0]].shape[1]
    problem = head_problem(settings, backbone, sites.classes, width)
    return sites.fill(problem, features.__getitem__)


def load_for_cnn(settings: Settings) -> Problem:
    """Return the problem of the CNN of `imaging`, trained from nothing."""
    from flower_secure.simulations.scenarios import generated
    from flower_secure.training.networks import TorchClassifier

    sites = ImageSites(settings)
    first, classes = sites.files[0], len(sites.classes)
    for file in sites.files:
        if file.channels != first.channels:
            raise FileError(f"{file.path} and {first.path} must both be grey, or both in colour")
    network = partial(generated.build_cnn, first.channels, 1 if classes == 2 else classes)
    problem = Problem(
        title="Your images",
        generated=False,
        sites=[],
        test=NOBODY,
        model=TorchClassifier(network, 2),
        recipe=replace(generated.CNN_RECIPE, public_size=settings.public_size),
        notes=[FROM_NOTHING],
        metadata=generated.describe_input(first.channels),
    )
    return sites.fill(problem, generated.pixels)
