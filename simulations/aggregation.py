"""The strategy that a run's settings name."""

from functools import partial

from flwr.serverapp.strategy import FedAvg

from flower_secure.errors import SettingError
from flower_secure.simulations.baseline import PlainFedAvg
from flower_secure.simulations.recipe import Recipe
from flower_secure.simulations.settings import SUM_NOISES, Settings
from flower_secure.strategies import PaillierStrategy, PatientNoise, SecretShareStrategy

ReportingStrategy = PaillierStrategy | SecretShareStrategy | PlainFedAvg


def build_strategy(settings: Settings, recipe: Recipe) -> ReportingStrategy:
    """Raises SettingError, with the run config's spelling, for a value that it does not take."""
    try:
        return _build(settings, recipe)
    except SettingError as error:
        name, value, allowed = error.args
        raise SettingError(name.replace("_", "-"), value, allowed) from None


def _build(settings: Settings, recipe: Recipe) -> ReportingStrategy:
    if settings.aggregation == "plain":
        return PlainFedAvg()
    # The coordinator scores the model on public test rows, so the sites evaluate nothing.
    fedavg = FedAvg(fraction_evaluate=0.0)
    noise = _sum_noise(settings, recipe) if settings.noise in SUM_NOISES else None
    if settings.aggregation == "secret-share":
        return SecretShareStrategy(
            fedavg, min_sites=settings.min_sites, bits=settings.bits, noise=noise
        )
    return PaillierStrategy(
        fedavg,
        min_sites=settings.min_sites,
        threshold=settings.threshold,
        key_bits=settings.key_bits,
        bits=settings.bits,
        noise=noise,
    )


def _sum_noise(settings: Settings, recipe: Recipe) -> PatientNoise:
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
    )
