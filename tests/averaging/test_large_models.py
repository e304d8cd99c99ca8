"""The lattice scheme, and compression."""

import numpy as np
import pytest

from flower_secure.averaging import compression
from flower_secure.errors import RoundError
from flower_secure.protocol.messages import Opening
from flower_secure.strategies import SiteNoise
from flower_secure.sums.site import Result
from tests.engine import (
    Federation,
    assert_mean,
    exact_mean,
    make_protocol,
    random_round,
)


@pytest.mark.parametrize(("change", "most_bytes"), [(0.001, 4.2), (1, 5.2), (100, 6.2)])
def test_the_lattice_scheme_with_dropouts(change, most_bytes):
    federation = Federation("lattice")
    model, results = random_round(0, size=50_000, change=change)
    assert_mean(federation.average(model, results), results, tolerance=1e-5)
    federation.lose({2})
    assert_mean(federation.average(model, results), results[:1] + results[2:], tolerance=1e-5)
    assert federation.report.exchanges == 2
    assert max(federation.report.bytes_up.values()) < most_bytes * 100_003
    federation.lose({1, 2, 3}, Opening)
    with pytest.raises(RoundError, match="too-few-holders"):
        federation.average(model, results)


@pytest.mark.parametrize(
    ("scheme", "values", "warns"),
    [("packed", 10**8, True), ("packed", 100, False), ("lattice", 10**8, False)],
)
def test_a_slow_packed_round_is_announced(scheme, values, warns, caplog):
    make_protocol(scheme, key_bits=2048).review(5, values)
    assert ("minutes a round" in caplog.text and 'scheme="lattice"' in caplog.text) == warns


@pytest.mark.parametrize(("protocol", "wire_bits"), [("secret-share", 11), ("lattice", 20)])
def test_eight_bits_are_unbiased(protocol, wire_bits):
    federation, model = Federation(protocol, bits=8), {"w": np.zeros(200_000)}
    change = np.append(1.0, np.full(199_999, 0.001))
    for _ in range(2):
        mean = federation.average(model, [Result(1, {"w": change})] * 5).tensors["w"][1:]
    assert np.mean(mean == 0) > 0.4
    assert mean.mean() == pytest.approx(0.001, rel=0.02)
    assert federation.report.bytes_up[1] == pytest.approx(200_000 * wire_bits / 8, rel=0.03)


def test_every_value_is_sent_once_in_a_cycle():
    model = {"w": np.zeros((100, 100)), "b": np.zeros(100), "n": np.zeros((2, 2), int)}
    rounds = [compression.select_values(model, 0.25, "series", number) for number in range(3, 7)]
    assert all(selection[1:] == [None, None] for selection in rounds)
    assert np.array_equal(np.sort(np.concatenate([s[0] for s in rounds])), np.arange(10_000))


def test_what_is_held_back_arrives_later():
    federation = Federation("secret-share", keep=0.25)
    start, results = random_round(0, size=10_000)
    model = federation.average(start, results).tensors
    assert np.mean(model["weight"] != start["weight"]) == pytest.approx(0.25, abs=0.02)
    for _ in range(3):
        model = federation.average(model, [Result(r.weight, model) for r in results]).tensors
    assert federation.report.metrics()["secure-expansion"] < 0.3
    for name in model:
        assert np.abs(model[name] - exact_mean(results, name)).max() < 4e-6


def test_compression_acts_after_local_noise_and_costs_no_epsilon():
    noise = SiteNoise(mode="local", epsilon=2, rounds=2, clipping_norm=1)
    model, spent = {"w": np.zeros((400, 400))}, []
    for settings in ({}, {"keep": 0.5, "bits": 8}):
        federation = Federation("secret-share", noise=noise, **settings)
        for _ in range(2):
            change = federation.average(model, [Result(1, model)] * 4).tensors["w"]
        spent.append(federation.report.public[1])
    # The second round sends two rounds' noise on half of the values.
    assert np.mean(change**2) == pytest.approx(spent[1]["dp-noise-multiplier"] ** 2 / 4, rel=0.05)
    assert spent[0] == spent[1]


def test_what_is_held_back_does_not_reach_another_sequence_of_rounds():
    federation = Federation("secret-share", keep=0.25)
    model, results = random_round(0)
    federation.average(model, results)
    federation.round = 0
    mean = federation.average(model, [Result(1, model)] * 5)
    assert np.array_equal(mean.tensors["weight"], model["weight"])
