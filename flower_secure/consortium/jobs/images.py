"""A plan to train a head on the sites' images, as a job."""

from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

from flower_secure.consortium.jobs.base import Checked
from flower_secure.consortium.jobs.training import TrainingJob, TrainingPlan, plan_settings
from flower_secure.consortium.records import JobRecord
from flower_secure.consortium.wording import quoted
from flower_secure.errors import SettingError
from flower_secure.tables.patients import Patients
from flower_secure.tables.snapshot import pack_features
from flower_secure.training.choices import split_values
from flower_secure.training.head import feature_digest, head_recipe
from flower_secure.training.images.backbone import Backbone, fetch_backbone
from flower_secure.training.images.collection import NAMING_PATIENTS
from flower_secure.training.images.reading import read_images
from flower_secure.training.problem import IMAGES_FORMAT
from flower_secure.trust.roster import Roster

if TYPE_CHECKING:
    from flower_secure.consortium.session import Session


class ImageTraining(TrainingJob):
    """A site names its own copy of the backbone. The plan's name for it is the coordinator's."""

    def __init__(self, path: Path, plan: TrainingPlan, roster: Roster) -> None:
        if plan.schema_file is not None:
            raise SettingError("schema", plan.schema_file, "left out with a backbone")
        super().__init__(plan, plan_settings(plan, roster, {}), roster)
        self._beside, self._classes = path.parent, split_values(self.settings.classes)
        # Neither an approval nor a checkpoint may carry over to features that are made otherwise.
        self.terms = self._terms(self.settings, f"images {IMAGES_FORMAT}")
        self._backbone: Backbone | None = None

    def use_backbone(self, folder: Path | None) -> None:
        """Take this site's copy."""
        if folder is None or not folder.is_dir():
            allowed = f"this site's folder with {quoted(str(self.settings.backbone))}"
            raise SettingError("--backbone", folder and str(folder), allowed)
        self._backbone = Backbone(folder.resolve(), self.settings.image_side)

    def describe(self) -> Iterator[str]:
        """Name the backbone, the classes and the noise."""
        assert self._backbone is not None
        yield (
            f"It trains a last layer on the backbone {quoted(str(self.settings.backbone))} "
            f"({self._backbone.digest[:12]} here), to tell {', '.join(map(quoted, self._classes))}."
        )
        yield "It reads each image and its label. Their features stay in this site's folder."
        yield from self._describe_release(head_recipe(self.settings))

    def check_data(self, path: Path) -> Checked:
        """Count the images that it will train on."""
        backbone = self._backbone
        assert backbone is not None
        images = read_images(path)
        labels = images.classes_of(self._classes)

        def pack() -> bytes:
            rows = Patients(backbone.features(images), labels, images.patients)
            return pack_features(rows, feature_digest(backbone, self._classes))

        line = f"{path} fits the plan. The training uses {len(images):,} images."
        # A feature needs no encoding, so it gets a tenth of a table's value.
        values = backbone.width * len(self._classes) // 10 + 1
        has_ids = images.patients is not None
        return Checked([line], len(images), values, has_ids, images.repeated_id, pack)

    def naming_patients(self, column: str | None) -> str:
        """Name the file's column."""
        return NAMING_PATIENTS

    def conduct(self, session: "Session", record: JobRecord, out: Path) -> list[str]:
        """Fetch the backbone, whose hash the sites compare with theirs, and train."""
        folder = fetch_backbone(str(self.settings.backbone), session.show, self._beside)
        self.settings = replace(self.settings, backbone=str(folder))
        return super().conduct(session, record, out)
