import math
import subprocess
import sys

import numpy as np
import pytest
from scipy import stats

from flower_secure.crypto.stream import Stream
from flower_secure.errors import SettingError
from flower_secure.privacy.noise import NOISE_GRID, add_noise, gaussian, poisson_sample

SEED = bytes(range(32))


class ConstantStream(Stream):
    def __init__(self, byte):
        self.byte = byte

    def fill(self, out):
        out.view(np.uint8)[:] = self.byte
        return out


def test_gaussian_equals_textbook_box_muller():
    stream = Stream(SEED)
    radii = [
        math.sqrt(-2 * math.log((int(word) // 2 + 0.5) / 2**63))
        for word in stream.words(500, np.uint64)
    ]
    angles = 2 * math.pi * (stream.uniform(500) - 0.5)
    expected = np.concatenate([radii * np.cos(angles), radii * np.sin(angles)])
    np.testing.assert_allclose(gaussian(1000, Stream(SEED)), expected, atol=1e-13)


def test_gaussian_is_standard_normal_into_the_tails():
    noise = gaussian(1_000_001, Stream(SEED))
    assert stats.kstest(noise, "norm").pvalue > 0.01
    assert noise.std() == pytest.approx(1, abs=0.003)
    assert (np.abs(noise) > 4).sum() == pytest.approx(63, abs=25)
    assert len(np.unique(noise)) == len(noise)


def test_the_two_draws_of_a_pair_are_independent():
    first, second = gaussian(16_000, Stream(SEED)).reshape(2, -1)
    assert abs(np.corrcoef(first, second)[0, 1]) < 0.04
    assert abs(np.corrcoef(first**2, second**2)[0, 1]) < 0.04


def test_extreme_bits_give_finite_noise_and_the_stated_tail():
    assert np.abs(gaussian(2, ConstantStream(0))).max() == pytest.approx(9.42, abs=0.01)
    assert np.isfinite(gaussian(2, ConstantStream(255))).all()


@pytest.mark.parametrize("count", [0, 1, 2, 16_385])
def test_float32_is_the_rounded_float64(count):
    noise = gaussian(count, Stream(SEED), np.float32)
    assert noise.shape == (count,)
    assert noise.dtype == np.float32
    np.testing.assert_array_equal(noise, gaussian(count, Stream(SEED)).astype(np.float32))


def test_the_default_stream_is_fresh_whatever_numpy_is_seeded_with():
    def draw():
        np.random.seed(0)
        return gaussian(8), poisson_sample(500, 0.5)

    for first, second in zip(draw(), draw(), strict=True):
        assert not np.array_equal(first, second)


def test_noised_values_lie_on_a_grid_that_does_not_depend_on_the_secret():
    noised = add_noise(np.full(100_000, math.pi), 4.0, Stream(SEED))
    cells = noised / (4.0 * NOISE_GRID)
    np.testing.assert_array_equal(cells, np.rint(cells))
    assert (noised == 0).any()
    assert not np.signbit(noised[noised == 0]).any()
    assert noised.mean() == pytest.approx(math.pi, abs=0.04)
    assert noised.std() == pytest.approx(4, rel=0.01)


def test_poisson_sample_has_the_rate_and_a_binomial_size():
    stream = Stream(SEED)
    samples = [poisson_sample(100, 0.3, stream) for _ in range(4000)]
    sizes = np.array([len(sample) for sample in samples])
    assert sizes.mean() == pytest.approx(30, abs=0.25)
    assert sizes.var() == pytest.approx(21, rel=0.08)
    assert np.abs(np.bincount(np.concatenate(samples)) / 4000 - 0.3).max() < 0.03


def test_poisson_sample_at_the_edges():
    assert poisson_sample(3, 1.0, ConstantStream(255)).tolist() == [0, 1, 2]
    assert poisson_sample(3, 1e-30, ConstantStream(0)).tolist() == []
    assert poisson_sample(0, 0.5).tolist() == []


@pytest.mark.parametrize("value", [0, -1, math.inf, math.nan])
def test_bad_settings_are_refused(value):
    with pytest.raises(SettingError, match="sample_rate"):
        poisson_sample(3, value)
    with pytest.raises(SettingError, match="deviation"):
        add_noise(np.zeros(3), value)


def test_noise_loads_no_heavy_library():
    script = (
        "import sys, flower_secure.privacy.noise\n"
        "assert not {'scipy', 'dp_accounting', 'torch', 'flwr'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", script], check=True)
