"""Exact sums of any size: each value opens to the total of all sites, or to nothing of use."""

import numpy as np
import pytest

from flower_secure.errors import RoundError
from flower_secure.sums.bounded import coordinator
from flower_secure.sums.bounded.inquiry import Ask, Shape
from flower_secure.sums.bounded.rows import Dense, Total
from flower_secure.sums.bounded.wide_values import LARGEST, read_wide
from tests.engine import Federation
from tests.pinned import Pinned, altered
from tests.sums.test_bounded import EXACT, LOCAL, ONCE, PATIENTS, Fixed, add, lying, respondent

WIDE = Shape(3, 1.0, is_wide=True)


@pytest.fixture
def opened(monkeypatch):
    """The wide numbers as the coordinator sees them, sum by sum."""
    seen = []
    monkeypatch.setattr(coordinator, "read_wide", lambda wide: seen.append(wide) or read_wide(wide))
    return seen


class OneStep(Fixed):
    def shape(self, ask):
        return self.shapes[int(ask.part or 0)]


def summed(federation, totals, shapes=(WIDE,)):
    inquiry = OneStep(EXACT, shapes)
    sites = [respondent(inquiry, Total(np.array(total, float))) for total in totals]
    asks = [Ask(0, str(at)) for at in range(len(shapes))]
    return [total.values for total in federation.add_up(sites, inquiry, ONCE, asks)]


@pytest.mark.parametrize("level", [Federation, Pinned])
@pytest.mark.parametrize("scheme", ["secret-share", "packed", "lattice"])
def test_the_largest_and_the_smallest_totals_are_right(level, scheme):
    most = np.nextafter(LARGEST, 0)
    totals = [[most, -most, 2.0**-50]] * 4 + [[most, 4 * -(2.0**11), 2.0**-56]]
    np.testing.assert_array_equal(summed(level(scheme), totals)[0], np.sum(totals, axis=0))


def test_wide_asks_share_a_sum_with_others():
    totals = np.arange(9).reshape(3, 3) - 4.25
    found = summed(Federation("secret-share"), totals, (WIDE, Shape(3, 1.0), WIDE, Shape(3, 4.0)))
    np.testing.assert_array_equal(found, [totals.sum(axis=0)] * 4)


@pytest.mark.parametrize("scheme", ["secret-share", "packed"])
@pytest.mark.parametrize("odd", [LARGEST, -1e300, np.inf, np.nan])
def test_a_site_that_cannot_give_a_value_hides_the_others(opened, scheme, odd):
    for _ in range(2):
        (found,) = summed(Federation(scheme), [[5, 5, 5], [odd, odd, 1], [odd, 0, 1]])
        np.testing.assert_array_equal(found, [np.nan, np.nan, 7])
    hidden = [number for numbers in opened for number in numbers[:2]]
    # The other sites' totals lie in the lowest 134 bits, so those must be random too.
    assert len({number % 2**64 for number in hidden}) == 4
    assert min(map(abs, hidden)) > 2**150


def test_how_a_total_is_spread_over_the_sites_does_not_show(opened):
    for parts in ([2**23 + 0.75, 0, 0], [2**22 - 1, 2**22 - 1, 2.75]):
        summed(Federation("secret-share"), [[part] * 3 for part in parts])
    assert opened[0] == opened[1]


def test_a_wide_sum_is_refused_under_noise():
    inquiry = Fixed(LOCAL, (WIDE,))
    sites = [respondent(inquiry, Dense(np.ones((len(PATIENTS), 3))))] * 3
    with pytest.raises(RoundError, match="3 × wrong-shape"):
        Federation("secret-share").add_up(sites, inquiry, ONCE, [Ask()])


def test_a_plan_with_other_wide_numbers_than_its_asks_is_refused():
    federation = Pinned("secret-share")
    codes = lying(federation, lambda plan, layout: altered(plan, wide=plan.wide + 1))
    with pytest.raises(RoundError):
        add(federation, Fixed(EXACT, (WIDE,)))
    assert codes == {"damaged-request"}
