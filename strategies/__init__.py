"""The coordinator's side, for Flower's message API. `strategies.legacy` has the same names."""

from flower_secure.rounds.report import RoundReport
from flower_secure.strategies.message import PaillierStrategy, SecretShareStrategy

__all__ = ["PaillierStrategy", "RoundReport", "SecretShareStrategy"]
