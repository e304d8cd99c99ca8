"""The coordinator's side, for Flower's message API. `strategies.legacy` has the same names."""

from flower_secure.privacy.sum_noise import PatientNoise, SiteNoise
from flower_secure.strategies.message import PaillierStrategy, SecretShareStrategy, SecureStrategy
from flower_secure.sums.round import RoundReport

__all__ = [
    "PaillierStrategy",
    "PatientNoise",
    "RoundReport",
    "SecretShareStrategy",
    "SecureStrategy",
    "SiteNoise",
]
