"""Five sites and a generated update of the 784-128-10 MLP: encryption beside phe, and bytes up."""

import statistics

import numpy as np
import phe

from benchmarks.figures import Sheet
from benchmarks.stopwatch import timed
from flower_secure.averaging.layout import AveragingOptions
from flower_secure.encoding.model import Model
from flower_secure.protocol.paillier import PaillierCoordinator
from flower_secure.protocol.secret_share import SecretShareCoordinator
from flower_secure.protocol.sizing import Risks
from flower_secure.simulations.overhead.engine import InMemory
from flower_secure.sums.site import Result

SHAPES = {"0.weight": (128, 784), "0.bias": (128,), "2.weight": (10, 128), "2.bias": (10,)}
VALUES = sum(int(np.prod(shape)) for shape in SHAPES.values())
WEIGHTS = (4000, 2500, 2000, 1000, 500)
KEY_BITS = 2048
PHE_VALUES = 40


def generate() -> tuple[Model, list[Result]]:
    rng = np.random.default_rng(0)

    def draw(deviation: float) -> Model:
        return {name: rng.normal(0, deviation, SHAPES[name]).astype("f4") for name in SHAPES}

    model = draw(0.05)
    moved = [{name: model[name] + step for name, step in draw(0.01).items()} for _ in WEIGHTS]
    return model, [Result(*site, {"loss": 0.5}) for site in zip(WEIGHTS, moved, strict=True)]


def phe_seconds(key: phe.PaillierPublicKey, model: Model) -> float:
    """Extrapolate the time to encrypt the model value by value."""
    sample = model["0.weight"].ravel()[:PHE_VALUES].tolist()
    _, seconds = timed(lambda: [key.encrypt(value) for value in sample])
    return seconds / PHE_VALUES * VALUES


def main() -> None:
    sheet, (model, results) = Sheet("mlp_upload"), generate()
    phe_key, _ = phe.generate_paillier_keypair(n_length=KEY_BITS)
    paillier = InMemory(PaillierCoordinator(None, KEY_BITS, "packed", Risks()), AveragingOptions())
    samples = [phe_seconds(phe_key, model) for _ in WEIGHTS]
    paillier.average(model, results)
    samples += [phe_seconds(phe_key, model) for _ in WEIGHTS]
    # The sites share this process, so the first of them builds the table of powers.
    cold, *warm = paillier.site_seconds[-2].values()
    theirs, ours = statistics.median(samples), statistics.median(warm)
    sheet.add(f"Encrypt: phe, extrapolated from {PHE_VALUES * len(samples)} values", theirs, "s")
    sheet.add("Encrypt: a Paillier site", ours, "s")
    sheet.add("phe's time over ours", theirs / ours, "×", at_least=800)
    sheet.add("The same, when the site must build its table", theirs / cold, "×", at_least=800)
    contribution, part = (max(sizes.values()) / VALUES for sizes in paillier.bytes_up[-2:])
    sheet.add("Upload: Paillier", contribution, "bytes a value", at_most=8.5)
    sheet.add("Upload: more as a key holder", part, "bytes a value", at_most=4.3)

    sharing = InMemory(SecretShareCoordinator(Risks()), AveragingOptions())
    for _ in range(2):
        sharing.average(model, results)
    sent = max(sharing.report.bytes_up.values()) / VALUES
    sheet.add("Upload: secret sharing", sent, "bytes a value", at_most=4.1)
    sheet.finish(phe=samples, cold=cold, warm=warm)


if __name__ == "__main__":
    main()
