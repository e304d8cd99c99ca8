"""Rounds of the real engine, in one process, on generated updates."""

import logging
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from statistics import median
from typing import Any

import numpy as np
from numpy.typing import NDArray

from flower_secure.averaging.layout import AveragingOptions
from flower_secure.crypto import channel
from flower_secure.encoding.model import Model
from flower_secure.errors import WireError
from flower_secure.protocol import wire
from flower_secure.protocol.base import CoordinatorProtocol
from flower_secure.protocol.paillier import Deal, Dealt, Key, PaillierCoordinator
from flower_secure.protocol.secret_share import SecretShareCoordinator
from flower_secure.protocol.wire import Frame
from flower_secure.simulations.launch.in_memory import InMemory
from flower_secure.simulations.overhead.cost import SECRET_SHARE, Cost, Setup
from flower_secure.simulations.overhead.keys import timing_key
from flower_secure.sums.site import Result

WEIGHT, LARGEST_CHANGE = 100, 0.03
# Flower's node ids are this long, and every plan lists them.
FIRST_SITE = 1 << 63
_WARM_UP_VALUES = 64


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
