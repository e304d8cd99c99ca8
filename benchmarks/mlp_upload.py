"""Five sites and a generated update of the 784-128-10 MLP: encryption beside phe, and bytes up."""

import time

import numpy as np
import phe

from flower_secure.protocol.paillier.coordinator import PaillierCoordinator
from flower_secure.protocol.secret_share.coordinator import SecretShareCoordinator
from flower_secure.protocol.sizing import Risks
from flower_secure.rounds.settings import Settings
from flower_secure.rounds.work import Result
from flower_secure.simulations.in_memory import InMemory

SHAPES = {"0.weight": (128, 784), "0.bias": (128,), "2.weight": (10, 128), "2.bias": (10,)}
WEIGHTS = (4000, 2500, 2000, 1000, 500)
PHE_VALUES = 200


def main() -> None:
    rng = np.random.default_rng(0)
    model = {name: rng.normal(0, 0.05, shape).astype("f4") for name, shape in SHAPES.items()}
    values = sum(tensor.size for tensor in model.values())
    results = [
        Result(
            weight,
            {
                name: start + rng.normal(0, 0.01, start.shape).astype("f4")
                for name, start in model.items()
            },
            {"loss": 0.5},
        )
        for weight in WEIGHTS
    ]

    public, _ = phe.generate_paillier_keypair(n_length=2048)
    started = time.process_time()
    for value in model["0.weight"].ravel()[:PHE_VALUES].tolist():
        public.encrypt(value)
    theirs = (time.process_time() - started) / PHE_VALUES * values
    print(f"phe, value by value: {theirs:.0f} s (extrapolated from {PHE_VALUES} values)")

    paillier = InMemory(PaillierCoordinator(None, 2048, "packed", Risks()), Settings())
    paillier.average(model, results)
    # The sites share this process, so the first of them builds the table of powers.
    cold = max(paillier.site_seconds[-2].values())
    paillier.average(model, results)
    warm = max(paillier.site_seconds[0].values())
    print(f"Paillier site, building its table: {cold:.2f} s, {theirs / cold:.0f} times faster")
    print(f"Paillier site, table kept: {warm:.2f} s, {theirs / warm:.0f} times faster")
    contribution, part = (max(sizes.values()) / values for sizes in paillier.bytes_up)
    print(f"Paillier bytes a value: {contribution:.2f}, and {part:.2f} more as a key holder")

    sharing = InMemory(SecretShareCoordinator(Risks()), Settings())
    for _ in range(2):
        sharing.average(model, results)
    print(f"Secret sharing bytes a value: {max(sharing.report.bytes_up.values()) / values:.2f}")


if __name__ == "__main__":
    main()
