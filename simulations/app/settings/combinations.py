"""The limits of settings that depend on other settings."""

import math
from dataclasses import fields

from flower_secure.errors import SettingError
from flower_secure.simulations.app.settings.choices import (
    IMAGING,
    NO_LEDGER,
    TABLES,
)
from flower_secure.simulations.app.settings.declaration import (
    Limits,
    declaration_of,
    key_of,
    whole,
)
from flower_secure.simulations.app.settings.declared import Declared
from flower_secure.simulations.app.settings.lists import split_values
from flower_secure.simulations.scenarios.catalogue import SCENARIOS, Scenario


def check_combinations(settings: Declared) -> None:
    """Raise SettingError for the first that is broken. Each setting's own limits hold already."""
    _check_noise(settings)
    _check_data(settings)
    _check_classes(settings)
    if settings.is_deployment:
        _check_deployment(settings)
    elif settings.scenario == TABLES and settings.schema is None and settings.label is None:
        raise SettingError("label", None, "the column to predict, unless a schema names it")
    _check_cohort(settings)
    _check_ledger_cap(settings)
    _refuse_ignored_settings(settings)


def _check_noise(settings: Declared) -> None:
    # Noise for whole sites is the mod's to add, in every mode.
    unaided = ("local", "off") if settings.preset.unit == "patient" else ("off",)
    if settings.aggregation == "plain" and settings.noise not in unaided:
        allowed = f"{' or '.join(unaided)} with plain aggregation in scenario {settings.scenario}"
        raise SettingError("noise", settings.noise, allowed)


def _check_data(settings: Declared) -> None:
    if settings.data is None:
        return
    if not settings.preset.module_for_files:
        takers = " or ".join(name for name, each in SCENARIOS.items() if each.module_for_files)
        raise SettingError("data", settings.data, f"left unset, unless the scenario is {takers}")
    most = settings.preset.most_sites
    if not (isinstance(settings.data, str) and settings.data and len(settings.named_files) <= most):
        raise SettingError("data", settings.data, f"from 1 to {most} files")
    files = settings.named_files
    if any(path.suffix.lower() == ".sql" for path in files):
        raise SettingError(
            "data", settings.data, "no query, which each virtual site would run anew"
        )
    # Only a table can say which site a row is from.
    is_one_site_each = len(files) > 1 and all(path.suffix == ".npz" for path in files)
    if is_one_site_each and settings.sites not in (None, len(files)):
        raise SettingError("sites", settings.sites, f"the number of files, {len(files)}")


def _check_classes(settings: Declared) -> None:
    names = [name.casefold() for name in split_values(settings.classes)]
    if settings.classes is not None and not 2 <= len(set(names)) == len(names):
        raise SettingError("classes", settings.classes, "two or more different names")


def _check_deployment(settings: Declared) -> None:
    when = f"where the sites have their own {'images' if settings.has_backbone else 'tables'}"
    if settings.has_backbone and settings.classes is None:
        raise SettingError("data", None, f"your images, or else classes must be set {when}")
    if settings.scenario == TABLES and settings.schema is None:
        raise SettingError("data", None, f"your tables, or else schema must be set {when}")
    if settings.aggregation == "plain":
        raise SettingError("aggregation", "plain", f"paillier or secret-share {when}")
    if settings.noise == "off":
        raise SettingError("noise", "off", f"local, distributed or central {when}")


def _check_cohort(settings: Declared) -> None:
    if settings.sites is not None:
        whole(2, settings.preset.most_sites).require("sites", settings.sites)
    # Both go by the round's number, and take every site to be in every round.
    if settings.fraction < 1 and (settings.sums_gradients or settings.schedule != "constant"):
        when = (
            f"{settings.noise} noise"
            if settings.sums_gradients
            else f"a {settings.schedule} schedule"
        )
        raise SettingError("fraction", settings.fraction, f"1 with {when}")
    cohort = settings.sites and settings.cohort_size
    means = " (the number of sites)" if cohort == settings.sites else " (the sites in a round)"
    for name, count in (("min-sites", settings.min_sites), ("threshold", settings.threshold)):
        if count is not None:
            whole(2, cohort, means).require(name, count)
    least_sites = settings.min_sites or cohort
    fewer = f" (one less than {'min-sites' if settings.min_sites else 'the sites in a round'})"
    whole(0, least_sites - 1 if least_sites else None, fewer).require(
        "colluders", settings.colluders
    )


def _check_ledger_cap(settings: Declared) -> None:
    if settings.ledger_cap is not None:
        allowed = f"a finite number, no less than the run's epsilon of {settings.epsilon:g}"
        limits = Limits(float, allowed, ge=settings.epsilon, lt=math.inf)
        limits.require("ledger-cap", settings.ledger_cap)


def _refuse_ignored_settings(settings: Declared) -> None:
    aggregation, noise = f"with {settings.aggregation} aggregation", f"with noise {settings.noise}"
    unset = {field.name: field.default for field in fields(settings)}
    unset |= {"scheme": Scenario.scheme, "colluders": 0}
    of_tables = [field.name for field in fields(settings) if declaration_of(field).of_tables]
    deployed = [field.name for field in fields(settings) if declaration_of(field).of_deployment]
    for ignored, when, names in (
        (not settings.is_deployment, "where the sites are simulated", deployed),
        (settings.scenario != TABLES, f"in scenario {settings.scenario}", of_tables),
        (settings.scenario != IMAGING, f"in scenario {settings.scenario}", ("backbone", "classes")),
        (not settings.has_backbone, "without a backbone", ("image_side", "features")),
        (
            not (settings.data or settings.is_deployment),
            "with built-in data",
            ("public_size", "classes", "one_row_per_patient"),
        ),
        (settings.is_deployment, "without data", ("skew", "ledger", "ledger_cap", "features")),
        (settings.is_deployment, "where each site declares it itself", ("one_row_per_patient",)),
        (
            settings.aggregation != "paillier",
            aggregation,
            ("threshold", "key_bits", "scheme", "key"),
        ),
        (settings.aggregation == "plain", aggregation, ("min_sites", "bits", "keep")),
        (settings.noise != "distributed", noise, ("colluders",)),
        (settings.noise == "off", noise, ("schedule", "ledger", "ledger_cap")),
        (settings.ledger == NO_LEDGER, "where no ledger is kept", ("ledger_cap",)),
    ):
        for name in names:
            if ignored and (value := getattr(settings, name)) != unset[name]:
                raise SettingError(key_of(name), value, f"left unset {when}")
