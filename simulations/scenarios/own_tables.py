"""The user's tables as a problem. A deployment's coordinator has their schema, and no rows."""

from collections.abc import Iterator
from dataclasses import replace

from flower_secure.errors import FileError, SettingError
from flower_secure.simulations.app.settings import Settings
from flower_secure.simulations.models.problem import (
    ENCODING_KEY,
    MODEL_KEY,
    NAMED_SITES,
    NOT_COVERED,
    SCHEMA_KEY,
    Problem,
)
from flower_secure.simulations.models.table_models import table_training
from flower_secure.simulations.scenarios.table_schema import encoding_digest, run_schema
from flower_secure.tables import limits
from flower_secure.tables.drafting import GIVES_AWAY
from flower_secure.tables.features import feature_names
from flower_secure.tables.identifiers import require_separate_patients
from flower_secure.tables.patients import NOBODY, count_classes, pool
from flower_secure.tables.schema import Schema, require_reviewed, schema_text
from flower_secure.tables.sites import divide, read_sites, require_classes, split
from flower_secure.tables.table import Table

DRAFTED = (
    "The schema was drafted from the patients' rows, and ε does not cover that step: its ranges "
    "and categories are also in the model's file."
)
BY_ROW = "There is no patient column, so each row counts as a patient."
BY_PATIENT = (
    "Under noise a patient's rows count as one in training, and the scores count rows. In setting "
    "the mean risk, a patient counts as several rows only as far as the noise allows."
)


def load(settings: Settings) -> Problem:
    schema = run_schema(settings)
    if not settings.files:
        require_reviewed(schema, settings.schema_file)
        return _without_rows(settings, schema)
    sites = _read_sites(settings, schema)
    training, tests = zip(*(split(site, settings.seed) for site in sites), strict=True)
    if min(count_classes(training), count_classes(tests)) < 2:
        raise FileError(
            f"{', '.join(map(str, settings.files))}, column {schema.label!r}: too few patients "
            "are outside the largest class to have some in both training and test, with this seed"
        )
    problem = _without_rows(replace(settings, sites=len(sites)), schema)
    uncovered = [NAMED_SITES] * (schema.site_column is not None)
    return replace(
        problem,
        sites=training,
        test=pool(tests),
        names=[site.name for site in sites],
        site_tests=tests,
        notes=[*problem.notes, *uncovered, NOT_COVERED],
        is_covered=not (uncovered or schema.drafted),
        file_notes=[*(note for site in sites for note in site.notes), *_draft_notes(schema)],
    )


def _without_rows(settings: Settings, schema: Schema) -> Problem:
    if not feature_names(schema):
        reasons = "".join(f". {note.rstrip('.')}" for note in _draft_notes(schema))
        raise FileError(f"the schema leaves no number or category to learn from{reasons}")
    used = [column.name for column in schema.feature_columns]
    read = {*used, schema.label_column.name}
    model, recipe = table_training(settings, schema)
    return Problem(
        title=f"Predicting {schema.label!r} from your tables",
        generated=False,
        sites=[],
        test=NOBODY,
        model=model,
        recipe=recipe,
        classes=schema.classes,
        columns_used=used,
        columns_left_out=[c.name for c in schema.columns if c.name not in read],
        drafted_schema=schema.drafted,
        unit_name=None if schema.patient_column or settings.is_deployment else "row at one site",
        notes=list(_notes(schema)),
        metadata={
            SCHEMA_KEY: schema_text(schema),
            MODEL_KEY: settings.model,
            ENCODING_KEY: encoding_digest(schema),
        },
    )


def _read_sites(settings: Settings, schema: Schema) -> list[Table]:
    sites = read_sites(settings.files, schema)
    for site in () if settings.one_row_per_patient else sites:
        require_separate_patients(site.path, site.repeated_id, "name it with --patient-column")
    require_classes(sites)
    # One process holds all the sites, so the limit for one table is for their sum.
    values = sum(map(len, sites)) * len(feature_names(schema))
    what = "values when encoded" + " with the other files" * (len(settings.files) > 1)
    limits.check(settings.files[0], values, limits.FEATURE_VALUES, what)
    if len(settings.files) == 1 and schema.site_column is None:
        return divide(sites[0], settings.num_sites, settings.seed, settings.skew)
    if settings.skew is not None:
        raise SettingError("skew", settings.skew, "left unset, unless one file is to be split")
    if len(sites) < 2:
        raise FileError(
            f"{sites[0].path}, column {schema.site_column!r}: it names one site, and a federation "
            "needs two"
        )
    if settings.sites not in (None, len(sites)):
        raise SettingError("sites", settings.sites, f"the number in the data, {len(sites)}")
    return sites


def _notes(schema: Schema) -> Iterator[str]:
    if schema.drafted:
        yield DRAFTED
    yield BY_ROW if schema.patient_column is None else BY_PATIENT
    if len(schema.classes) == 2:
        yield f"The risk is that of {schema.label!r} being {schema.classes[1]!r}."


def _draft_notes(schema: Schema) -> Iterator[str]:
    for column in schema.columns:
        if not column.is_read and column.note.startswith(GIVES_AWAY):
            yield f"{column.name!r}: {column.note}"
