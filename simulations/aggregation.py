"""The strategy that a run's settings name."""

from flwr.serverapp.strategy import FedAvg

from flower_secure.errors import SettingError
from flower_secure.simulations.baseline import PlainFedAvg
from flower_secure.simulations.settings import Settings
from flower_secure.strategies import PaillierStrategy, SecretShareStrategy

ReportingStrategy = PaillierStrategy | SecretShareStrategy | PlainFedAvg


def build_strategy(settings: Settings) -> ReportingStrategy:
    """Raises SettingError, with the run config's spelling, for a value that it does not take."""
    try:
        return _build(settings)
    except SettingError as error:
        name, value, allowed = error.args
        raise SettingError(name.replace("_", "-"), value, allowed) from None


def _build(settings: Settings) -> ReportingStrategy:
    if settings.aggregation == "plain":
        return PlainFedAvg()
    # The coordinator scores the model on public test rows, so the sites evaluate nothing.
    fedavg = FedAvg(fraction_evaluate=0.0)
    if settings.aggregation == "secret-share":
        return SecretShareStrategy(fedavg, min_sites=settings.min_sites, bits=settings.bits)
    return PaillierStrategy(
        fedavg,
        min_sites=settings.min_sites,
        threshold=settings.threshold,
        key_bits=settings.key_bits,
        bits=settings.bits,
    )
