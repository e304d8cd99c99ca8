"""The constructors of the strategies that are named after their protocol, for both APIs."""

from collections.abc import Collection
from typing import TypedDict, Unpack

from flower_secure.averaging.layout import Scales
from flower_secure.privacy.sum_noise import SumNoise
from flower_secure.strategies.core import FilePath, StrategyCore, Wrapped


class Options(TypedDict, total=False):
    """The keyword arguments of `SecureStrategy` that every protocol takes."""

    min_sites: int | None
    bits: int | None
    keep: float
    noise: SumNoise | None
    max_norm: float | None
    roster: FilePath | None
    identity: FilePath | None
    passphrase_file: FilePath | None
    audit_log: FilePath | None
    transcripts: FilePath | None
    dropout: float
    corrupt: float
    total_metrics: Collection[str]
    timeout: float
    checkpoint: FilePath | None
    resume: bool
    check_strategy: bool
    extreme_metrics: Scales | None


class UsesSecretSharing(StrategyCore[Wrapped]):
    """Selects secret sharing."""

    def __init__(self, strategy: Wrapped | None = None, **options: Unpack[Options]) -> None:
        super().__init__(strategy, protocol="secret-share", **options)


class UsesPaillier(StrategyCore[Wrapped]):
    """Selects threshold Paillier."""

    def __init__(
        self,
        strategy: Wrapped | None = None,
        *,
        threshold: int | None = None,
        key_bits: int = 2048,
        scheme: str = "packed",
        key: FilePath | None = None,
        **options: Unpack[Options],
    ) -> None:
        own = {"threshold": threshold, "key_bits": key_bits, "scheme": scheme}
        super().__init__(strategy, protocol="paillier", protocol_options=own, key=key, **options)
