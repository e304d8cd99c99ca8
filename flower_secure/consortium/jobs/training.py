"""A plan for the packaged DP-SGD app as a job: on tables, or for a head on images."""

import hashlib
import json
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, cast

from pydantic import BaseModel, ConfigDict, Field

from flower_secure.analyses.study.plan import Members, SchemaFile, naming_in_plan
from flower_secure.consortium.jobs.base import (
    Checked,
    Job,
    holds_against,
    members_of,
    require_colluders,
    shared_schema,
)
from flower_secure.consortium.records import JobRecord
from flower_secure.consortium.wording import quoted
from flower_secure.errors import SettingError
from flower_secure.privacy.accounting import epsilon_at_two_sites
from flower_secure.privacy.sum_noise import Mode
from flower_secure.protocol.sizing import fewest_sites
from flower_secure.setting_checks import require_choice
from flower_secure.tables.features import encode
from flower_secure.tables.patients import Patients
from flower_secure.tables.schema import Schema, schema_text
from flower_secure.tables.snapshot import pack_features, pack_table
from flower_secure.tables.table import read_columns
from flower_secure.training.choices import MODELS, join_values, split_values
from flower_secure.training.head import feature_digest, head_recipe
from flower_secure.training.images.backbone import Backbone, fetch_backbone
from flower_secure.training.images.collection import NAMING_PATIENTS
from flower_secure.training.images.reading import read_images
from flower_secure.training.problem import IMAGES_FORMAT, Recipe
from flower_secure.training.progress import LISTENER, Failed, Finished
from flower_secure.training.settings import Settings
from flower_secure.training.summary import planned_events
from flower_secure.training.table_recipe import table_recipe
from flower_secure.training.tables import run_schema
from flower_secure.trust.approval import JOB_KEY, TRAINING_APP, Config, JobTerms
from flower_secure.trust.roster import Roster

if TYPE_CHECKING:
    from flower_secure.consortium.session import Session

TABLE = "training"
_KEYS = (
    *("label", "positive", "patient-column", "drop", "model", "public-size", "rounds", "seed"),
    *("aggregation", "scheme", "noise", "schedule", "colluders", "min-sites", "bits"),
    *("backbone", "image-side", "classes"),
)
# Settings that no plan can set. One that entered the hash would void every stored approval.
_UNHASHED = ("one-row-per-patient",)
# A round's work on a row, in values: so many for each feature, and some for the row itself.
_PASSES, _A_ROWS_OVERHEAD = {"logistic": 1, "mlp": 2}, 40
_Setting = Annotated[
    bool | int | float | str | list[str], Field(description="a number, a text or a list of texts")
]


class TrainingPlan(BaseModel):
    """The file as it is written. docs/how-to/running-a-consortium.md explains each key."""

    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False, alias_generator=str)

    format: int
    title: Annotated[str, Field(min_length=1, max_length=300)] = "Untitled training"
    schema_file: SchemaFile = None
    members: Members = ()
    epsilon: Annotated[float, Field(gt=0, strict=True)]
    delta: Annotated[float, Field(gt=0, lt=1, strict=True)] = 1e-5
    training: dict[str, _Setting]


class TrainingJob(Job):
    """It starts once a sum can be opened. After an interruption it goes on from its last round."""

    def __init__(self, plan: TrainingPlan, settings: Settings, roster: Roster) -> None:
        self._plan, self.settings = plan, settings
        members = members_of(roster, plan.members, settings.aggregation)
        self._least = max(settings.min_sites or 0, members.quorum, fewest_sites(members.full))
        self.needs_ceremony = settings.aggregation == "paillier"

    def _terms(self, shared: Settings, inputs: str, **more: Any) -> JobTerms:
        """Sites sign their run config, so `shared` must hold no path that differs among them."""
        plan = self._plan
        run_config = {k: value for k, value in shared.to_run_config().items() if k not in _UNHASHED}
        identity = json.dumps(
            [TABLE, plan.title, run_config, inputs, *plan.members], sort_keys=True
        )
        return JobTerms(
            job=hashlib.sha256(identity.encode()).hexdigest(),
            title=plan.title,
            epsilon=plan.epsilon,
            delta=plan.delta,
            noise=cast(Mode, shared.noise),
            members=plan.members,
            colluders=shared.colluders,
            min_sites=self._least,
            app=TRAINING_APP,
            run_config=run_config,
            **more,
        )

    def _describe_release(self, recipe: Recipe) -> Iterator[str]:
        settings = self.settings
        yield (
            f"In each of {settings.num_rounds} rounds a noised update leaves, and only as part of "
            f"a total over {self._least} hospitals or more."
        )
        twice = epsilon_at_two_sites(
            planned_events(settings, recipe), settings.delta, settings.noise
        )
        yield (
            f"It has ε = {settings.epsilon:g} and δ = {settings.delta:g} for each patient. A "
            f"patient who is in two hospitals' data has ε = {twice:.2f} in all."
        )
        yield holds_against(settings.noise, settings.colluders)

    def conduct(self, session: "Session", record: JobRecord, out: Path) -> list[str]:
        """Train, and write the model."""
        from flower_secure.flower import fab
        from flower_secure.training.coordinator import coordinate_deployment

        checkpoint = str(record.path(session.folder.jobs, ".safetensors"))
        settings = replace(
            self.settings, out=str(out), timeout=session.timeout, checkpoint=checkpoint
        )
        LISTENER.set(lambda event: isinstance(event, Failed | Finished) or session.show(event.text))
        bundle, overrides = fab.without_code({JOB_KEY: ""}), {JOB_KEY: self.terms.job}
        session.attempt(
            bundle,
            {**overrides},
            lambda grid, _: coordinate_deployment(grid, settings),
            self._least,
        )
        return []


class TableTraining(TrainingJob):
    """A model for the sites' tables."""

    def __init__(self, path: Path, plan: TrainingPlan, roster: Roster) -> None:
        shared_schema(path, plan.schema_file, plan.epsilon)
        schema_file = str((path.parent / str(plan.schema_file)).absolute())
        super().__init__(plan, plan_settings(plan, roster, {"schema": schema_file}), roster)
        self._schema = schema = run_schema(self.settings)
        self.terms = self._terms(
            replace(self.settings, schema="/schema.toml"),
            schema.digest.hex(),
            columns=tuple(c.name for c in (*schema.feature_columns, schema.label_column)),
            node_config={"model": self.settings.model},
            files={"schema": schema_text(schema)},
        )

    def describe(self) -> Iterator[str]:
        """Name the model, its columns and its noise."""
        settings, (*features, label) = self.settings, map(quoted, self.terms.columns)
        yield f"It trains the model {quoted(settings.model)} to predict {label}."
        yield f"It also reads these columns: {', '.join(features)}."
        if settings.model not in MODELS:
            yield "That model is code, which must be installed here, and which this site will run."
        yield from self._describe_release(table_recipe(settings))

    def check_data(self, path: Path) -> Checked:
        """Count the rows that it will train on."""
        return check_table(self._schema, self.settings.model, path)

    def naming_patients(self, column: str | None) -> str:
        """Name the plan's key."""
        place = f"under the plan's [{TABLE}]"
        return f"have the coordinator put {naming_in_plan(self._schema, column, place)}"


def check_table(schema: Schema, model: str, path: Path) -> Checked:
    """Read a site's data for a training."""
    table = read_columns(path, schema, None, as_one_site=True)
    # Each round does this, and here a table that is too large for it is refused in private.
    width = encode(table).features.shape[1]
    line = f"{path} fits the schema. The training uses {len(table):,} rows."
    values = _PASSES[model] * width + _A_ROWS_OVERHEAD if model in _PASSES else None
    return Checked.of(table, line, values, lambda: pack_table(table, with_lots=False))


def plan_settings(plan: TrainingPlan, roster: Roster, more: Config) -> Settings:
    """Fill a plan's settings in from the roster."""
    for key in plan.training:
        require_choice(f"a key of [{TABLE}]", key, _KEYS)
    members = members_of(roster, plan.members)
    config: Config = {"aggregation": "secret-share", "min-sites": members.quorum}
    if is_shared := plan.training.get("noise") == "distributed":
        config |= {"colluders": roster.colluders, "min-sites": members.full}
    config |= {
        k: str(join_values(v)) if isinstance(v, list) else v for k, v in plan.training.items()
    }
    config |= {"epsilon": plan.epsilon, "delta": plan.delta} | more
    settings = Settings.from_run_config(config | {"sites": members.full})
    if is_shared:
        require_colluders(settings.colluders, members)
    return settings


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
        images = read_images(path, as_one_site=True)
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
