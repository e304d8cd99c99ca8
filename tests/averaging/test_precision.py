"""The mean is within 1e-6 of the exact one, at default settings, whatever the magnitudes."""

import numpy as np
import pytest

from flower_secure.crypto.stream import Stream
from flower_secure.encoding import fixed_point
from flower_secure.errors import RoundError
from flower_secure.protocol.sizing import Risks
from flower_secure.sums.task import Result
from tests.engine import PROTOCOLS, Federation, assert_mean

each_protocol = pytest.mark.parametrize("protocol", PROTOCOLS)


def results_of(weights, seed=0, dtype="f8", **magnitudes):
    rng = np.random.default_rng(seed)
    return [
        Result(
            weight,
            {
                name: (size * rng.uniform(0.5, 1, 30)).astype(dtype)
                for name, size in magnitudes.items()
            },
        )
        for weight in weights
    ]


def run_rounds(federation, rounds):
    model = {name: np.zeros_like(tensor) for name, tensor in rounds[0][0].tensors.items()}
    earlier = []
    for results in rounds:
        mean = federation.average(model, results)
        counted = [results[site - 1] for site in federation.report.counted]
        assert_mean(mean, counted, earlier)
        model, earlier = mean.tensors, results
    return model


@each_protocol
@pytest.mark.parametrize("dtype", ["f4", "f8"])
def test_large_values_beside_tiny_ones(protocol, dtype):
    rounds = [results_of([3, 40, 500], n, dtype, a=9, b=100, c=1e6, tiny=1e-6) for n in range(2)]
    model = run_rounds(Federation(protocol), rounds)
    assert np.all(model["tiny"] > 0.5e-6)


@each_protocol
def test_an_update_that_grows_a_thousandfold_and_falls_back(protocol):
    run_rounds(
        Federation(protocol), [results_of([5] * 3, w=size) for size in (0.5, 500, 5e5, 1, 0.1)]
    )


@each_protocol
def test_a_zero_update_and_then_a_real_one(protocol):
    federation = Federation(protocol)
    assert not run_rounds(federation, [results_of([5] * 3, w=0)] * 2)["w"].any()
    run_rounds(federation, [results_of([5] * 3, w=1)])


@each_protocol
@pytest.mark.parametrize("weights", [[60_000] * 10, [1, 10**7, 1], [0.001, 0.25, 3.5]], ids=str)
def test_weights(protocol, weights):
    run_rounds(Federation(protocol), [results_of(weights, seed, w=1) for seed in range(2)])


@each_protocol
def test_light_sites_keep_their_precision_when_the_heavy_one_drops(protocol):
    federation = Federation(protocol)
    results = results_of([1, 1, 10**7], w=1)
    run_rounds(federation, [results])
    federation.lose({3})
    run_rounds(federation, [results])
    assert federation.report.counted == (1, 2)


@each_protocol
def test_weights_that_fall_between_rounds(protocol):
    run_rounds(
        Federation(protocol), [results_of([weight] * 3, weight, w=1) for weight in (10**7, 1)]
    )


@each_protocol
def test_a_weight_of_zero(protocol):
    federation = Federation(protocol)
    run_rounds(federation, [results_of([7, 0, 9], w=2)])
    assert federation.report.left_out == {2: "nothing-to-add"}


@pytest.mark.slow
def test_2100_sites_of_weight_100():
    federation = Federation("secret-share", risks=Risks(dropout=0.02, corrupt=0.01))
    run_rounds(federation, [results_of([100] * 2100, w=1)])
    assert len(federation.report.counted) == 2100


def test_a_precision_that_no_modulus_gives_is_an_error():
    federation = Federation("secret-share")
    results = results_of([1, 1, 10**17], w=1)
    run_rounds(federation, [results])
    federation.lose({3})
    with pytest.raises(RoundError, match=r"imprecise.*'w'"):
        run_rounds(federation, [results])


@pytest.mark.parametrize("dtype", ["f2", "f4", "f8", "i8", "u1"])
def test_quantizing_in_pieces_equals_the_formula(dtype):
    rng = np.random.default_rng(3)
    tensor, start = (rng.uniform(0, 200, (300, 301)).astype(dtype) for _ in range(2))
    change = tensor.astype("f8") - start.astype("f8")
    out = np.zeros(tensor.size, np.int32)
    fixed_point.quantize(tensor, start, 1234.5, out)
    assert np.array_equal(out, np.rint(change * 1234.5).ravel())
    assert fixed_point.largest_change(tensor, start) == np.abs(change).max()
    for alone in (tensor, -tensor.astype("f8")):
        assert fixed_point.largest_change(alone) == np.abs(tensor).max()


def test_unbiased_rounding():
    out = np.zeros(200_000, np.int32)
    fixed_point.quantize(np.full(out.size, -2.3), None, 1.0, out, Stream(bytes(32)))
    assert set(out) == {-3, -2}
    assert out.mean() == pytest.approx(-2.3, abs=0.005)
