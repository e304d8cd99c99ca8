"""No lattice mask has a modulus above 48 bits, where its security would fall."""

import numpy as np
import pytest

from flower_secure.crypto import lattice
from flower_secure.errors import SettingError
from tests.engine import Federation, assert_mean, random_round
from tests.sums.test_bounded import EXACT, Fixed, add


@pytest.fixture
def moduli(monkeypatch):
    seen, hide = [], lattice.Lattice.hide

    def noting(self, values):
        seen.append(self.modulus_bits)
        return hide(self, values)

    monkeypatch.setattr(lattice.Lattice, "hide", noting)
    return seen


def test_a_mean_with_huge_changes_stays_within_it(moduli):
    model, results = random_round(0, size=2, change=1e5)
    assert_mean(Federation("lattice").average(model, results), results, tolerance=1e-5)
    assert max(moduli) == 48


def test_bits_that_need_more_are_refused():
    with pytest.raises(SettingError, match="at most 36 for 5 sites"):
        Federation("lattice", bits=37).average(*random_round(0, size=2))


def test_an_exact_sum_is_encrypted_whole(moduli):
    (ours,), (masked,) = (
        add(Federation(name), Fixed(EXACT)) for name in ("lattice", "secret-share")
    )
    np.testing.assert_array_equal(ours.values, masked.values)
    assert moduli == []
