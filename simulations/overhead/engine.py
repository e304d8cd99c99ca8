"""Rounds of the real engine in one process, on generated updates and with keys for timing only.

The search for safe primes takes minutes at 4096 bits. Encrypting and opening cost the same under
ordinary primes of the same size, but the threshold scheme's proof needs safe ones: these keys
protect generated numbers only, and are never stored.
"""

import logging
import secrets
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from functools import cache
from statistics import fmean, median
from typing import Any

import gmpy2
import numpy as np
from numpy.typing import NDArray

from flower_secure.averaging.coordinator import AveragingCoordinator
from flower_secure.averaging.layout import AveragingOptions
from flower_secure.averaging.mean import Mean
from flower_secure.averaging.site import SUM_KINDS
from flower_secure.crypto import channel, threshold
from flower_secure.crypto.paillier import PublicKey
from flower_secure.crypto.threshold import KeyShare, ThresholdKey
from flower_secure.encoding.model import Model
from flower_secure.errors import WireError
from flower_secure.protocol import wire
from flower_secure.protocol.base import CoordinatorProtocol
from flower_secure.protocol.paillier import Deal, Dealt, Key, PaillierCoordinator
from flower_secure.protocol.secret_share import SecretShareCoordinator
from flower_secure.protocol.wire import Frame
from flower_secure.simulations.overhead.cost import SECRET_SHARE, Cost, Setup, timed
from flower_secure.sums.in_process import InProcess
from flower_secure.sums.messages import TRAIN
from flower_secure.sums.site import Result

WEIGHT, LARGEST_CHANGE = 100, 0.03
# Flower's node ids are this long, and every plan lists them.
FIRST_SITE = 1 << 63
_WARM_UP_VALUES = 64


class InMemory(InProcess):
    """Runs rounds in which each site's result is given."""

    kinds = SUM_KINDS
    coordinator: AveragingCoordinator

    def __init__(self, protocol: CoordinatorProtocol[Any], options: AveragingOptions) -> None:
        super().__init__(AveragingCoordinator(protocol, options))

    def average(
        self, model: Model, results: Sequence[Result] | Mapping[int, Result], purpose: str = TRAIN
    ) -> Mean:
        """Run a round. The sites of a list of results count from 1."""
        self._given = results if isinstance(results, Mapping) else dict(enumerate(results, 1))
        return self._carry(self.coordinator.average(self._call(model, purpose), model))


def protocol_for(setup: Setup) -> CoordinatorProtocol[Any]:
    if setup.method == SECRET_SHARE:
        return SecretShareCoordinator(setup.risks)
    return PaillierCoordinator(None, setup.key_bits, setup.method, setup.risks)


def generated_update(values: int) -> NDArray[np.float32]:
    uniform = np.random.default_rng(0).random(values, np.float32)
    return (2 * uniform - 1) * np.float32(LARGEST_CHANGE)


class MeasuredRounds(InMemory):
    """Rounds with their cost, in which the `silent` sites get their requests and do not answer."""

    def __init__(self, setup: Setup) -> None:
        super().__init__(protocol_for(setup), AveragingOptions(bits=setup.bits))
        self.silent: Collection[int] = ()

    def transmit(self, site: int, frame: bytes) -> Sequence[Frame]:
        return [] if site in self.silent else super().transmit(site, frame)

    def measure(self, model: Model, results: Mapping[int, Result]) -> Cost:
        """Run a round."""
        self.average(model, results)
        report = self.report
        # The sites of an exchange do the same work, so their median is that work without noise.
        exchanges = (
            median(time for site, time in seconds.items() if site not in self.silent)
            for seconds in self.site_seconds
        )
        return Cost(
            site_seconds=sum(exchanges),
            coordinator_seconds=self.coordinator_seconds,
            bytes_up=max(report.bytes_up.values()),
            bytes_down=max(report.bytes_down.values()),
            coordinator_bytes=sum(report.bytes_up.values()) + sum(report.bytes_down.values()),
            exchanges=report.exchanges,
        )


class _WithTimingKey(MeasuredRounds):
    """Answers for the dealer, to spare it the search for safe primes."""

    def deliver(self, site: int, frame: Frame) -> bytes:
        if self.round == 1:
            with suppress(WireError):
                return wire.encode(_deal(wire.decode(frame, Deal)), wire.digest_of(frame))
        return super().deliver(site, frame)


def measure_engine(setup: Setup, repeats: int = 1) -> Cost:
    """Settle keys and ranges on a tiny model, then return the fastest of the rounds."""
    rounds = _WithTimingKey(setup)
    cohort = range(FIRST_SITE, FIRST_SITE + setup.sites)

    def run(values: int) -> Cost:
        # One array serves all sites: the cost does not depend on whose numbers they are.
        result = Result(WEIGHT, {"weights": generated_update(values)})
        model = {"weights": np.zeros(values, np.float32)}
        return rounds.measure(model, dict.fromkeys(cohort, result))

    with _without_warnings():
        run(_WARM_UP_VALUES)
        rounds.silent = cohort[: setup.dropped]
        costs = [run(setup.values) for _ in range(repeats)]
    return min(costs, key=lambda cost: cost.computing_seconds)


def _deal(request: Deal) -> Dealt:
    dealt, shares = timing_key(request.key_bits, len(request.holders), request.threshold)
    key, size = Key.of(dealt), dealt.public.size
    sealed = tuple(
        channel.seal(share.value.to_bytes(size), holder.key, key.share_label(share.holder))
        for share, holder in zip(shares, request.holders, strict=True)
    )
    return Dealt(key=key, sealed_shares=sealed)


@contextmanager
def _without_warnings() -> Iterator[None]:
    """The engine's note on slow rounds is beside the point for generated data."""
    log = logging.getLogger("flwr.secure")
    level = log.level
    log.setLevel(logging.ERROR)
    try:
        yield
    finally:
        log.setLevel(level)


@cache
def ordinary_primes(key_bits: int) -> tuple[int, int]:
    """Return two primes whose product has this many bits."""
    bits = key_bits // 2
    starts = (secrets.randbits(bits - 3) | (3 << (bits - 2)) for _ in range(2))
    first, second = (int(gmpy2.next_prime(start)) for start in starts)
    return first, second


@cache
def timing_key(key_bits: int, holders: int, needed: int) -> tuple[ThresholdKey, list[KeyShare]]:
    """Deal a key like `threshold.deal`, from ordinary primes."""
    first, second = ordinary_primes(key_bits)
    modulus, order = first * second, (first // 2) * (second // 2)
    terms = [secrets.randbelow(order) for _ in range(needed - 1)] + [pow(modulus, -1, order)]
    shares = []
    for holder in range(holders):
        value = 0
        for term in terms:
            value = value * (holder + 1) + term
        shares.append(KeyShare(holder, value % order))
    # A fixed base lets the keys of one size share their table of powers.
    base = -pow(3, modulus // 2 * 2, modulus) % modulus
    return ThresholdKey(PublicKey(modulus, base), holders, needed), shares


def dealing_seconds(key_bits: int, draws: int) -> float:
    """Return the mean time to deal a real key. One draw can take several times another."""
    return fmean(timed(lambda: threshold.deal(key_bits, 5, 3))[1] for _ in range(draws))


def dealing_effort(key_bits: int) -> float:
    """Return what that time is proportional to: one number in about bits² is a safe prime."""
    prime = ordinary_primes(key_bits)[0]
    return key_bits**2 * timed(lambda: gmpy2.powmod_sec(2, prime - 1, prime), repeats=5)[1]
