"""The app's settings, for the command line and for the run config. `declared` lists them."""

from flower_secure.simulations.app.settings.checked import (
    RunConfig,
    Settings,
    default_run_config,
    names_study,
)
from flower_secure.simulations.app.settings.choices import (
    COLUMN_SETTINGS,
    MODELS,
    NO_LEDGER,
    SCHEDULES,
    SCHEMES,
    SITES_KEY,
    STUDY_KEY,
    SUM_NOISES,
    TABLES,
)
from flower_secure.simulations.app.settings.declared import MOST_IMAGE_SIDE
from flower_secure.simulations.app.settings.lists import join_files, join_values, split_values

__all__ = [
    "COLUMN_SETTINGS",
    "MODELS",
    "MOST_IMAGE_SIDE",
    "NO_LEDGER",
    "SCHEDULES",
    "SCHEMES",
    "SITES_KEY",
    "STUDY_KEY",
    "SUM_NOISES",
    "TABLES",
    "RunConfig",
    "Settings",
    "default_run_config",
    "join_files",
    "join_values",
    "names_study",
    "split_values",
]
