import numpy as np
import pytest

from flower_secure.models.noised import row_products


@pytest.mark.parametrize("width", [1, 2, 13, 64, 255])
def test_the_order_of_adding_changes_nothing_and_the_result_is_close(width):
    rng = np.random.default_rng(width)
    rows = rng.uniform(0.5, 1, (23, width)) * 10.0 ** rng.integers(-8, 8, (23, 1))
    parameters = rng.uniform(0.5, 1, (width, 3)) * [1e8, -1, 1e-9]
    found, order = row_products(rows, parameters), rng.permutation(width)
    np.testing.assert_allclose(found, rows @ parameters, rtol=1e-6)
    np.testing.assert_array_equal(found, row_products(rows[:, order], parameters[order]))
    np.testing.assert_array_equal(found[:, 0], row_products(rows, parameters[:, 0]))
    np.testing.assert_array_equal(found[-1:], row_products(rows[-1:], parameters))


def test_no_rows_and_zeros():
    assert row_products(np.zeros((0, 3)), np.ones(3)).shape == (0,)
    assert row_products(np.zeros((2, 3)), np.array([0, 1e-320, 0])).tolist() == [0, 0]
