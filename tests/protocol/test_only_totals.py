"""What the coordinator opens follows from the totals, however they are spread over the sites."""

import random

import pytest

from flower_secure.crypto import wide
from flower_secure.errors import RoundError
from flower_secure.protocol import base, values
from flower_secure.protocol.messages import MAX_SITES
from flower_secure.sums.site import Result
from tests.pinned import SCHEMES, Pinned


def opened_by(monkeypatch, scheme, answers, bits=None):
    """Return all that one query's sum opened to, with its check value."""
    seen = []
    monkeypatch.setattr(
        base, "checked", lambda plan, all_: seen.append(all_) or values.checked(plan, all_)
    )
    federation = Pinned(scheme, min_sites=5, total_metrics=["answer"])
    if bits:
        monkeypatch.setattr(
            type(federation.coordinator._protocol), "bit_range", lambda *_: (bits, bits)
        )
    results = [Result(1, metrics={"answer": float(answer)}) for answer in answers]
    assert federation.average({}, results, "query").metrics == {"answer": sum(answers)}
    return seen[-1]


@pytest.mark.parametrize("scheme", SCHEMES)
@pytest.mark.parametrize(
    ("bits", "answers"),
    [(17, (3, 0, 0, 0, 0)), (17, (1, 1, 1, 0, 0)), (11, (0.75, 0.75, 2**40, -(2**40), 1.5))],
)
def test_no_modulus_shows_how_a_total_is_spread(monkeypatch, scheme, bits, answers):
    opened = opened_by(monkeypatch, scheme, answers, bits)
    assert (opened.words.size, opened.wide[:-1]) == (0, [5 << 64, 3 << 64])


def test_the_check_value_hides_how_often_the_sites_own_wrap(monkeypatch):
    wraps = opened_by(monkeypatch, "secret-share", (1, 2, 3, 4, 5)).wide[-1] // values.CHECK_PRIME
    assert wraps > 1 << 112


def test_the_largest_cohort_can_add_the_largest_numbers():
    most, rng = (1 << wide.SITE_BITS) - 1, random.Random(0)
    numbers = [most, -most, 0, -1, most, *(rng.randint(-most, most) for _ in range(20))]
    residue = int.from_bytes(wide.pack(wide.join(numbers), len(numbers)))
    assert wide.split(MAX_SITES * residue, len(numbers)) == [MAX_SITES * x for x in numbers]


@pytest.mark.parametrize("place", [0, 1, 2])
def test_a_wrong_wide_number_fails_the_check(monkeypatch, place):
    split = wide.split
    monkeypatch.setattr(
        wide, "split", lambda joined, count: split(joined + (1 << wide.BITS * place), count)
    )
    with pytest.raises(RoundError, match="check value"):
        opened_by(monkeypatch, "secret-share", (1, 2, 3, 4, 5))
