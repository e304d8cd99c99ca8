"""The user's tables, divided among virtual sites."""

from dataclasses import replace

from flower_secure.errors import FileError, SettingError
from flower_secure.tables import limits
from flower_secure.tables.features import feature_names
from flower_secure.tables.identifiers import require_separate_patients
from flower_secure.tables.patients import count_classes, pool
from flower_secure.tables.schema import Schema
from flower_secure.tables.sites import divide, read_sites, require_classes, split
from flower_secure.tables.table import Table
from flower_secure.training.problem import Problem
from flower_secure.training.settings import Settings
from flower_secure.training.tables import draft_notes, run_schema, table_problem

NAMED_SITES = "The sites are those that the rows name, and ε does not cover which there are."
# A note for every problem on the user's files.
NOT_COVERED = "ε covers the model. It does not cover the scores, the report or the logs."


def load_tables(settings: Settings) -> Problem:
    """Read the tables, and hold some of each site's patients out."""
    schema = run_schema(settings)
    sites = _read_sites(settings, schema)
    training, tests = zip(*(split(site, settings.seed) for site in sites), strict=True)
    if min(count_classes(training), count_classes(tests)) < 2:
        raise FileError(
            f"{', '.join(map(str, settings.files))}, column {schema.label!r}: too few patients "
            "are outside the largest class to have some in both training and test, with this seed"
        )
    problem = table_problem(replace(settings, sites=len(sites)), schema)
    uncovered = [NAMED_SITES] * (schema.site_column is not None)
    return replace(
        problem,
        sites=training,
        test=pool(tests),
        names=[site.name for site in sites],
        site_tests=tests,
        notes=[*problem.notes, *uncovered, NOT_COVERED],
        is_covered=not (uncovered or schema.drafted),
        file_notes=[*(note for site in sites for note in site.notes), *draft_notes(schema)],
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
