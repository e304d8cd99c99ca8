"""What a site uploads for models of many small tensors. Models and updates are generated."""

import numpy as np

from benchmarks.figures import Sheet
from flower_secure.averaging.layout import AveragingOptions
from flower_secure.encoding.model import Tensor
from flower_secure.protocol.registry import PROTOCOLS
from flower_secure.protocol.sizing import Risks
from flower_secure.simulations.overhead.engine import InMemory
from flower_secure.sums.site import Result

SITES = 5
RANDOM = np.random.default_rng(0)


def equal_tensors(count: int, size: int) -> dict[str, Tensor]:
    return {str(at): RANDOM.standard_normal(size, np.float32) for at in range(count)}


def resnet() -> dict[str, Tensor]:
    """Return 33 convolutions with their batch norms, and a head: 200 tensors."""
    model = {"head": np.zeros((10, 64), np.float32), "bias": np.zeros(10, np.float32)}
    for at in range(33):
        width = 16 << at // 11
        model[f"{at}.conv"] = 0.05 * RANDOM.standard_normal((width, width, 3, 3), np.float32)
        for name, start in (("scale", 1), ("shift", 0), ("mean", 0), ("variance", 1)):
            model[f"{at}.{name}"] = np.full(width, start, np.float32)
        model[f"{at}.batches"] = np.zeros((), np.int64)
    return model


def moved(tensor: Tensor, weight: int) -> Tensor:
    if tensor.dtype.kind != "f":
        return tensor + weight // 32
    return tensor + 0.01 * RANDOM.standard_normal(tensor.shape, np.float32)


def upload(protocol: str, model: dict[str, Tensor]) -> tuple[float, float, float]:
    """Return a site's bytes in the first round and in a steady one, and the largest error."""
    federation = InMemory(PROTOCOLS[protocol].coordinator(Risks(), None), AveragingOptions())
    weights, sent, error = [100 + 90 * site for site in range(SITES)], [], 0.0
    for _ in range(3):
        results = [Result(w, {name: moved(x, w) for name, x in model.items()}) for w in weights]
        model = federation.average(model, results).tensors
        sent.append(sum(federation.report.bytes_up.values()) / SITES)
        for name in (name for name in model if model[name].dtype.kind == "f"):
            mean = np.average([each.tensors[name].astype(float) for each in results], 0, weights)
            error = max(error, np.abs(model[name] - mean).max() / max(1, np.abs(mean).max()))
    return sent[0], sent[-1], error


def main() -> None:
    sheet = Sheet("small_tensors")
    first, steady, error = upload("secret-share", equal_tensors(2000, 3))
    sheet.add(
        "2,000 tensors of 3 values: first upload, over their size", first / 24e3, "×", at_most=4
    )
    sheet.add("The same in a steady round", steady / 24e3, "×", at_most=4)
    sheet.add("Their largest error", error, at_most=1e-6)
    model = resnet()
    values = sum(tensor.size for tensor in model.values())
    first, steady, error = upload("secret-share", model)
    sheet.add(
        f"A ResNet's 200 tensors, {values:,} values: first upload", first / values, "bytes a value"
    )
    sheet.add("The ResNet in a steady round", steady / values, "bytes a value", at_most=4.1)
    sheet.add("The ResNet's largest error", error, at_most=1e-6)
    many, one = (upload("paillier", equal_tensors(*shape))[1] for shape in ((50, 3), (1, 150)))
    sheet.add("Paillier: 150 values in 50 tensors, over the same in one", many / one, "×")
    sheet.finish()


if __name__ == "__main__":
    main()
