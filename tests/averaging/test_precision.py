"""The mean is within 1e-6 of the exact one, at default settings, whatever the magnitudes."""

import numpy as np
import pytest

from flower_secure.averaging.site import merge_updates
from flower_secure.averaging.update import Update
from flower_secure.crypto.stream import Stream
from flower_secure.encoding import fixed_point
from flower_secure.errors import RoundError
from flower_secure.protocol.sizing import Risks
from flower_secure.sums.messages import Contribute
from flower_secure.sums.site import Result
from tests.engine import PROTOCOLS, Federation, assert_mean

each_protocol = pytest.mark.parametrize("protocol", PROTOCOLS)
each_scheme = pytest.mark.parametrize(
    ("scheme", "tolerance"), [("secret-share", 1e-6), ("packed", 1e-6), ("lattice", 1e-5)]
)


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


def run_rounds(federation, rounds, model=None, tolerance=1e-6):
    model = model or {name: np.zeros_like(tensor) for name, tensor in rounds[0][0].tensors.items()}
    for results in rounds:
        mean = federation.average(model, results)
        counted = [results[site - 1] for site in federation.report.counted]
        assert_mean(mean, counted, tolerance=tolerance)
        model = mean.tensors
    return model


@each_scheme
@pytest.mark.parametrize("seed", range(3))
def test_updates_that_grow_and_shrink_by_up_to_1e12(scheme, tolerance, seed):
    rng, federation = np.random.default_rng(seed), Federation(scheme)
    dtype = ["f4", "f8"][seed % 2]
    model = {"a": np.zeros(4, dtype), "b": np.zeros(4, dtype)}
    for exponent in (0, 12, 0, *rng.uniform(0, 12, 4), 12, 12, 0):
        sizes = {"a": 0.1 * 10**exponent, "b": 0.1 * 10 ** rng.uniform(0, 12)}
        # Each site goes on from the model or starts anew, and the first always has the spike.
        origin = {
            name: tensor * (exponent > 0 and rng.random() < 0.5) for name, tensor in model.items()
        }
        results = [
            Result(
                int(rng.integers(1, 1000)),
                {
                    name: (origin[name] + size**spiked * rng.normal(size=4)).astype(dtype)
                    for name, size in sizes.items()
                },
            )
            for spiked in (1, *rng.integers(0, 2, 2))
        ]
        model = run_rounds(federation, [results], model, tolerance)


@each_scheme
@pytest.mark.parametrize("size", [1e3, 1e6, 1e9, 1e12])
def test_a_large_model_that_was_steady_and_is_then_fitted_anew(scheme, tolerance, size):
    federation, model = Federation(scheme), {"w": np.full(30, size)}
    steady = [Result(r.weight, {"w": size + r.tensors["w"]}) for r in results_of([5] * 3, w=1)]
    model = run_rounds(federation, [steady] * 2, model, tolerance)
    assert federation.report.exchanges == 2
    run_rounds(federation, [results_of([5] * 3, n, w=0.1) for n in range(3)], model, tolerance)
    assert federation.report.exchanges == 2
    assert set(federation.trainings.values()) == {5}


def test_large_tensors_and_counters_leave_a_steady_round_at_32_bits():
    federation = Federation("secret-share")
    model = {"w": np.full(30, 1e6), "batches": np.zeros(1, "i8")}
    for _ in range(3):
        moved = [{"w": model["w"] + 1e3 * n, "batches": model["batches"] + 500} for n in range(3)]
        model = run_rounds(federation, [[Result(100, tensors) for tensors in moved]], model)
    assert federation.report.exchanges == 2
    assert federation.requests(Contribute)[-1][1].plan.bits == 32


def test_a_relay_keeps_small_values_that_follow_a_large_start():
    starts = [np.full(3, 1e12)]
    own, light = (Update(1, {}, [np.full(3, value)], starts) for value in (0.1, 0.3))
    assert merge_updates(own, [light], ()).tensors[0] == pytest.approx(0.2, abs=1e-12)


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
    results = results_of([1, 1, 10**7, 1], w=1)
    run_rounds(federation, [results])
    federation.lose({3})
    run_rounds(federation, [results])
    assert federation.report.counted == (1, 2, 4)


@each_protocol
def test_weights_that_fall_between_rounds(protocol):
    run_rounds(
        Federation(protocol), [results_of([weight] * 3, weight, w=1) for weight in (10**7, 1)]
    )


@each_protocol
def test_a_weight_of_zero(protocol):
    federation = Federation(protocol)
    run_rounds(federation, [results_of([7, 0, 9, 8], w=2)])
    assert federation.report.left_out == {2: "nothing-to-add"}


@pytest.mark.slow
def test_2100_sites_of_weight_100():
    federation = Federation("secret-share", risks=Risks(dropout=0.02, corrupt=0.01))
    run_rounds(federation, [results_of([100] * 2100, w=1)])
    assert len(federation.report.counted) == 2100


def test_a_far_heavier_site_that_drops_out_costs_no_precision():
    federation = Federation("secret-share")
    results = results_of([1, 1, 10**17, 1], w=1)
    run_rounds(federation, [results])
    federation.lose({3})
    run_rounds(federation, [results])


@each_scheme
def test_huge_values_that_cancel_are_an_error(scheme, tolerance):
    results = [Result(1, {"w": np.full(3, value)}) for value in (1e12, -1e12, 0.1)]
    with pytest.raises(RoundError, match=r"imprecise.*'w'"):
        run_rounds(Federation(scheme), [results], {"w": np.full(3, 1e12)}, tolerance)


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


@pytest.mark.parametrize("weight", [1e-9, 3e-9, 1e-8])
def test_the_least_weights_keep_the_precision_of_a_large_change(weight):
    results = [Result(weight, {"w": np.full(2, 0.5)})] * 5
    mean = Federation("secret-share").average({"w": np.full(2, 1e6)}, results)
    np.testing.assert_allclose(mean.tensors["w"], 0.5, atol=1e-6, rtol=0)


@pytest.mark.parametrize(
    ("dtype", "fitting", "beyond"),
    [
        ("i4", 2**31 - 1, 2**31),
        ("u1", 0, -5),
        ("i2", -(2.0**15), 4e4),
        ("?", 1, 2),
        ("f2", 65504.0, 7e4),
        ("f2", -65504, -70_000),
    ],
)
def test_a_value_that_the_models_type_cannot_hold_is_refused(dtype, fitting, beyond):
    def mean_of(value):
        results = [Result(1, {"w": np.array([0, value])})] * 3
        return Federation("secret-share").average({"w": np.zeros(2, dtype)}, results)

    assert mean_of(fitting).tensors["w"][1] == pytest.approx(fitting, rel=1e-6)
    with pytest.raises(RoundError, match="3 × wrong-type"):
        mean_of(beyond)


def test_a_masks_infinity_does_not_hide_a_value_that_the_type_cannot_hold():
    def mean_of(value):
        results = [Result(1, {"w": np.array([-np.inf, value])})] * 3
        return Federation("secret-share").average({"w": np.array([-np.inf, 0], "f2")}, results)

    assert mean_of(2.0).tensors["w"][1] == 2
    with pytest.raises(RoundError, match="3 × wrong-type"):
        mean_of(7e4)
