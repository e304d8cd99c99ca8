"""A round's cost, from a few seconds of measuring on this machine.

The cryptography is timed on a sample, at the set-up's own modulus, key and committee. What the
engine adds to it (encoding, checks, digests, messages) comes from four small real rounds.
"""

from dataclasses import dataclass, replace
from functools import cache

from flower_secure.simulations.overhead.baselines import BASELINES, baseline_cost
from flower_secure.simulations.overhead.cost import (
    PLAIN,
    SECRET_SHARE,
    TEXTBOOK_PAILLIER,
    TEXTBOOK_SHARES,
    Cost,
    Setup,
)
from flower_secure.simulations.overhead.engine import measure_engine
from flower_secure.simulations.overhead.kernels import Workload, crypto_cost

SMALL = Setup(SECRET_SHARE, sites=3, values=100)
CROWDED = replace(SMALL, sites=16)
LONG = replace(SMALL, values=400_000)
LONG_AND_CROWDED = replace(LONG, sites=8)
_BASELINE_VALUES = {PLAIN: 1 << 18, TEXTBOOK_SHARES: 1 << 16, TEXTBOOK_PAILLIER: 4}
_REPEATS = 3


@dataclass(frozen=True)
class _Line:
    """Seconds that grow with a count."""

    fixed: float
    each: float

    @classmethod
    def through(cls, few: tuple[int, float], many: tuple[int, float]) -> "_Line":
        """Noise must not make either term negative."""
        each = max(0.0, (many[1] - few[1]) / (many[0] - few[0]))
        return cls(max(0.0, few[1] - each * few[0]), each)

    def at(self, count: float) -> float:
        return self.fixed + self.each * count


def predict(setup: Setup, pinned: bool = False) -> Cost:
    """Predict a round's cost.

    With `pinned`, the result is a lower bound: it has no signatures and no proofs.
    """
    if setup.method in BASELINES:
        return _predict_baseline(setup)
    shape = Workload(setup, pinned)
    crypto, neighbours = crypto_cost(shape, sampled=True), shape.graph[0]
    site_messages, coordinator_messages = _message_seconds()
    site_value, coordinator_value = _value_seconds(setup.bits)
    site = site_messages.at(neighbours) + setup.values * site_value
    coordinator = setup.sites * coordinator_messages.at(neighbours)
    # For each site the coordinator hashes a reply, whose length goes with the modulus.
    widening = shape.wire_bits / Workload(replace(LONG, bits=setup.bits)).wire_bits
    coordinator += setup.values * coordinator_value.at(setup.survivors * widening)
    return shape.cost(crypto.site_seconds + site, crypto.coordinator_seconds + coordinator)


def _beyond_crypto(probe: Setup) -> tuple[float, float]:
    """Return what a real round adds to its cryptography, at a site and at the coordinator."""
    whole, crypto = measure_engine(probe, _REPEATS), crypto_cost(Workload(probe), sampled=True)
    return (
        max(0.0, whole.site_seconds - crypto.site_seconds),
        max(0.0, whole.coordinator_seconds - crypto.coordinator_seconds),
    )


@cache
def _message_seconds() -> tuple[_Line, _Line]:
    """By neighbours: a site's time, and the coordinator's for each site."""
    site, coordinator = [], []
    for probe in (SMALL, CROWDED):
        at_site, at_coordinator = _beyond_crypto(probe)
        site.append((probe.sites - 1, at_site))
        coordinator.append((probe.sites - 1, at_coordinator / probe.sites))
    return _Line.through(*site), _Line.through(*coordinator)


@cache
def _value_seconds(bits: int | None) -> tuple[float, _Line]:
    """For each value: a site's time, and the coordinator's by sites."""
    site_messages, coordinator_messages = _message_seconds()
    site, coordinator = [], []
    for probe in (LONG, LONG_AND_CROWDED):
        at_site, at_coordinator = _beyond_crypto(replace(probe, bits=bits))
        at_site -= site_messages.at(probe.sites - 1)
        at_coordinator -= probe.sites * coordinator_messages.at(probe.sites - 1)
        site.append(max(0.0, at_site) / probe.values)
        coordinator.append((probe.sites, at_coordinator / probe.values))
    return min(site), _Line.through(*coordinator)


@cache
def _baseline_probe(method: str, key_bits: int, sites: int) -> Cost:
    probe = Setup(method, sites, _BASELINE_VALUES[method], key_bits)
    costs = (BASELINES[method](probe)[1] for _ in range(_REPEATS))
    return min(costs, key=lambda cost: cost.computing_seconds)


def _predict_baseline(setup: Setup) -> Cost:
    longer = setup.values / _BASELINE_VALUES[setup.method]
    # Textbook Paillier decrypts once however many sites there are, so it is probed with them all.
    sites = setup.sites if setup.method == TEXTBOOK_PAILLIER else 5
    probe = _baseline_probe(setup.method, setup.key_bits, sites)
    peers = (setup.sites - 1) / (sites - 1) if setup.method == TEXTBOOK_SHARES else 1
    return baseline_cost(
        setup,
        probe.site_seconds * longer * peers,
        probe.coordinator_seconds * longer * setup.sites / sites,
    )
