"""The strategy that a run's settings name."""

from functools import partial
from pathlib import Path

from flower_secure.errors import SettingError
from flower_secure.privacy.sum_noise import SumNoise
from flower_secure.simulations.app.baseline import PlainFedAvg
from flower_secure.simulations.app.participation import FedAvgInTurns
from flower_secure.simulations.app.settings import SUM_NOISES, Settings
from flower_secure.simulations.models.recipe import Recipe
from flower_secure.simulations.models.table_recipe import Steering
from flower_secure.strategies import PaillierStrategy, PatientNoise, SecretShareStrategy, SiteNoise
from flower_secure.strategies.core import Options

ReportingStrategy = PaillierStrategy | SecretShareStrategy | PlainFedAvg


def build_strategy(
    settings: Settings, recipe: Recipe, audit_log: Path | None = None
) -> ReportingStrategy:
    """Raises SettingError, with the run config's spelling, for a value that it does not take."""
    try:
        return _build(settings, recipe, audit_log)
    except SettingError as error:
        name, value, allowed = error.args
        raise SettingError(name.replace("_", "-"), value, allowed) from None


def steering_of(settings: Settings, recipe: Recipe) -> Steering | None:
    """Give the coordinator's half of a recipe that has one."""
    return None if recipe.steered is None else Steering(settings, recipe, recipe.steered)


def _build(settings: Settings, recipe: Recipe, audit_log: Path | None) -> ReportingStrategy:
    if settings.aggregation == "plain":
        return PlainFedAvg(settings.cohort_size, audit_log, steering_of(settings, recipe))
    fedavg = FedAvgInTurns(settings.cohort_size, steering_of(settings, recipe))
    options = Options(
        min_sites=settings.min_sites,
        bits=settings.bits,
        keep=settings.keep,
        noise=_sum_noise(settings, recipe),
        audit_log=audit_log,
        timeout=settings.timeout,
        roster=settings.roster,
        identity=settings.identity,
        passphrase_file=settings.passphrase_file,
        checkpoint=settings.checkpoint,
        resume=settings.checkpoint is not None,
    )
    if settings.dropout:
        options["dropout"] = settings.dropout
    if settings.aggregation == "secret-share":
        return SecretShareStrategy(fedavg, **options)
    return PaillierStrategy(
        fedavg,
        threshold=settings.threshold,
        key_bits=settings.key_bits,
        scheme=settings.scheme,
        key=settings.key,
        **options,
    )


def _sum_noise(settings: Settings, recipe: Recipe) -> SumNoise | None:
    """Return None where there is no noise, or where each site's `DPClient` adds it."""
    if settings.noise != "off" and settings.preset.unit == "site":
        return SiteNoise(
            mode=settings.noise,
            epsilon=settings.epsilon,
            delta=settings.delta,
            rounds=settings.turns,
            schedule=settings.schedule,
            colluders=settings.colluders,
            clipping_norm=recipe.clipping_norm,
        )
    if settings.noise not in SUM_NOISES:
        return None
    return PatientNoise(
        mode=settings.noise,
        epsilon=settings.epsilon,
        delta=settings.delta,
        rounds=settings.num_rounds,
        schedule=settings.schedule,
        colluders=settings.colluders,
        public_size=recipe.public_size,
        sample_rate=recipe.sample_rate,
        clipping_norm=recipe.clipping_norm,
        learning_rate=partial(recipe.learning_rate, rounds=settings.num_rounds),
        momentum=recipe.momentum,
    )
