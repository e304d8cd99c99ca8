"""`flower-secure advise` beside measured rounds, on set-ups that its calibration does not run.

A round here is the real coordinator and real sites in one process, under a really dealt key, once
keys and ranges are set up: encoding, protecting, summing, opening and decoding generated updates.
Its time is CPU time with one core for each party: a site's, plus the coordinator's. It has no
training, no Flower and no network. Transfer time follows from the bytes, so those are compared.

Unlike the calibration's, these models have several tensors, and the sites have different updates,
unequal weights and a metric.
"""

import sys

import numpy as np

from flower_secure.simulations.overhead.advice import Situation, advise
from flower_secure.simulations.overhead.cost import TITLES, Cost, Network, Setup
from flower_secure.simulations.overhead.engine import FIRST_SITE, MeasuredRounds
from flower_secure.sums.site import Result

NETWORK = Network(bandwidth=100, coordinator_bandwidth=1000, latency=0.05)
SLOW_NETWORK = Network(bandwidth=5, coordinator_bandwidth=1000, latency=0.05)
SITUATIONS = (
    Situation(200, 50_000, NETWORK, 0.1, "confidential", "curious"),
    Situation(7, 8000, NETWORK, 0.0, "confidential", "curious", homomorphic=True),
    Situation(6, 3_000_000, NETWORK, 0.2, "confidential", "curious", homomorphic=True),
    Situation(12, 2_000_000, SLOW_NETWORK, 0.1, "confidential", "curious"),
)
TENSORS, ROUNDS, FACTOR = 4, 3, 2


def measure(setup: Setup) -> Cost:
    """Return the median of the rounds after the first."""
    rng = np.random.default_rng(1)
    size = setup.values // TENSORS
    model = {f"layer{at}": rng.normal(0, 0.05, size).astype("f4") for at in range(TENSORS)}
    cohort = range(FIRST_SITE, FIRST_SITE + setup.sites)
    results = {
        site: Result(
            int(rng.integers(500, 4000)),
            {name: start + rng.normal(0, 0.01, size).astype("f4") for name, start in model.items()},
            {"loss": 0.5},
        )
        for site in cohort
    }
    rounds = MeasuredRounds(setup)
    rounds.measure(model, results)
    rounds.silent = cohort[: setup.dropped]
    costs = [rounds.measure(model, results) for _ in range(ROUNDS)]
    return sorted(costs, key=lambda cost: cost.computing_seconds)[ROUNDS // 2]


def main() -> None:
    print(__doc__)
    worst = 1.0
    for situation in SITUATIONS:
        advice = advise(situation)
        setup = advice.setup
        predicted, measured = advice.costs[setup], measure(setup)
        print(
            f"{TITLES[setup.method]}, {setup.sites} sites ({setup.dropped} drop out) × "
            f"{setup.values:,} values, bits={setup.bits}"
        )
        for name in ("computing_seconds", "bytes_up", "bytes_down"):
            ours, real = getattr(predicted, name), getattr(measured, name)
            worst = max(worst, ours / real, real / ours)
            print(f"  {name:18} predicted {ours:9.3g}  measured {real:9.3g}  {ours / real:.2f}")
    print(f"The worst prediction is off by a factor of {worst:.2f}, and {FACTOR} is allowed.")
    sys.exit(worst > FACTOR)


if __name__ == "__main__":
    main()
