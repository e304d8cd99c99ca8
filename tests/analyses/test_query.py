"""What follows from a query's declaration: an ask's packing, and a site's refusals."""

from dataclasses import replace

import numpy as np
import pytest

from flower_secure.analyses.query import Parameter, Query
from flower_secure.errors import Refusal
from flower_secure.sums.bounded.inquiry import Ask, Shape

QUERY = Query(
    "points",
    {1: 0.25, 3: 0.5},
    rows=None,
    length=lambda count, **_: 7 * count,
    bound=lambda bound, **_: bound,
    parameters={
        "count": Parameter(1, 3, is_whole=True),
        "points": Parameter(-9, 9, ("count", 2)),
        "bound": Parameter(0.1, 5),
    },
    check=lambda points, **_: points.any(),
)


def test_an_ask_is_brought_within_its_bounds_and_read_back():
    ask = QUERY.ask(3, count=2, points=[[1, 2], [3, 40]], bound=0.5)
    np.testing.assert_array_equal(QUERY.read(ask)["points"], [[1, 2], [3, 9]])
    assert QUERY.shape(ask) == Shape(14, 0.5, 0.5)
    with pytest.raises(Refusal):
        QUERY.shape(replace(ask, step=2))


@pytest.mark.parametrize(
    "parameters",
    [
        [1, 1, 1],
        [1, 1, 1, 1, 1],
        [1.5, 1, 1, 1],
        [4, *[1] * 9],
        [1, 10, 1, 1],
        [1, 1, 1, 0.05],
        [1, np.nan, 1, 1],
        [1, 0, 0, 1],
    ],
    ids=["short", "long", "not whole", "too many", "high", "low", "no number", "fails the check"],
)
def test_a_site_refuses_parameters_that_the_query_does_not_allow(parameters):
    QUERY.shape(Ask(1, "points", np.ones(4)))
    with pytest.raises(Refusal):
        QUERY.shape(Ask(1, "points", np.array(parameters, float)))
